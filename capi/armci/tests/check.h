/* What the test programs share. Their first two arguments are the numbers of ranks, and of
 * the nodes that the library should report. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define EACH(index, count) for (int index = 0; index < (count); index++)

#define CHECK(condition) EQUAL(!!(condition), 1)
#define EQUAL(got, wanted) check_equal(got, wanted, #got, __FILE__, __LINE__)

/* The ranks form a ring. */
extern int me, ranks, nodes, next, previous;

void check_equal(long double got, long double wanted, const char *what, const char *file, int line);

/* Fills in the variables above. The wrong mpirun would start jobs of one rank. */
void join(int argc, char **argv);

/* A number below `limit`, from a sequence that depends only on the rank. */
int random_below(int limit);

#endif
