/* Times random 8-byte updates of the next PE's table, outside a session and in one.
 *
 *   oshcc -O2 session.c -o session && FARSPAN_RANKS_PER_NODE=1 FARSPAN_RDMA=off oshrun -n 2 ./session */
#include <shmem.h>
#include <stdio.h>
#include <time.h>

enum { WORDS = 1 << 20, UPDATES = 200000, ROUNDS = 5 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

/* Nanoseconds for each update, until all PEs' updates are complete. */
static double update(uint64_t *table, int puts, long options) {
    int next = (shmem_my_pe() + 1) % shmem_n_pes();
    uint64_t random = 1 + shmem_my_pe();
    shmem_barrier_all();
    double start = now();
    shmem_ctx_session_start(SHMEM_CTX_DEFAULT, options, NULL, 0);
    for (int count = 0; count < UPDATES; count++) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        uint64_t *word = table + (random >> 32) % WORDS;
        if (puts) shmem_uint64_p(word, random, next);
        else shmem_uint64_atomic_xor(word, random, next);
    }
    shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    shmem_barrier_all();
    return (now() - start) / UPDATES;
}

int main(void) {
    shmem_init();
    uint64_t *table = shmem_calloc(WORDS, sizeof *table);
    if (shmem_my_pe() == 0) puts("| Update | No session, ns | Session, ns | Ratio |\n|---|--:|--:|--:|");
    for (int puts = 0; puts < 2; puts++) {
        double best[2] = {1e18, 1e18};
        for (int round = 0; round < 2 * ROUNDS; round++) {
            double taken = update(table, puts, round % 2 ? SHMEM_CTX_SESSION_BATCH : 0);
            if (taken < best[round % 2]) best[round % 2] = taken;
        }
        /* An even number of rounds of the same exclusive ors leaves zeros. */
        for (int at = 0; !puts && at < WORDS; at++)
            if (table[at]) shmem_global_exit(1);
        if (shmem_my_pe() == 0)
            printf("| %s | %.0f | %.0f | %.3f |\n", puts ? "p" : "atomic_xor", best[0], best[1], best[1] / best[0]);
    }
    shmem_finalize();
    return 0;
}
