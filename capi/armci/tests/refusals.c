/* refusals RANKS NODES: a bad call writes nothing, says what is wrong, and aborts.
 *
 * Each call runs on a thread of its own, which this program's MPI_Abort stops for good. So one job
 * can make them all, and look at the memory afterwards. */
#include <armcix.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

enum { BYTES = 4096 };

static char local[2 * BYTES], *remote, *freed;
static ARMCI_Group gone;
static int target, one = 1;
static sem_t stopped;
static _Thread_local int is_expected;

/* The call, its arguments, and a part of the message. */
#define BAD_CALLS(X) \
    X(ARMCI_Put, (local, remote, BYTES + 1, target), "bytes=4097") \
    X(ARMCI_Put, (local, remote - 1, 8, target), "out of bounds") \
    X(ARMCI_Put, (local, freed, 8, target), "no live allocation of rank 1") \
    X(ARMCI_Put, (local, remote, 8, me), "no live allocation of rank 0") \
    X(ARMCI_NbPut, (local, remote + BYTES - 7, 8, target, NULL), "bounds") \
    X(ARMCI_Get, (remote, NULL, 8, target), "null") \
    X(ARMCI_Put, (local, remote, 8, ranks), "no rank 2 among 2") \
    X(ARMCI_Put, (local, remote, -8, target), "bytes is -8") \
    X(ARMCI_Put, (NULL, remote, 8, target), "null") \
    X(ARMCI_Get, (remote + BYTES - 4, local, 8, target), "target=1") \
    X(ARMCI_NbGet, (local, local, 8, -1, NULL), "no rank -1") \
    X(ARMCI_Acc, (6, &one, local, remote, 8, target), "no accumulate type 6") \
    X(ARMCI_Acc, (ARMCI_ACC_INT, NULL, local, remote, 8, target), "scale is null") \
    X(ARMCI_Acc, (ARMCI_ACC_INT, &one, local, remote + 2, 8, target), "align") \
    X(ARMCI_Acc, (ARMCI_ACC_INT, &one, local, remote, 6, target), "bytes=6") \
    X(ARMCI_Acc, (ARMCI_ACC_DBL, NULL, local, remote, 8, target), "scale is null") \
    X(ARMCI_Acc, (ARMCI_ACC_DBL, local, NULL, remote, 8, target), "buffer is null") \
    X(ARMCI_Acc, (ARMCI_ACC_DBL, local, local, remote + 4, 8, target), "align") \
    X(ARMCI_Acc, (ARMCI_ACC_DBL, local, local, remote, 12, target), "bytes=12") \
    X(ARMCI_NbAcc, (ARMCI_ACC_DBL, local, local, remote + BYTES - 8, 16, target, NULL), "bounds") \
    X(ARMCI_Put, (local, remote + (1L << 48), 8, me), "no live allocation of rank 0") \
    X(ARMCI_Put, (local, remote, 8, target + (1 << 16)), "no rank 65537") \
    X(ARMCI_Put, (local, (void *)-8, 8, me), "no live allocation of rank 0") \
    X(ARMCI_PutS, (local, INTS(8), remote, INTS(2048), INTS(8, 3), 1, target), "count=[8, 3]") \
    X(ARMCI_PutS, (local, INTS(8), remote, INTS(-8), INTS(8, 2), 1, target), "strides=[-8]") \
    X(ARMCI_PutS, (local, INTS(0), remote, INTS(1 << 30), INTS(8, 5), 1, target), "bounds") \
    X(ARMCI_GetS, (remote, INTS(8), local, INTS(8), INTS(8, -1), 1, target), "negative") \
    X(ARMCI_GetS, (remote, NULL, local, INTS(8), INTS(8, 2), 1, target), "src_strides is null") \
    X(ARMCI_NbPutS, (local, NULL, remote, NULL, INTS(8), 9, target, NULL), "levels is 9") \
    X(ARMCI_PutS, (local, INTS(0, 0, 0), remote, INTS(0, 0, 0), \
                   INTS(8, INT_MAX, INT_MAX, INT_MAX), 3, target), "2147483647") \
    X(ARMCI_Put_flag, (local, remote, 8, &one, 1, target), "no live allocation") \
    X(ARMCI_Put_flag, (local, remote + 1, BYTES, (int *)remote, 1, target), "bounds") \
    X(ARMCI_PutV, (LISTS(PAIR(remote + BYTES - 4)), 1, target), "2 segments of 8 bytes") \
    X(ARMCI_PutV, (LISTS(PAIR(remote + 8), PAIR(freed)), 2, target), "descriptor 1") \
    X(ARMCI_AccV, (ARMCI_ACC_INT, &one, LISTS(PAIR(remote + 9)), 1, target), "align") \
    X(ARMCI_Rmw, (4, local, remote, 1, target), "operation 4") \
    X(ARMCI_Rmw, (ARMCI_SWAP_LONG, local, remote + 4, 1, target), "align") \
    X(ARMCI_Rmw, (ARMCI_FETCH_AND_ADD_LONG, local, remote + 4, 1, target), "align") \
    X(ARMCI_Rmw, (ARMCI_FETCH_AND_ADD, NULL, remote, 1, target), "local is null") \
    X(ARMCI_Rmw, (ARMCI_FETCH_AND_ADD, local, remote + BYTES, 1, target), "bounds") \
    X(ARMCI_Rmw, (ARMCI_FETCH_AND_ADD, local, freed, 1, target), "no live allocation") \
    X(ARMCI_Fence, (ranks), "no rank 2") \
    X(ARMCI_GroupFence, (&gone), "freed") \
    X(ARMCI_Lock, (1, target), "no mutex 1 on rank 1") \
    X(ARMCI_Lock, ((ARMCI_Lock(0, me), 0), me), "holds the mutex already") \
    X(ARMCI_Unlock, (0, target), "does not hold") \
    X(ARMCI_Destroy_mutexes, (), "still holds mutex 0") \
    X(ARMCIX_Lock_hdl, (NULL, 0, 0), "never created") \
    X(ARMCI_Malloc, ((void **)local, -1), "bytes is -1") \
    X(ARMCI_Malloc_group, ((void **)local, 8, &gone), "freed") \
    X(ARMCI_Free, (local), "no live allocation of rank 0") \
    X(ARMCI_Group_create, (2, INTS(1, 1), &gone), "listed twice") \
    X(armci_msg_igop, (&one, 1, "sum"), "no operation \"sum\"") \
    X(armci_msg_bcast, (local, 8, ranks), "no rank 2") \
    X(armci_msg_snd, (-1, local, 8, target), "tag is -1") \
    X(armci_domain_nprocs, (ARMCI_DOMAIN_SMP, nodes), "no node")

