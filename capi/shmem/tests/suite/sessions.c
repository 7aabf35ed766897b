/* Sessions change when small operations travel, and nothing that a program can see. */
#include <sched.h>

#include "suite.h"

enum { WRITES = 1500, LONGEST = 5 };

static void writes_take_their_values_at_once(shmem_ctx_t context, int target) {
    long *rows = shmem_calloc(WRITES * LONGEST, sizeof(long)), *sums = shmem_calloc(2, sizeof(long));
    shmem_ctx_session_config_t config = {.total_ops = 1};
    shmem_ctx_session_start(context, SHMEM_CTX_SESSION_BATCH, &config, SHMEM_CTX_SESSION_TOTAL_OPS);
    shmem_ctx_session_start(context, 0, NULL, 0);
    long row[LONGEST];
    for (int at = 0; at < WRITES; at++) {
        for (int column = 0; column < LONGEST; column++) row[column] = at + column + 1;
        shmem_ctx_long_put(context, rows + at * LONGEST, row, 1 + at % LONGEST, target);
        shmem_ctx_long_atomic_add(context, &sums[0], at, target);
        shmemx_ctx_long_accumulate(context, &sums[1], row, 2, 1, target);
    }
    shmem_ctx_fence(context);
    CHECK(shmem_ctx_long_atomic_fetch_inc(context, sums, target) == WRITES * (WRITES - 1) / 2);
    shmem_ctx_session_stop(context);
    shmem_ctx_session_stop(context);
    shmem_ctx_quiet(context);
    shmem_sync_all();
    for (int at = 0; at < WRITES * LONGEST; at++) {
        int write = at / LONGEST, column = at % LONGEST;
        CHECK(rows[at] == (column <= write % LONGEST ? write + column + 1 : 0));
    }
    CHECK(sums[1] == WRITES * (WRITES + 1));
    shmem_free(sums);
    shmem_free(rows);
}

static void writes_arrive_without_another_call(void) {
    static long flag;
    shmem_ctx_session_start(ctx, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    for (long value = 1; value <= 10; value++) shmem_ctx_long_atomic_inc(ctx, &flag, MIRROR(next));
    while (__atomic_load_n(&flag, __ATOMIC_ACQUIRE) != 10) sched_yield();
    shmem_ctx_session_stop(ctx);
}

void test_sessions(void) {
    shmem_ctx_session_start(SHMEM_CTX_INVALID, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    shmem_ctx_session_stop(SHMEM_CTX_INVALID);
    writes_take_their_values_at_once(SHMEM_CTX_DEFAULT, next);
    writes_take_their_values_at_once(ctx, MIRROR(next));
    writes_arrive_without_another_call();
}
