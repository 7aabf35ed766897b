/* Races and a hang in an OpenSHMEM program of three PEs: `shmem racy|correct|hang`. */
#include <shmem.h>
#include <string.h>

static long shared[32], flag, lock, data[32];
static uint64_t arrived;

int main(int argc, char **argv) {
    shmem_init();
    if (shmem_n_pes() != 3 || argc != 2) return 2;
    int me = shmem_my_pe(), correct = strcmp(argv[1], "racy") != 0;
    long *heap = shmem_calloc(32, sizeof(long));

    /* A flag that may overtake its data. */
    if (me == 0) {
        shmem_long_put(shared, data, 32, 1);
        if (correct) shmem_fence();
        shmem_long_p(&flag, 1, 1);
    } else if (me == 1) {
        shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
        shmem_long_get(data, shared, 32, 1);
    }
    shmem_barrier_all();

    /* A signal covers its own payload, and no other put. */
    if (me == 1) {
        shmem_long_put_nbi(heap, data, 16, 2);
        if (correct) shmem_quiet();
        shmem_long_put_signal_nbi(heap + 16, data, 16, &arrived, 1, SHMEM_SIGNAL_SET, 2);
    } else if (me == 2) {
        while (shmem_signal_fetch(&arrived) == 0) {}
        shmem_long_get(data, heap + 16, 16, 2);
        shmem_long_get(data, heap, 16, 2);
    }
    shmem_barrier_all();

    /* One PE updates a total without its lock. */
    if (correct || me != 2) shmem_set_lock(&lock);
    shmem_long_p(heap, shmem_long_g(heap, 0) + 1, 0);
    if (correct || me != 2) shmem_clear_lock(&lock);

    if (strcmp(argv[1], "hang") == 0) {
        shmem_barrier_all();
        if (me == 2) shmem_set_lock(&lock);
        shmem_barrier_all();
        if (me == 0) shmem_set_lock(&lock);
        if (me == 2) shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 7);
    }
    shmem_finalize();
    return 0;
}
