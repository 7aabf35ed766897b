/* The older collectives. The even and the odd PEs each form a set, at the same time. */
#include "suite.h"

static long sync_words[SHMEM_SYNC_SIZE];
static int start, size, place;
#define SET start, 1, size

#define MOVES(BITS) { \
    static int##BITS##_t source[8], one, all[4], uneven[6], swapped[4], spread[8]; \
    for (int at = 0; at < 8; at++) source[at] = place * 8 + at + 1; \
    shmem_broadcast##BITS(&one, source, 1, size - 1, SET, sync_words); \
    CHECK(one == (place == size - 1 ? 0 : (size - 1) * 8 + 1)); \
    shmem_fcollect##BITS(all, source, 1, SET, sync_words); \
    shmem_collect##BITS(uneven, source, place, SET, sync_words); \
    shmem_alltoall##BITS(swapped, source, 1, SET, sync_words); \
    shmem_alltoalls##BITS(spread, source, 2, 2, 1, SET, sync_words); \
    for (int pe = 0; pe < size; pe++) { \
        CHECK(all[pe] == pe * 8 + 1 && (pe == 0 || uneven[pe * (pe - 1) / 2] == pe * 8 + 1)); \
        CHECK(swapped[pe] == pe * 8 + place + 1 && spread[2 * pe] == pe * 8 + 2 * place + 1); \
    } \
}

#define TO_ALL(N, T, verb, formula) { \
    static T source, dest, work[SHMEM_REDUCE_MIN_WRKDATA_SIZE]; \
    __attribute__((unused)) T a = 3, b = 3; \
    for (int pe = 1; pe < size; pe++) b += 3, a = (formula); \
    source = 3 * (place + 1); \
    shmem_##N##_##verb##_to_all(&dest, &source, 1, SET, work, sync_words); \
    CHECK(dest == a); \
}
#define ARITHMETIC(N, T) TO_ALL(N, T, sum, a + b) TO_ALL(N, T, prod, (a) * (b))
#define REAL(N, T) ARITHMETIC(N, T) TO_ALL(N, T, max, b) TO_ALL(N, T, min, a)
#define INTEGER(N, T) REAL(N, T) TO_ALL(N, T, and, a & b) TO_ALL(N, T, or, a | b) TO_ALL(N, T, xor, a ^ b)

static void barriers(void) {
    static int arrived;
    int one = 1;
    shmem_int_put_nbi(&arrived, &one, 1, start + (place + 1) % size * 2);
    shmem_barrier(SET, sync_words);
    CHECK(arrived == 1);
    shmem_sync(me, 0, 1, sync_words);
    shmem_sync(0, 0, pes, sync_words);
}

/* Each block is too large for a pool, so its team goes when it is freed. */
static void sync_arrays_come_and_go(void) {
    for (int round = 0; round < 3; round++) {
        long *block = shmem_calloc(1 << 16, sizeof(long));
        block[0] = round;
        shmem_long_sum_to_all(block, block, 1, SET, block + 1, block + 1024);
        CHECK(block[0] == round * size);
        shmem_free(block);
    }
}

void test_active_sets(void) {
    start = me % 2, size = (pes + 1 - start) / 2, place = me / 2;
    barriers();
    sync_arrays_come_and_go();
    MOVES(32)
    MOVES(64)
    SIGNED_TYPES(INTEGER)
    INTEGER(short, short)
    FLOAT_TYPES(REAL)
    REAL(longdouble, long double)
    COMPLEX_TYPES(ARITHMETIC)
    for (int at = 0; at < SHMEM_SYNC_SIZE; at++) CHECK(sync_words[at] == SHMEM_SYNC_VALUE);
}
