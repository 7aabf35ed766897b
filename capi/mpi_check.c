/* Ends a program that was built with another kind of MPI than this library, before either calls it.
 *
 * Open MPI's handles are pointers and MPICH's are integers, but their functions have the same
 * names, so the mixture links and then crashes. The MPIs that derive from MPICH share its ABI. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <mpi.h>
#include <stdio.h>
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
