/* progress RANKS NODES: rank 0's non-blocking transfers to another node go on while it makes no call.
 *
 * The cases look at what has arrived. Where the library is wrong, they never end. */
#include <armci.h>
#include <fenv.h>
#include <signal.h>
#include <unistd.h>

#include "check.h"

/* Far more than sockets hold. */
enum { LONGS = 4 << 20, BYTES = LONGS * sizeof(long) };

static long *parts[2], *buffer;
static armci_hdl_t handle;

static void fill(long *words, long value) { EACH(at, LONGS) words[at] = value; }

static void sleep_until(long *word, long value) {
    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) != value) usleep(1000);
}

static void a_get_finishes_without_a_wait(void) {
    fill(parts[me], 1);
    ARMCI_Barrier();
    if (me == 1) return;
    ARMCI_NbGet(parts[1], buffer, BYTES, 1, &handle);
    sleep_until(&buffer[LONGS - 1], 1);
    ARMCI_Wait(&handle);
    EACH(at, LONGS) CHECK(buffer[at] == 1);
}

static void a_small_put_leaves_without_a_wait(void) {
    long two = 2;
    if (me == 1) sleep_until(parts[1], 2);
    ARMCI_NbPut(&two, parts[next], sizeof two, next, &handle);
    sleep_until(parts[me], 2);
    ARMCI_Wait(&handle);
}

static int is_stopped(int pid) {
    char path[40], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1);
    fclose(file);
    return state == 'T';
}

static void a_put_returns_while_its_target_is_stopped(void) {
    int target = getpid();
    MPI_Bcast(&target, 1, MPI_INT, 1, MPI_COMM_WORLD);
    if (me == 0) {
        fill(buffer, 3);
        EQUAL(kill(target, SIGSTOP), 0);
        while (!is_stopped(target)) usleep(1000);
        ARMCI_NbPut(buffer, parts[1], BYTES, 1, &handle);
        int unfinished = ARMCI_Test(&handle);
        EQUAL(kill(target, SIGCONT), 0);
        CHECK(unfinished);
        sleep_until(parts[0], 3);
        ARMCI_Wait(&handle);
    } else {
        sleep_until(&parts[1][LONGS - 1], 3);
        ARMCI_PutValueLong(3, parts[0], 0);
    }
    ARMCI_Barrier();
    if (me == 1) EACH(at, LONGS) CHECK(parts[1][at] == 3);
}

/* Rank 1's own thread serves the first round from within its wait, and the library's the second. */
static void sums_are_the_same_whoever_serves(void) {
    double one = 1, tiny = 1e-30, sums[2] = {0, 0};
    fesetround(FE_UPWARD);
    EACH(sleeps, 2) {
        ARMCI_Barrier();
        if (me == 1 && sleeps) sleep_until(parts[1] + 1, 4);
        if (me == 1) continue;
        ARMCI_Put(&one, parts[1], sizeof one, 1);
        EACH(count, 100) ARMCI_Acc(ARMCI_ACC_DBL, &one, &tiny, parts[1], sizeof tiny, 1);
        sums[sleeps] = ARMCI_GetValueDouble(parts[1], 1);
        if (sleeps) ARMCI_PutValueLong(4, parts[1] + 1, 1);
    }
    fesetround(FE_TONEAREST);
    EQUAL(sums[0], sums[1]);
}

int main(int argc, char **argv) {
    void (*cases[])(void) = {a_get_finishes_without_a_wait, a_small_put_leaves_without_a_wait,
                             a_put_returns_while_its_target_is_stopped, sums_are_the_same_whoever_serves};
    MPI_Init(&argc, &argv);
    join(argc, argv);
    CHECK(ranks == 2 && nodes == 2);
    ARMCI_Init();
    ARMCI_Malloc((void **)parts, BYTES);
    buffer = calloc(1, BYTES);
    EACH(at, LENGTH(cases)) {
        ARMCI_INIT_HANDLE(&handle);
        cases[at]();
        ARMCI_Barrier();
    }
    free(buffer);
    ARMCI_Finalize();
    return MPI_Finalize();
}
