/* Every put and get, in every form, and their order. */
#include "suite.h"

/* Each routine moves a row of its own. A row ends in elements that none may touch. */
enum { WHOLE, NBI, SIGNALLED, SIGNALLED_NBI, STRIDED, BLOCKS, SINGLE, ROWS, LENGTH = 10 };

/* For each element of a row, its index in the source, or -1. */
static const int origin[ROWS][LENGTH] = {
    [WHOLE] = {0, 1, 2, -1, -1, -1, -1, -1, -1, -1},
    [NBI] = {0, 1, 2, 3, -1, -1, -1, -1, -1, -1},
    [SIGNALLED] = {0, 1, -1, -1, -1, -1, -1, -1, -1, -1},
    [SIGNALLED_NBI] = {0, 1, 2, 3, 4, -1, -1, -1, -1, -1},
    [STRIDED] = {0, -1, -1, 2, -1, -1, 4, -1, -1, -1},
    [BLOCKS] = {0, 1, -1, -1, 3, 4, -1, -1, -1, -1},
    [SINGLE] = {0, -1, -1, -1, -1, -1, -1, -1, -1, -1},
};

/* Symmetric, and large enough for any type. */
static long double source_bytes[LENGTH], dest_bytes[ROWS][LENGTH];
static uint64_t signals[2];

/* A valid number of any type. Valgrind keeps only a `double`'s digits of a `long double`. */
static void make_element(char *element, size_t size, int number) {
    int lowest = size > 8 ? 2 : 0;
    memset(element, 0xC0, size);
    memset(element, 0, lowest);
    element[lowest] = number;
}

static void prepare(size_t size, void *fetched) {
    for (int at = 0; at < LENGTH; at++) make_element((char *)source_bytes + at * size, size, me * LENGTH + at);
    memset(dest_bytes, 0, sizeof dest_bytes);
    memset(fetched, 0, ROWS * LENGTH * size);
    signals[0] = signals[1] = 5;
    shmem_sync_all();
}

/* Only the first `size` bytes of an element's `stride` count. */
static int row_is(int pe, int row, const void *rows, size_t stride, size_t size) {
    for (int at = 0; at < LENGTH; at++) {
        char expected[16] = {0};
        if (origin[row][at] >= 0) make_element(expected, size, pe * LENGTH + origin[row][at]);
        if (memcmp((const char *)rows + (row * LENGTH + at) * stride, expected, size)) return 0;
    }
    return 1;
}

static void verify(const char *name, size_t size, const void *fetched, int rows) {
    shmem_sync_all();
    for (int row = 0; row < rows; row++) {
        /* A `long double` that is passed by value may lose its padding. */
        size_t compared = row == SINGLE && size > 10 ? 10 : size;
        int has_get = row != SIGNALLED && row != SIGNALLED_NBI;
        if (!row_is(previous, row, dest_bytes, size, compared)) failed(name, row, "this put's row");
        if (has_get && !row_is(next, row, fetched, size, compared)) failed(name, row, "this get's row");
    }
    if (signals[0] != 7 || signals[1] != 12) failed(name, __LINE__, "the signals");
}

#define START(T) \
    T *source = (T *)source_bytes, (*dest)[LENGTH] = (void *)dest_bytes, fetched[ROWS][LENGTH]; \
    prepare(sizeof(T), fetched);

/* `CALL(N, verb, suffix, ...)`, since a size stands between the two. */
#define CONTIGUOUS(CALL, N, pe) \
    CALL(N, put, , dest[WHOLE], source, 3, pe); \
    CALL(N, get, , fetched[WHOLE], source, 3, pe); \
    CALL(N, put, _nbi, dest[NBI], source, 4, pe); \
    CALL(N, get, _nbi, fetched[NBI], source, 4, pe); \
    CALL(N, put, _signal, dest[SIGNALLED], source, 2, &signals[0], 7, SHMEM_SIGNAL_SET, pe); \
    CALL(N, put, _signal_nbi, dest[SIGNALLED_NBI], source, 5, &signals[1], 7, SHMEM_SIGNAL_ADD, pe);
#define WITH_STRIDES(CALL, N, pe) \
    CALL(N, iput, , dest[STRIDED], source, 3, 2, 3, pe); \
    CALL(N, iget, , fetched[STRIDED], source, 3, 2, 3, pe); \
    CALL(N, ibput, , dest[BLOCKS], source, 4, 3, 2, 2, pe); \
    CALL(N, ibget, , fetched[BLOCKS], source, 4, 3, 2, 2, pe);

#define SPLIT_TYPED(N, verb, suffix, ...) TYPED(N, verb##suffix, __VA_ARGS__)
#define SPLIT_GENERIC(N, verb, suffix, ...) GENERIC(N, verb##suffix, __VA_ARGS__)
#define SPLIT_TYPED_CTX(N, verb, suffix, ...) TYPED_CTX(N, verb##suffix, __VA_ARGS__)
#define SPLIT_GENERIC_CTX(N, verb, suffix, ...) GENERIC_CTX(N, verb##suffix, __VA_ARGS__)
#define SPLIT_HALF(N, verb, suffix, ...) HALF(N, verb##suffix, __VA_ARGS__)
#define HALF(N, verb, ...) shmemx_##N##_##verb(__VA_ARGS__)
#define SIZED(N, verb, suffix, ...) shmem_##verb##N##suffix(__VA_ARGS__)
#define SIZED_CTX(N, verb, suffix, ...) shmem_ctx_##verb##N##suffix(ctx, __VA_ARGS__)

