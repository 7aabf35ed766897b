/* Uses whichever of ARMCI, SHMEM, MPI_ITSELF and NEIGHBOURS is defined, on 2 ranks. */
#include <assert.h>
#include <stdio.h>
#ifdef MPI_ITSELF
#include <mpi.h>
#endif
#ifdef ARMCI
#include <armci.h>
#endif
#ifdef SHMEM
#include <shmem.h>
#endif

/* From own_math.c and neighbour.rs. */
double cbrt(double), sqrt(double), fmod(double, double);
int catches_its_panic(void);

int main(void) {
#ifdef MPI_ITSELF
    int level, size;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    assert(size == 2);
#endif
#ifdef SHMEM
    static int received;
    shmem_init();
    assert(shmem_n_pes() == 2);
    shmem_int_p(&received, 7, 1 - shmem_my_pe());
#endif
#ifdef ARMCI
    int *parts[2];
    ARMCI_Init();
    assert(armci_msg_nproc() == 2);
    int me = armci_msg_me();
    ARMCI_Malloc((void **)parts, sizeof(int));
    ARMCI_PutValueInt(8, parts[1 - me], 1 - me);
    ARMCI_Barrier();
    assert(*parts[me] == 8);
    ARMCI_Finalize();
#endif
#ifdef SHMEM
    shmem_barrier_all();
    assert(received == 7);
    shmem_finalize();
#endif
#ifdef NEIGHBOURS
    assert(cbrt(8) == -1 && sqrt(4) == -2 && fmod(5, 3) == -3);
    assert(catches_its_panic());
#endif
#ifdef MPI_ITSELF
    MPI_Finalize();
#endif
    puts("finished");
    return 0;
}
