/* lives RANKS NODES WAY: the ways in which programs start and end the library. */
#include <armci.h>

#include "check.h"

static void pass_round(int rank, int size) {
    void *parts[size];
    CHECK(armci_msg_me() == rank && armci_msg_nproc() == size);
    ARMCI_Malloc(parts, sizeof(int));
    ARMCI_PutValueInt(rank, parts[(rank + 1) % size], (rank + 1) % size);
    ARMCI_Barrier();
    EQUAL(*(int *)parts[rank], (rank + size - 1) % size);
    /* The memory is never freed, nor is this operation waited for. */
    ARMCI_NbPutValueInt(0, parts[rank], rank, NULL);
}

static void start_again_and_again(void) {
    ARMCI_Set_shm_limit(1);
    EQUAL(ARMCI_Initialized(), 0);
    ARMCI_Init();
    ARMCI_Init_thread(MPI_THREAD_SINGLE);
    ARMCI_Finalize();
    EQUAL(ARMCI_Initialized(), 1);
    pass_round(me, ranks);
    ARMCI_Create_mutexes(1);
    ARMCI_Lock(0, me);
    ARMCI_Finalize();
    EQUAL(ARMCI_Finalize(), 0);
    ARMCI_Cleanup();
    CHECK(!ARMCI_Initialized() && armci_msg_me() == me);
    armci_msg_barrier();

    MPI_Comm half;
    int rank, size;
    MPI_Comm_split(MPI_COMM_WORLD, me % 2, -me, &half);
    MPI_Comm_rank(half, &rank);
    MPI_Comm_size(half, &size);
    if (me % 2) EQUAL(ARMCI_Init_thread_comm(MPI_THREAD_SINGLE, half), 0);
    else CHECK(ARMCI_Init_mpi_comm(half) != 0);
    MPI_Comm_free(&half);
    pass_round(rank, size);
    ARMCI_Finalize();

    /* This one is left to MPI_Finalize. */
    ARMCI_Init();
    pass_round(me, ranks);
}

int main(int argc, char **argv) {
    const char *way = argv[argc - 1];
    if (!strcmp(way, "again")) {
        MPI_Init(&argc, &argv);
        join(argc, argv);
        start_again_and_again();
        MPI_Finalize();
        EQUAL(ARMCI_Finalize(), 0);
        return 0;
    }

    if (!strcmp(way, "classic")) armci_msg_init(&argc, &argv);
    ARMCI_Init();
    join(argc, argv);
    pass_round(me, ranks);
    if (me == ranks - 1) {
        if (!strcmp(way, "error")) ARMCI_Error("no convergence", 7);
        if (!strcmp(way, "die")) armci_die("no basis", 5);
        if (!strcmp(way, "die2")) armci_die2("no basis", 6, -1);
        if (!strcmp(way, "abort")) armci_msg_abort(0);
        if (!strcmp(way, "fault")) ARMCI_PutValueInt(1, &argc, 0);
    }
    ARMCI_Finalize();
    if (!strcmp(way, "classic")) {
        int finalized;
        armci_msg_finalize();
        MPI_Finalized(&finalized);
        return !finalized;
    }
    /* A program that never started MPI does not have to end it. */
    return 0;
}
