/* A program of the first release, which hands each of OpenSHMEM's handles to the library. */
#include <assert.h>
#include <shmemx.h>
#include <stdio.h>

static long received, sum;
static uint64_t arrived;

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    shmem_team_t team;
    shmem_team_config_t config = {1};
    shmem_ctx_t context;
    assert(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS, &team));
    assert(!shmem_team_create_ctx(team, SHMEM_CTX_PRIVATE, &context));
    assert(shmem_team_n_pes(SHMEMX_TEAM_NODE) == shmem_team_n_pes(SHMEM_TEAM_SHARED));

    long *counter = (long *)shmem_calloc(1, sizeof(long)), value = me;
    shmem_ctx_long_atomic_add(SHMEM_CTX_DEFAULT, counter, 2, 0);
    shmem_ctx_long_put_signal(context, &received, &value, 1, &arrived, 1, SHMEM_SIGNAL_ADD, (me + 1) % pes);
    shmem_signal_wait_until(&arrived, SHMEM_CMP_EQ, 1);
    assert(received == (me + pes - 1) % pes);
    shmem_ctx_destroy(context);
    shmem_barrier_all();

    shmem_long_sum_reduce(team, &sum, counter, 1);
    assert(sum == 2 * pes);
    if (me == 0) printf("%d ranks agree\n", pes);
    shmem_finalize();
    return 0;
}
