/* shmem_ring PES: each PE writes to the next one's global. */
#include <shmem.h>
#include <stdlib.h>

static int word = -1;

int main(int argc, char **argv) {
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    shmem_int_p(&word, me, (me + 1) % pes);
    shmem_barrier_all();
    int is_right = argc == 2 && pes == atoi(argv[1]) && word == (me + pes - 1) % pes;
    shmem_finalize();
    return !is_right;
}