#define INTS(...) (int[]){__VA_ARGS__}
#define LISTS(...) (armci_giov_t[]){__VA_ARGS__}
/* A good segment, and then one at `second`. */
#define PAIR(second) {(void *[]){local, local}, (void *[]){remote, second}, 8, 2}

#define DESCRIBE(name, arguments, says) {"farspan: rank 0: " #name "(", says},
static const struct {
    const char *start, *says;
} messages[] = {BAD_CALLS(DESCRIBE)};

int MPI_Abort(MPI_Comm comm, int status) {
    if (!is_expected) return PMPI_Abort(comm, status);
    CHECK(comm == MPI_COMM_WORLD && status != 0);
    sem_post(&stopped);
    for (;;) pause();
}

/* The library ends the process from another thread if MPI_Abort takes long, so that is stopped too. */
void _exit(int status) {
    if (syscall(SYS_gettid) == getpid()) syscall(SYS_exit_group, status);
    for (;;) pause();
}

static void *make_call(void *number) {
    intptr_t at = 0;
    is_expected = 1;
#define MAKE(name, arguments, says) if ((intptr_t)number == at++) name arguments;
    BAD_CALLS(MAKE)
    EQUAL((intptr_t)number, -1); /* The call came back. */
    return NULL;
}

static void make_bad_calls(void) {
    int errors[2], real = dup(STDERR_FILENO);
    EQUAL(pipe(errors), 0);
    dup2(errors[1], STDERR_FILENO);
    sem_init(&stopped, 0, 0);
    EACH(at, LENGTH(messages)) {
        pthread_t thread;
        char line[2000] = {0};
        pthread_create(&thread, NULL, make_call, (void *)(intptr_t)at);
        sem_wait(&stopped);
        CHECK(read(errors[0], line, sizeof line - 1) > 0);
        printf("%s", line);
        CHECK(strstr(line, messages[at].start) == line && strstr(line, messages[at].says));
    }
    dup2(real, STDERR_FILENO);
}

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    join(argc, argv);
    EQUAL(ranks, 2);
    ARMCI_Init();
    void *parts[2], *old[2];
    ARMCI_Malloc(parts, BYTES);
    ARMCI_Malloc(old, BYTES);
    target = next, remote = parts[target], freed = old[target];
    ARMCI_PutValueInt(0, freed, target);
    ARMCI_Create_mutexes(1);
    ARMCI_Group group;
    ARMCI_Group_create(1, &me, &group);
    gone = group;
    ARMCI_Group_free(&group);
    ARMCI_Free(old[me]);
    memset(parts[me], 1, BYTES);
    memset(local, 2, sizeof local);
    ARMCI_Barrier();

    /* A page that a short transfer has used takes a faster path, which has to check as much. */
    ARMCI_GetValueInt(remote, target);
    if (me == 0) make_bad_calls();

    ARMCI_Barrier();
    EACH(at, BYTES) CHECK(((char *)parts[me])[at] == 1 && local[at] == 2);
    ARMCI_Finalize();
    return MPI_Finalize();
}
