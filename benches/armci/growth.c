/* Times an 8-byte get from a random allocation, with 2 and with 2,000 alive. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "armci.h"

enum { MOST = 2000, GETS = 1 << 20 };

static long *theirs[MOST];
static unsigned short order[GETS];

static void time_gets(int live) {
    for (int i = 0; i < GETS; i++) order[i] = rand() % live;
    double start = MPI_Wtime();
    for (int i = 0; i < GETS; i++) {
        long value;
        ARMCI_Get(theirs[order[i]], &value, sizeof value, 1);
        if (value != order[i]) ARMCI_Error("wrong data", 1);
    }
    printf("get_among_%d\t8\t%.1f\n", live, 1e9 * (MPI_Wtime() - start) / GETS);
}

int main(int argc, char **argv) {
    int me, ranks;
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2) ARMCI_Error("this needs 2 ranks", 2);
    for (int live = 1; live <= MOST; live++) {
        void *bases[2];
        ARMCI_Malloc(bases, 4096);
        *(long *)bases[me] = live - 1;
        theirs[live - 1] = bases[1];
        ARMCI_Barrier();
        if (me == 0 && (live == 2 || live == MOST)) time_gets(live);
    }
    ARMCI_Finalize();
    MPI_Finalize();
    return 0;
}
