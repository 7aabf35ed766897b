/* Team collectives for every type, back to back on the world. */
#include "suite.h"

#define WORLD SHMEM_TEAM_WORLD
#define MEM(N, verb, ...) shmem_##verb##mem(__VA_ARGS__)
#define EACH_PE for (int pe = 0; pe < pes; pe++)

#define MOVES(N, T, CALL) { \
    static T source[16], one[3], all[17], uneven[29], swapped[17], spread[24]; \
    for (int at = 0; at < 16; at++) source[at] = me * 16 + at; \
    CHECK(CALL(N, broadcast, WORLD, one, source, 2, pes - 1) == 0); \
    CHECK(one[1] == (T)((pes - 1) * 16 + 1) && one[2] == 0); \
    CHECK(CALL(N, fcollect, WORLD, all, source, 2) == 0 && all[2 * pes] == 0); \
    CHECK(CALL(N, collect, WORLD, uneven, source, me) == 0 && uneven[pes * (pes - 1) / 2] == 0); \
    CHECK(CALL(N, alltoall, WORLD, swapped, source, 2) == 0 && swapped[2 * pes] == 0); \
    CHECK(CALL(N, alltoalls, WORLD, spread, source, 3, 2, 1) == 0); \
    EACH_PE { \
        CHECK(all[2 * pe + 1] == (T)(pe * 16 + 1) && swapped[2 * pe + 1] == (T)(pe * 16 + 2 * me + 1)); \
        CHECK(pe == 0 || uneven[pe * (pe + 1) / 2 - 1] == (T)(pe * 17 - 1)); \
        CHECK(spread[3 * pe] == (T)(pe * 16 + 2 * me) && spread[3 * pe + 1] == 0); \
    } \
}

/* Small enough for any type. The second is negative on one PE, to tell signed from unsigned. */
#define FIRST(pe) ((pe) % 3 + 1)
#define SECOND(pe) ((pe) == 1 ? -1 : 1)

/* `formula` combines `a` and `b`. Only the PEs below `limit` count. */
#define FOLD(N, T, CALL, verb, formula, limit) { \
    static T source[2], dest[3]; \
    T expected[2] = {0}; \
    source[0] = FIRST(me), source[1] = SECOND(me); \
    for (int pe = 0; pe < (limit); pe++) { \
        for (int at = 0; at < 2; at++) { \
            T a = expected[at], b = at ? SECOND(pe) : FIRST(pe); \
            expected[at] = pe ? (formula) : b; \
        } \
    } \
    CHECK(CALL(N, verb, WORLD, dest, source, 2) == 0); \
    CHECK(dest[0] == expected[0] && dest[1] == expected[1] && dest[2] == 0); \
}
#define ARITHMETIC(N, T, CALL) \
    FOLD(N, T, CALL, sum_reduce, a + b, pes) FOLD(N, T, CALL, prod_reduce, (a) * (b), pes) \
    FOLD(N, T, CALL, sum_inscan, a + b, me + 1) FOLD(N, T, CALL, sum_exscan, a + b, me)
#define ORDERED(N, T, CALL) \
    FOLD(N, T, CALL, max_reduce, a > b ? a : b, pes) FOLD(N, T, CALL, min_reduce, a < b ? a : b, pes)
#define BITWISE(N, T, CALL) \
    FOLD(N, T, CALL, and_reduce, a & b, pes) FOLD(N, T, CALL, or_reduce, a | b, pes) \
    FOLD(N, T, CALL, xor_reduce, a ^ b, pes)

#define BITWISE_TYPES(X) \
    BITWISE_AMO_TYPES(X) X(uchar, unsigned char) X(ushort, unsigned short) X(size, size_t) \
    X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)

#define REAL(N, T, CALL) MOVES(N, T, CALL) ARITHMETIC(N, T, CALL) ORDERED(N, T, CALL)
#define DEFINE(N, T) static void with_##N(void) { REAL(N, T, TYPED) REAL(N, T, GENERIC) }
#define RUN(N, T) with_##N();
#define RUN_COMPLEX(N, T) ARITHMETIC(N, T, TYPED) ARITHMETIC(N, T, GENERIC)
#define RUN_BITWISE(N, T) BITWISE(N, T, TYPED) BITWISE(N, T, GENERIC)
RMA_TYPES(DEFINE)

/* The 2^-60 is lost in a `double`. */
static void long_and_in_place(void) {
    enum { LENGTH = 20001 };
    long double *data = shmem_malloc(LENGTH * sizeof *data);
    for (int at = 0; at < LENGTH; at++) data[at] = me ? at % 4 : 0x1p-60L;
    shmem_sum_reduce(WORLD, data, data, LENGTH);
    for (int at = 0; at < LENGTH; at++) CHECK(data[at] == (pes - 1) * (at % 4) + 0x1p-60L);
    data[LENGTH - 1] = me;
    shmem_broadcast(WORLD, data, data, LENGTH, pes / 2);
    static const long read_only[4] = {1, 2, 3, 4};
    static long copy[4];
    for (int root = 0; root < pes; root++) {
        shmem_broadcast(WORLD, copy, read_only, 4, root);
        CHECK(copy[3] == 4);
        shmem_sync_all();
    }
    CHECK(data[LENGTH - 1] == pes / 2);
    shmem_free(data);
}

void test_collectives(void) {
    RMA_TYPES(RUN)
    COMPLEX_TYPES(RUN_COMPLEX)
    BITWISE_TYPES(RUN_BITWISE)
    MOVES(mem, char, MEM)
    long_and_in_place();
    CHECK(shmem_broadcastmem(WORLD, NULL, NULL, 0, 0) == 0 && shmem_collectmem(WORLD, NULL, NULL, 0) == 0);
    CHECK(shmem_int_sum_reduce(WORLD, NULL, NULL, 0) == 0 && shmem_int_sum_inscan(WORLD, NULL, NULL, 0) == 0);
}
