#include "check.h"

int me, ranks, nodes, next, previous;

void check_equal(long double got, long double wanted, const char *what, const char *file, int line) {
    if (got == wanted) return;
    printf("%s:%d: rank %d: %s is %.18Lg, not %.18Lg\n", file, line, me, what, got, wanted);
    fflush(stdout);
    PMPI_Abort(MPI_COMM_WORLD, 2);
}

void join(int argc, char **argv) {
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(argc >= 3);
    EQUAL(ranks, atoi(argv[1]));
    nodes = atoi(argv[2]);
    next = (me + 1) % ranks;
    previous = (me + ranks - 1) % ranks;
}

int random_below(int limit) {
    static unsigned long state;
    state = state * 6364136223846793005UL + 2 * me + 1;
    return (state >> 33) % limit;
}
