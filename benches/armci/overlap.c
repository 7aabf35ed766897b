/* What non-blocking transfers gain. Rank 0 acts on rank 1, and prints "case<TAB>bytes<TAB>ns". */
#include <armci.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BYTES = 64 << 20, STREAM_BYTES = 20 << 20, ROUNDS = 9 };

static char *local, *remote;
static long *counter, adds;
static double samples[ROUNDS];

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void report(const char *name, long bytes, double seconds) { printf("%s\t%ld\t%.1f\n", name, bytes, 1e9 * seconds); }

static double median(int count) {
    qsort(samples, count, sizeof *samples, ascending);
    return samples[count / 2];
}

static void require(int condition) {
    if (!condition) ARMCI_Error("wrong data", 1);
}

/* The blocking call, and then the wait for a non-blocking one after five times as long a sleep. */
static void wait_after_sleep(int is_get) {
    for (int round = 0; round < ROUNDS; round++) {
        double start = MPI_Wtime();
        if (is_get) ARMCI_Get(remote, local, BYTES, 1);
        else ARMCI_Put(local, remote, BYTES, 1);
        samples[round] = MPI_Wtime() - start;
    }
    double blocking = median(ROUNDS);
    report(is_get ? "get_blocking" : "put_blocking", BYTES, blocking);
    for (int round = 0; round < ROUNDS; round++) {
        char sent = 1 + round, seen = 0;
        local[BYTES - 1] = is_get ? 0 : sent;
        if (is_get) ARMCI_Put(&sent, remote + BYTES - 1, 1, 1);
        armci_hdl_t handle;
        ARMCI_INIT_HANDLE(&handle);
        /* The time in the call that starts the transfer counts too. */
        double start = MPI_Wtime();
        if (is_get) ARMCI_NbGet(remote, local, BYTES, 1, &handle);
        else ARMCI_NbPut(local, remote, BYTES, 1, &handle);
        samples[round] = MPI_Wtime() - start;
        usleep(5e6 * blocking);
        start = MPI_Wtime();
        ARMCI_Wait(&handle);
        samples[round] += MPI_Wtime() - start;
        ARMCI_Get(remote + BYTES - 1, &seen, 1, 1);
        require(seen == sent && local[BYTES - 1] == sent);
    }
    report(is_get ? "get_after_sleep" : "put_after_sleep", BYTES, median(ROUNDS));
}

static double fetch_add(void) {
    long before;
    double start = MPI_Wtime();
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, &before, counter, 1, 1);
    double seconds = MPI_Wtime() - start;
    require(before == adds++);
    return seconds;
}

/* Means, so that one fetch-add that waits for a whole get shows. */
static void fetch_adds(void) {
    for (int round = 0; round < ROUNDS; round++) {
        samples[round] = 0;
        for (int at = 0; at < 1000; at++) samples[round] += fetch_add() / 1000;
    }
    report("fetch_add_alone", 8, median(ROUNDS));
    for (int round = 0; round < ROUNDS; round++) {
        armci_hdl_t handle;
        ARMCI_INIT_HANDLE(&handle);
        ARMCI_NbGet(remote, local, STREAM_BYTES, 1, &handle);
        double total = 0;
        int count = 0;
        do total += fetch_add(), count++;
        while (ARMCI_Test(&handle));
        samples[round] = total / count;
    }
    report("fetch_add_beside_get", 8, median(ROUNDS));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != 2) ARMCI_Error("this needs 2 ranks", 1);
    void *parts[2];
    ARMCI_Malloc(parts, BYTES + sizeof *counter);
    memset(parts[rank], 0, BYTES + sizeof *counter);
    local = memset(malloc(BYTES), 1, BYTES);
    remote = parts[1];
    counter = (long *)(remote + BYTES);
    ARMCI_Barrier();
    if (rank == 0) {
        wait_after_sleep(1);
        wait_after_sleep(0);
        fetch_adds();
    }
    ARMCI_Barrier();
    ARMCI_Finalize();
    return MPI_Finalize();
}
