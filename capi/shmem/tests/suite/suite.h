/* What all parts of the suite share. Its lists of types follow the specification's tables, not ours. */
#include <complex.h>
#include <shmemx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* This PE, the number of PEs, and the neighbours in their ring. */
extern int me, pes, next, previous;

/* A context whose team is the world backwards, so that a wrong context reaches a wrong PE. */
extern shmem_ctx_t ctx;
#define MIRROR(pe) (pes - 1 - (pe))

void failed(const char *function, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : failed(__func__, __LINE__, #condition))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* The four ways to call a routine, each with its name for a PE of the world and its quiet. */
#define TYPED(N, verb, ...) shmem_##N##_##verb(__VA_ARGS__)
#define GENERIC(N, verb, ...) shmem_##verb(__VA_ARGS__)
#define TYPED_CTX(N, verb, ...) shmem_ctx_##N##_##verb(ctx, __VA_ARGS__)
#define GENERIC_CTX(N, verb, ...) shmem_##verb(ctx, __VA_ARGS__)
#define EACH_FORM(X, N, T) \
    X(N, T, TYPED, next, shmem_quiet()) \
    X(N, T, GENERIC, next, shmem_quiet()) \
    X(N, T, TYPED_CTX, MIRROR(next), shmem_ctx_quiet(ctx)) \
    X(N, T, GENERIC_CTX, MIRROR(next), shmem_ctx_quiet(ctx))

#define BITWISE_AMO_TYPES(X) \
    X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long) \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define SIGNED_TYPES(X) X(int, int) X(long, long) X(longlong, long long)
#define AMO_TYPES(X) BITWISE_AMO_TYPES(X) SIGNED_TYPES(X) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define FLOAT_TYPES(X) X(float, float) X(double, double)
#define SHORT_TYPES(X) X(short, short) X(ushort, unsigned short)
#define COMPLEX_TYPES(X) X(complexf, float complex) X(complexd, double complex)
#define RMA_TYPES(X) \
    AMO_TYPES(X) FLOAT_TYPES(X) SHORT_TYPES(X) X(longdouble, long double) \
    X(char, char) X(schar, signed char) X(uchar, unsigned char) \
    X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)

void test_active_sets(void), test_atomics(void), test_collectives(void), test_extensions(void);
void test_memory(void), test_sessions(void), test_teams(void), test_threads(void), test_transfers(void), test_waits(void);
