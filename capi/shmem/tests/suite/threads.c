/* Threads that communicate at once: on contexts and teams of their own, and on the default context. */
#include <pthread.h>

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

void test_threads(void) {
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
