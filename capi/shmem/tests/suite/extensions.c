/* shmemx.h: N-level transfers, accumulates and the 16-bit floats. */
#include "suite.h"

/* A 2 x 3 x 4 corner of a cube, with its planes in reverse order. */
static void levels(void) {
    static char cube[4][5][6];
    char block[2][3][4], back[2][2][3][4];
    const size_t counts[] = {4, 3, 2};
    const ptrdiff_t in_cube[] = {6, -30}, packed[] = {4, 12};
    for (int at = 0; at < 24; at++) ((char *)block)[at] = 1 + at + me;
    shmemx_putmem_strided(&cube[1][0][0], in_cube, block, packed, counts, 2, next);
    shmemx_ctx_putmem_strided_nbi(ctx, &cube[3][0][0], in_cube, block, packed, counts, 2, MIRROR(next));
    shmem_ctx_quiet(ctx);
    shmem_barrier_all();
    for (int at = 0; at < 120; at++) {
        int z = at / 30, y = at / 6 % 5, x = at % 6;
        CHECK(cube[z][y][x] == (y < 3 && x < 4 ? 1 + (1 - z % 2) * 12 + y * 4 + x + previous : 0));
    }
    shmemx_ctx_getmem_strided(ctx, back[0], packed, &cube[1][0][0], in_cube, counts, 2, MIRROR(next));
    shmemx_getmem_strided_nbi(back[1], packed, &cube[3][0][0], in_cube, counts, 2, next);
    shmem_quiet();
    CHECK(!memcmp(back[0], block, sizeof block) && !memcmp(back[1], block, sizeof block));
}

/* All PEs update the last one's matrix at once. */
#define ACCUMULATE(N, T) { \
    static T matrix[3][4]; \
    T source[4] = {1, 2, 3, 4}, scale = (T)(2 + 3 * I); \
    const size_t counts[] = {2, 2}; \
    const ptrdiff_t wide[] = {4}, narrow[] = {2}; \
    shmemx_##N##_accumulate(matrix[0], source, scale, 3, pes - 1); \
    shmemx_ctx_##N##_accumulate_strided(ctx, &matrix[1][1], wide, source, narrow, scale, counts, 1, 0); \
    shmem_ctx_quiet(ctx); \
    shmem_barrier_all(); \
    const int added[3][4] = {{1, 2, 3, 0}, {0, 1, 2, 0}, {0, 3, 4, 0}}; \
    for (int at = 0; at < 12 && me == pes - 1; at++) CHECK(matrix[at / 4][at % 4] == added[at / 4][at % 4] * pes * scale); \
}

/* The bits of a small positive whole number, in a format with this many bits of fraction. */
static uint16_t encode(int number, int fraction_bits) {
    int exponent = 0, bias = (1 << (14 - fraction_bits)) - 1;
    while (number >> (exponent + 1)) exponent++;
    return ((exponent + bias) << fraction_bits) + ((number - (1 << exponent)) << fraction_bits >> exponent);
}

#define HALVES(N, BITS) { \
    static uint16_t mine, two, result, total, all[8]; \
    mine = encode(me + 1, BITS), two = encode(2, BITS); \
    shmemx_##N##_sum_reduce(SHMEM_TEAM_WORLD, &result, &mine, 1); \
    CHECK(result == encode(pes * (pes + 1) / 2, BITS)); \
    shmemx_##N##_prod_reduce(SHMEM_TEAM_WORLD, &result, &two, 1); \
    CHECK(result == encode(1 << pes, BITS)); \
    shmemx_##N##_max_reduce(SHMEM_TEAM_WORLD, &result, &mine, 1); \
    CHECK(result == encode(pes, BITS)); \
    shmemx_##N##_min_reduce(SHMEM_TEAM_WORLD, &result, &mine, 1); \
    CHECK(result == encode(1, BITS)); \
    shmemx_##N##_sum_inscan(SHMEM_TEAM_WORLD, &result, &two, 1); \
    CHECK(result == encode(2 * (me + 1), BITS)); \
    shmemx_##N##_fcollect(SHMEM_TEAM_WORLD, all, &mine, 1); \
    CHECK(all[pes - 1] == encode(pes, BITS)); \
    shmemx_##N##_accumulate(&total, &mine, (shmemx_##N##_t){two}, 1, 0); \
    shmem_barrier_all(); \
    CHECK(shmemx_##N##_g(&total, 0).bits == encode(pes * (pes + 1), BITS)); \
}

void test_extensions(void) {
    levels();
    SIGNED_TYPES(ACCUMULATE)
    FLOAT_TYPES(ACCUMULATE)
    COMPLEX_TYPES(ACCUMULATE)
    HALVES(half, 10)
    HALVES(bfloat16, 7)
}
