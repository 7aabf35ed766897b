/* Threads that communicate at once: on contexts and teams of their own, and on the default context. */
#include <pthread.h>
#include <unistd.h>

#include "suite.h"

enum { THREADS = 3, ROUNDS = 20 };
static shmem_team_t teams[THREADS];
static long counter, slots[THREADS], sums[THREADS];

static void *work(void *argument) {
    long thread = (long)argument;
    shmem_ctx_t own;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &own) == 0);
    for (long round = 1; round <= ROUNDS; round++) {
        shmem_long_atomic_inc(&counter, 0);
        shmem_ctx_long_p(own, &slots[thread], round, next);
        shmem_ctx_quiet(own);
        CHECK(shmem_long_g(&slots[thread], next) == round);
        sums[thread] = round + thread;
        shmem_long_sum_reduce(teams[thread], &sums[thread], &sums[thread], 1);
        CHECK(sums[thread] == (round + thread) * pes);
    }
    shmem_ctx_destroy(own);
    return NULL;
}

/* Thread 0 sums on the world team, 1 on the even or the odd PEs, and the rest on the set of all PEs.
 * The PEs start their threads in different orders, so each meets the sets in its own order. */
enum { SUMMERS = 6 };
static void *sum(void *argument) {
    static long sync[SUMMERS][2][SHMEM_REDUCE_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], data[SUMMERS];
    long thread = (long)argument;
    int halves = thread == 1, start = halves * (me % 2), size = halves ? (pes + 1 - start) / 2 : pes;
    for (int round = 0; round < ROUNDS; round++) {
        long *own = &data[thread], term = *own = 1000 * thread + round;
        if (thread == 0) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, own, own, 1);
        else shmem_long_sum_to_all(own, own, 1, start, halves, size, work, sync[thread][round % 2]);
        CHECK(*own == size * term);
    }
    return NULL;
}

static void collectives_side_by_side(void) {
    pthread_t threads[SUMMERS];
    for (long at = 0; at < SUMMERS; at++) {
        CHECK(pthread_create(&threads[at], NULL, sum, (void *)((at + 2 * me) % SUMMERS)) == 0);
        usleep(me ? 20000 : 0);
    }
    for (int at = 0; at < SUMMERS; at++) CHECK(pthread_join(threads[at], NULL) == 0);
}

void test_threads(void) {
    collectives_side_by_side();
    pthread_t threads[THREADS];
    for (long thread = 0; thread < THREADS; thread++) {
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &teams[thread]) == 0);
        CHECK(pthread_create(&threads[thread], NULL, work, (void *)thread) == 0);
    }
    /* The heap changes under them. */
    for (int round = 0; round < 5; round++) shmem_free(shmem_malloc(1 << 20));
    for (int thread = 0; thread < THREADS; thread++) CHECK(pthread_join(threads[thread], NULL) == 0);
    shmem_barrier_all();
    CHECK(me != 0 || counter == THREADS * ROUNDS * pes);
}
