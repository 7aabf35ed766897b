/* Checks that run as the library loads, for mistakes that end a program in its own MPI_Init. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT_(number) #number
#define TEXT(number) TEXT_(number)

/* OTHER_LIBRARY is part of the other ABI, and armci.h defines OTHER_HEADER beside the other mpi.h. */
#if defined(OPEN_MPI)
#define OURS "Open MPI " TEXT(OMPI_MAJOR_VERSION) "." TEXT(OMPI_MINOR_VERSION) "." TEXT(OMPI_RELEASE_VERSION)
#define OTHER "MPICH or an MPI derived from it"
#define OTHER_LIBRARY "MPIR_Dup_fn"
#define OTHER_HEADER farspan_compiled_with_mpich
#elif defined(MPICH_VERSION)
#define OURS "MPICH " MPICH_VERSION
#define OTHER "Open MPI"
#define OTHER_LIBRARY "ompi_mpi_comm_world"
#define OTHER_HEADER farspan_compiled_with_open_mpi
#endif

#ifdef OURS
extern char other_library __asm__(OTHER_LIBRARY) __attribute__((weak));
extern char OTHER_HEADER __attribute__((weak));

/* Open MPI's handles are pointers and MPICH's are integers, but their functions have the same
 * names, so the mixture links and then crashes. The MPIs that derive from MPICH share its ABI. */
__attribute__((constructor(101))) static void check_mpi(void) {
    if (!&other_library && !&OTHER_HEADER) return;
    Dl_info found;
    int is_loaded = &other_library && dladdr(&other_library, &found);
    dprintf(STDERR_FILENO,
            "farspan: %s was built with " OTHER " (%s), but farspan with " OURS ": build the program "
            "and its libraries with %s, or install farspan again with MPICC set to the program's mpicc\n",
            program_invocation_short_name, is_loaded ? found.dli_fname : "by its mpi.h", WRAPPER);
    _exit(1);
}
#endif

#if defined(LIBRARY_armci) && defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
/* These versions abort under a bare srun, and advise building Open MPI again. Later ones start jobs
 * of one rank, which ARMCI_Init refuses. It only warns, because Slurm's own PMI-1 needs no plug-in. */
__attribute__((constructor(102))) static void check_launcher(void) {
    const char *tasks = getenv("SLURM_STEP_NUM_TASKS");
    if (!tasks || atoi(tasks) < 2 || getenv("PMIX_RANK") || getenv("PMI_RANK") || getenv("OMPI_COMM_WORLD_SIZE")) return;
    dprintf(STDERR_FILENO,
            "farspan: srun has started %s tasks with no MPI plug-in. If MPI_Init fails, use "
            "`srun --mpi=pmix`, or another that `srun --mpi=list` shows\n", tasks);
}
#endif