#define TYPED_ROUTINES(N, T, CALL, pe, quiet) { \
    START(T) \
    CONTIGUOUS(SPLIT_##CALL, N, pe) \
    WITH_STRIDES(SPLIT_##CALL, N, pe) \
    CALL(N, p, dest[SINGLE], source[0], pe); \
    fetched[SINGLE][0] = CALL(N, g, source, pe); \
    quiet; \
    verify(#CALL " " #N, sizeof(T), fetched, ROWS); \
}
#define SIZED_ROUTINES(N, T, CALL, pe, quiet) { \
    START(T) \
    CONTIGUOUS(CALL, N, pe) \
    WITH_STRIDES(CALL, N, pe) \
    quiet; \
    verify(#CALL " " #N, sizeof(T), fetched, SINGLE); \
}
#define MEM_ROUTINES(N, T, CALL, pe, quiet) { \
    START(T) \
    CONTIGUOUS(CALL, N, pe) \
    quiet; \
    verify(#CALL " " #N, sizeof(T), fetched, STRIDED); \
}
#define WITH_AND_WITHOUT_CTX(X, N, T) \
    X(N, T, SIZED, next, shmem_quiet()) \
    X(N, T, SIZED_CTX, MIRROR(next), shmem_ctx_quiet(ctx))

#define DEFINE(N, T) static void move_##N(void) { EACH_FORM(TYPED_ROUTINES, N, T) }
#define RUN(N, T) move_##N();
RMA_TYPES(DEFINE)

static void untyped(void) {
    WITH_AND_WITHOUT_CTX(SIZED_ROUTINES, 8, uint8_t)
    WITH_AND_WITHOUT_CTX(SIZED_ROUTINES, 16, uint16_t)
    WITH_AND_WITHOUT_CTX(SIZED_ROUTINES, 32, uint32_t)
    WITH_AND_WITHOUT_CTX(SIZED_ROUTINES, 64, uint64_t)
    WITH_AND_WITHOUT_CTX(SIZED_ROUTINES, 128, double complex)
    WITH_AND_WITHOUT_CTX(MEM_ROUTINES, mem, char)
    TYPED_ROUTINES(half, shmemx_half_t, HALF, next, shmem_quiet())
    TYPED_ROUTINES(bfloat16, shmemx_bfloat16_t, HALF, next, shmem_pe_quiet(&next, 1))
}

static void empty_transfers_take_any_address(void) {
    static uint64_t signal;
    shmem_putmem(NULL, NULL, 0, next);
    shmem_getmem_nbi(NULL, NULL, 0, next);
    shmem_int_iput(NULL, NULL, 1, 1, 0, next);
    shmem_putmem_signal(NULL, NULL, 0, &signal, 3, SHMEM_SIGNAL_SET, next);
    CHECK(shmem_signal_wait_until(&signal, SHMEM_CMP_NE, 0) == 3);
}

/* A flag must not overtake a payload that is long enough to take another route. */
static void order(long *inbox, long rounds_before) {
    enum { WORDS = 40000 };
    static long flag;
    static uint64_t signal;
    long *payload = malloc(WORDS * sizeof(long));
    for (long round = rounds_before + 1; round <= rounds_before + 6; round++) {
        for (int at = 0; at < WORDS; at++) payload[at] = round * WORDS + at;
        if (round % 2) {
            shmem_long_put_nbi(inbox, payload, WORDS, next);
            shmem_fence();
            shmem_long_atomic_set(&flag, round, next);
            shmem_long_wait_until(&flag, SHMEM_CMP_EQ, round);
        } else {
            shmem_long_put_signal_nbi(inbox, payload, WORDS, &signal, 2, SHMEM_SIGNAL_ADD, next);
            while (shmem_signal_fetch(&signal) != (uint64_t)round) continue;
        }
        CHECK(inbox[WORDS - 1] == payload[WORDS - 1] && !memcmp(inbox, payload, WORDS * sizeof(long)));
        shmem_barrier_all();
    }
    memset(payload, 0, WORDS * sizeof(long));
    shmem_long_get(payload, inbox, WORDS, previous);
    CHECK(!memcmp(inbox, payload, WORDS * sizeof(long)));
    shmem_barrier_all();
    free(payload);
}

void test_transfers(void) {
    static long global_inbox[40000];
    RMA_TYPES(RUN)
    untyped();
    empty_transfers_take_any_address();
    long *inbox = shmem_malloc(sizeof global_inbox);
    order(inbox, 0);
    order(global_inbox, 6);
    shmem_free(inbox);
}
