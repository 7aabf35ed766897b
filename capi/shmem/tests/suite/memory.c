/* The heap, globals and pointers to other PEs. */
#include <sys/wait.h>
#include <unistd.h>

#include "suite.h"

long initialized = 77;
static char untouched[8 << 20];
static const int constant[] = {3, 1, 4};

/* Writes both ends of the next PE's object, and finds the previous PE's marks in its own. */
static void check_symmetric(char *object, size_t bytes) {
    shmem_char_p(object, me + 1, next);
    shmem_char_p(object + bytes - 1, me + 1, next);
    shmem_barrier_all();
    CHECK(object[0] == previous + 1 && object[bytes - 1] == previous + 1);
}

static void globals(void) {
    int on_stack = 0, last;
    CHECK(shmem_long_g(&initialized, next) == 77);
    shmem_int_get(&last, &constant[2], 1, next);
    CHECK(last == 4);
    check_symmetric(untouched, sizeof untouched);
    CHECK(shmem_addr_accessible(&initialized, next) && !shmem_addr_accessible(&initialized, pes));
    CHECK(!shmem_addr_accessible(&on_stack, next) && !shmem_ptr(&on_stack, next));
}

static void pointers(void) {
    static int global;
    int *objects[] = {&global, shmem_malloc(sizeof(int))};
    for (int which = 0; which < COUNT(objects); which++) {
        *objects[which] = 100 + me;
        shmem_barrier_all();
        CHECK(shmem_ptr(objects[which], me) == objects[which]);
        for (int pe = 0; pe < pes; pe++) {
            int *theirs = shmem_ptr(objects[which], pe);
            int place = shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, SHMEM_TEAM_SHARED);
            CHECK(place < 0 ? !theirs : theirs && *theirs == 100 + pe);
            CHECK(shmem_team_ptr(SHMEM_TEAM_SHARED, objects[which], place) == theirs);
        }
    }
    shmem_free(objects[1]);
}

static void a_forked_child_has_its_own_globals(void) {
    static volatile int value;
    int status;
    value = 1;
    pid_t child = fork();
    if (child == 0) {
        /* At an exit, a leak check would miss the threads that were not forked. */
        execlp(value++ == 1 && untouched[0] == previous + 1 ? "true" : "false", "child", NULL);
        _exit(2);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0 && value == 1);
}

static void sizes_and_alignments(void) {
    CHECK(!shmem_malloc(0) && !shmem_calloc(0, 8) && !shmem_align(24, 8));
    CHECK(!shmem_malloc((size_t)1 << 50) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2, 4));
    CHECK(!shmem_align((size_t)1 << 63, 8));
    shmem_free(NULL);
    for (size_t alignment = 8; alignment <= 1 << 21; alignment *= 8) {
        char *object = shmem_align(alignment, 1000);
        CHECK(object && (uintptr_t)object % alignment == 0);
        check_symmetric(object, 1000);
        shmem_free(object);
    }
    for (size_t bytes = 100; bytes <= 1000000; bytes *= 100) {
        char *used = shmem_malloc_with_hints(bytes, SHMEM_MALLOC_ATOMICS_REMOTE);
        memset(used, 0xff, bytes);
        shmem_free(used);
        char *zeroed = shmem_calloc(bytes / 4, 4);
        CHECK(zeroed[0] == 0 && !memcmp(zeroed, zeroed + 1, bytes - 1));
        shmem_free(zeroed);
    }
}

static void realloc_keeps_the_contents(void) {
    const size_t sizes[] = {10, 20, 5000, 3 << 20, 2 << 20, 300, 10};
    char *object = NULL;
    for (int step = 0; step < COUNT(sizes); step++) {
        object = shmem_realloc(object, sizes[step]);
        CHECK(step == 0 || !strcmp(object + 1, "kept"));
        strcpy(object + 1, "kept");
        check_symmetric(object, sizes[step]);
    }
    CHECK(!shmem_realloc(object, (size_t)1 << 50) && !strcmp(object + 1, "kept"));
    CHECK(!shmem_realloc(object, 0));
}

/* Every PE draws the same numbers, and no two live objects may overlap. */
static void churn(void) {
    char *objects[32] = {0};
    size_t sizes[32] = {0};
    unsigned seed = 5;
    for (int step = 0; step < 100 + COUNT(objects); step++) {
        int slot = step < 100 ? rand_r(&seed) % COUNT(objects) : step - 100;
        char *object = objects[slot];
        CHECK(!object || (object[0] == slot && !memcmp(object, object + 1, sizes[slot] - 1)));
        shfree(object);
        if (step >= 100) continue;
        sizes[slot] = 1 + rand_r(&seed) % (step % 4 ? 300000 : 300);
        objects[slot] = shmalloc(sizes[slot]);
        memset(objects[slot], slot, sizes[slot] - 1);
        shmem_char_p(objects[slot] + sizes[slot] - 1, slot, next);
        shmem_barrier_all();
    }
}

void test_memory(void) {
    globals();
    pointers();
    a_forked_child_has_its_own_globals();
    sizes_and_alignments();
    realloc_keeps_the_contents();
    churn();
}
