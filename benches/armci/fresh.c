/* Times allocating 1 GiB on each rank, touching every page and freeing it, beside `malloc`. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "armci.h"

enum { BYTES = 1 << 30, PAGE = 4096 };

static void touch(volatile char *memory) {
    for (long at = 0; at < BYTES; at += PAGE) memory[at] = 1;
    if (memory[BYTES - PAGE] != 1) ARMCI_Error("wrong data", 1);
}

static void with_armci(int me) {
    void *parts[2];
    ARMCI_Malloc(parts, BYTES);
    touch(parts[me]);
    ARMCI_Free(parts[me]);
}

static void with_malloc(int me) {
    (void)me;
    char *memory = malloc(BYTES);
    touch(memory);
    free(memory);
}

static void report(const char *name, void (*cycle)(int), int me) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    cycle(me);
    MPI_Barrier(MPI_COMM_WORLD);
    if (me == 0) printf("%s\t%d\t%.0f\n", name, BYTES, 1e9 * (MPI_Wtime() - start));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    if (armci_msg_nproc() != 2) ARMCI_Error("this needs 2 ranks", 2);
    /* Under a hypervisor that takes free pages back, whoever uses them first pays for that. */
    for (int round = 0; round < 5; round++) {
        report("fresh_1GiB", with_armci, armci_msg_me());
        report("fresh_1GiB_malloc", with_malloc, armci_msg_me());
    }
    ARMCI_Finalize();
    return MPI_Finalize();
}
