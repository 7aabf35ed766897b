/* Races and a hang in an ARMCI program of three ranks: `armci racy|correct|hang`. */
#include <armci.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>

enum { WORDS = 64, BYTES = WORDS * sizeof(long) };
static int me, correct;
static long data[WORDS], *part[3];

/* Each scenario has an allocation of its own, numbered from 1. */
static void next_allocation(void) {
    ARMCI_Barrier();
    ARMCI_Malloc((void **)part, BYTES);
    memset(part[me], 0, BYTES);
    ARMCI_Barrier();
}

static void columns(void) {
    int stride = 32, count[] = {8, 16};
    long *column = part[2] + (correct ? me : me / 2);
    ARMCI_PutS(data, &stride, column, &stride, count, 1, 2);
}

static void missing_fence(void) {
    long one = 1;
    if (me == 0) ARMCI_Acc(ARMCI_ACC_LNG, &one, data, part[2], BYTES, 2);
    if (correct) ARMCI_Fence(2);
    armci_msg_lgop(&one, 1, "+");
    if (me == 1) ARMCI_Get(part[2], data, BYTES, 2);
}

static void changed_buffer(void) {
    armci_hdl_t handle;
    if (me != 0) return;
    ARMCI_INIT_HANDLE(&handle);
    ARMCI_NbPutValueLong(5, part[2] + 40, 2, &handle);
    ARMCI_NbPut(data, part[2], 32 * sizeof(long), 2, &handle);
    if (correct) ARMCI_Wait(&handle);
    data[31]++;
    ARMCI_Wait(&handle);
}

static void mutex(void) {
    if (me == 2) return;
    if (correct || me == 0) ARMCI_Lock(0, 2);
    ARMCI_Put(data, part[2], BYTES, 2);
    if (correct || me == 0) ARMCI_Unlock(0, 2);
}

/* Rank 0 hands data to rank 2 with a flag, and rank 2 hands it on with a notification. */
static void flag_and_notify(void) {
    volatile int *flag = (int *)(part[2] + WORDS - 1);
    if (me == 0) ARMCI_Put_flag(data, part[2], 64, (int *)flag, 1, 2);
    if (me == 2) {
        while (!*flag) sched_yield();
        armci_notify(1);
    }
    if (me == 1) {
        if (correct) armci_notify_wait(2, NULL);
        ARMCI_Get(part[2], data, 64, 2);
    }
}

int main(int argc, char **argv) {
    void (*scenarios[])(void) = {columns, missing_fence, changed_buffer, mutex, flag_and_notify};
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != 3 || argc != 2) return 2;
    ARMCI_Init();
    ARMCI_Create_mutexes(1);
    correct = strcmp(argv[1], "racy") != 0;
    for (size_t at = 0; at < sizeof scenarios / sizeof *scenarios; at++) {
        next_allocation();
        scenarios[at]();
    }
    if (strcmp(argv[1], "hang") == 0) {
        ARMCI_Barrier();
        if (me == 0) ARMCI_Lock(0, 1);
        ARMCI_Barrier();
        if (me == 1) ARMCI_Lock(0, 1);
        ARMCI_Barrier();
    }
    ARMCI_Finalize();
    return MPI_Finalize();
}
