/* Nanoseconds for each operation between two PEs. It uses only OpenSHMEM 1.4, and checks its data. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WORDS = 1 << 17, BATCHES = 15 };
static long global[WORDS];
static long *local;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static void check(int holds) {
    if (holds) return;
    fputs("wrong data\n", stderr);
    shmem_global_exit(1);
}

/* Prints the median over the batches. */
#define MEASURE(repeats, statement, ...) { \
    double times[BATCHES]; \
    for (int batch = 0; batch < BATCHES; batch++) { \
        double start = now(); \
        for (int repeat = 0; repeat < (repeats); repeat++) { statement; } \
        times[batch] = (now() - start) / (repeats); \
    } \
    qsort(times, BATCHES, sizeof *times, ascending); \
    if (shmem_my_pe() == 0) printf(__VA_ARGS__), printf("\t%.1f\n", times[BATCHES / 2]); \
}

static void one_sided(const char *place, long *remote, int share) {
    const struct { const char *name; int words, repeats; } sizes[] = {
        {"8 B", 1, 50000}, {"4 KiB", 512, 20000}, {"1 MiB", WORDS, 100}};
    for (int size = 0; size < 3; size++) {
        int words = sizes[size].words, repeats = sizes[size].repeats / share;
        local[words - 1] = words;
        MEASURE(repeats, shmem_long_put(remote, local, words, 1); shmem_quiet(), "put and quiet, %s, %s", sizes[size].name, place)
        local[words - 1] = 0;
        MEASURE(repeats, shmem_long_get(local, remote, words, 1), "get, %s, %s", sizes[size].name, place)
        check(local[words - 1] == words);
    }
    int repeats = 50000 / share;
    MEASURE(repeats, shmem_long_p(remote, 0, 1), "p, %s", place)
    shmem_quiet();
    MEASURE(repeats, shmem_long_atomic_fetch_add(remote, 1, 1), "fetch-add, %s", place)
    check(shmem_long_g(remote, 1) == BATCHES * repeats);
}

int main(void) {
    shmem_init();
    check(shmem_n_pes() == 2);
    long *heap = shmem_align(4096, sizeof global);
    local = aligned_alloc(4096, sizeof global);
    memset(local, 0, sizeof global);
    if (shmem_my_pe() == 0) {
        one_sided("heap", heap, 1);
        /* Some libraries are far slower on globals. */
        one_sided("global", global, 10);
    }
    shmem_barrier_all();
    MEASURE(5000, shmem_barrier_all(), "barrier")
    fflush(stdout);
    shmem_finalize();
    return 0;
}
