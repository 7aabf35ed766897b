/* Atomics and locks. Each PE has the next PE's words to itself, except where they contend. */
#include "suite.h"

/* The word lies between two that must stay zero. */
#define WORD(T) \
    static T words[3]; \
    T *word = &words[1], fetched[4] = {0};
#define FINISH(T, CALL, N, pe, quiet, last) \
    quiet; \
    CHECK(CALL(N, g, word, pe) == (T)(last)); \
    CHECK(CALL(N, g, word - 1, pe) == 0 && CALL(N, g, word + 1, pe) == 0);

/* Negative numbers fill the whole width, and show a wrong sign extension. */
#define EXTENDED(N, T, CALL, pe, quiet) { \
    WORD(T) \
    CALL(N, atomic_set, word, (T)-3, pe); \
    quiet; \
    CHECK(CALL(N, atomic_fetch, word, pe) == (T)-3); \
    CHECK(CALL(N, atomic_swap, word, (T)2.5, pe) == (T)-3); \
    CALL(N, atomic_fetch_nbi, &fetched[0], word, pe); \
    quiet; \
    CALL(N, atomic_swap_nbi, &fetched[2], word, (T)-9, pe); \
    FINISH(T, CALL, N, pe, quiet, -9) \
    CHECK(fetched[0] == (T)2.5 && fetched[1] == 0 && fetched[2] == (T)2.5 && fetched[3] == 0); \
}

#define STANDARD(N, T, CALL, pe, quiet) { \
    WORD(T) \
    CALL(N, atomic_add, word, (T)-3, pe); \
    CALL(N, atomic_inc, word, pe); \
    quiet; \
    CHECK(CALL(N, atomic_fetch_inc, word, pe) == (T)-2); \
    CHECK(CALL(N, atomic_compare_swap, word, 1, 50, pe) == (T)-1); \
    CHECK(CALL(N, atomic_compare_swap, word, (T)-1, (T)-5, pe) == (T)-1); \
    CHECK(CALL(N, atomic_fetch_add, word, 7, pe) == (T)-5); \
    CALL(N, atomic_fetch_inc_nbi, &fetched[0], word, pe); \
    quiet; \
    CALL(N, atomic_fetch_add_nbi, &fetched[1], word, 4, pe); \
    quiet; \
    CALL(N, atomic_compare_swap_nbi, &fetched[2], word, 7, 8, pe); \
    FINISH(T, CALL, N, pe, quiet, 8) \
    CHECK(fetched[0] == 2 && fetched[1] == 3 && fetched[2] == 7 && fetched[3] == 0); \
}

#define BITWISE(N, T, CALL, pe, quiet) { \
    WORD(T) \
    CALL(N, atomic_xor, word, ~(T)0x0f, pe); \
    quiet; \
    CALL(N, atomic_or, word, 0x13, pe); \
    quiet; \
    CALL(N, atomic_and, word, ~(T)0x24, pe); \
    quiet; \
    CHECK(CALL(N, atomic_fetch_and, word, 0xff, pe) == ~(T)0x2c); \
    CHECK(CALL(N, atomic_fetch_or, word, 0x06, pe) == 0xd3); \
    CHECK(CALL(N, atomic_fetch_xor, word, 0x0c, pe) == 0xd7); \
    CALL(N, atomic_fetch_and_nbi, &fetched[0], word, 0x3f, pe); \
    quiet; \
    CALL(N, atomic_fetch_or_nbi, &fetched[1], word, 0x06, pe); \
    quiet; \
    CALL(N, atomic_fetch_xor_nbi, &fetched[2], word, 0x30, pe); \
    FINISH(T, CALL, N, pe, quiet, 0x2f) \
    CHECK(fetched[0] == 0xdb && fetched[1] == 0x1b && fetched[2] == 0x1f && fetched[3] == 0); \
}

#define OLD_EXTENDED(N, T, CALL) { \
    static T word; \
    CALL(N, set, &word, (T)-3, next); \
    shmem_quiet(); \
    CHECK(CALL(N, swap, &word, (T)2.5, next) == (T)-3 && CALL(N, fetch, &word, next) == (T)2.5); \
}

#define OLD_STANDARD(N, T, CALL) { \
    static T word; \
    CALL(N, add, &word, -3, next); \
    CALL(N, inc, &word, next); \
    shmem_quiet(); \
    CHECK(CALL(N, finc, &word, next) == (T)-2 && CALL(N, fadd, &word, 5, next) == (T)-1); \
    CHECK(CALL(N, cswap, &word, 4, 9, next) == 4 && shmem_g(&word, next) == 9); \
}

#define ALL_EXTENDED(N, T) EACH_FORM(EXTENDED, N, T)
#define ALL_STANDARD(N, T) EACH_FORM(STANDARD, N, T)
#define ALL_BITWISE(N, T) EACH_FORM(BITWISE, N, T)
#define ALL_OLD_EXTENDED(N, T) OLD_EXTENDED(N, T, TYPED) OLD_EXTENDED(N, T, GENERIC)
#define ALL_OLD_STANDARD(N, T) OLD_STANDARD(N, T, TYPED) OLD_STANDARD(N, T, GENERIC)

static void extended(void) { AMO_TYPES(ALL_EXTENDED) FLOAT_TYPES(ALL_EXTENDED) }
static void standard(void) { AMO_TYPES(ALL_STANDARD) }
static void bitwise(void) { BITWISE_AMO_TYPES(ALL_BITWISE) }
static void old(void) { AMO_TYPES(ALL_OLD_EXTENDED) FLOAT_TYPES(ALL_OLD_EXTENDED) AMO_TYPES(ALL_OLD_STANDARD) }

static void signals(void) {
    static uint64_t signal;
    shmem_signal_set(&signal, 40, next);
    shmem_quiet();
    shmem_signal_add(ctx, &signal, 2, MIRROR(next));
    shmem_ctx_quiet(ctx);
    CHECK(shmem_signal_wait_until(&signal, SHMEM_CMP_GT, 40) == 42);
}

static void contention(void) {
    enum { ROUNDS = 30 };
    static long locks[2], guarded[2], counter, tickets;
    for (int round = 0; round < ROUNDS; round++) {
        int which = round % 2;
        tickets += shmem_long_atomic_fetch_inc(&counter, 0);
        if (round % 3 || shmem_test_lock(&locks[which])) shmem_set_lock(&locks[which]);
        long more = shmem_long_g(&guarded[which], pes - 1) + 1;
        shmem_long_p(&guarded[which], more, pes - 1);
        shmem_clear_lock(&locks[which]);
    }
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &tickets, &tickets, 1);
    CHECK(tickets == ROUNDS * pes * (ROUNDS * pes - 1) / 2);
    CHECK(me != pes - 1 || guarded[0] + guarded[1] == ROUNDS * pes);

    if (me == 0) CHECK(shmem_test_lock(&locks[0]) == 0);
    shmem_barrier_all();
    if (me != 0) CHECK(shmem_test_lock(&locks[0]) == 1);
    shmem_barrier_all();
    if (me == 0) shmem_clear_lock(&locks[0]);
}

void test_atomics(void) {
    extended();
    standard();
    bitwise();
    old();
    signals();
    contention();
}
