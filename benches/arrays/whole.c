/* The cases of whole.rs, for Global Arrays. */

#include <math.h>
#include <mpi.h>
#include <stdio.h>

#include <ga.h>
#include <macdecls.h>

enum { SIDE = 2048, SOLVED_SIDE = 512, REPEATS = 5 };

#define BEST(work)                                         \
    do {                                                   \
        double best = 1e30;                                \
        for (int repeat = 0; repeat < REPEATS; repeat++) { \
            GA_Sync();                                     \
            double start = MPI_Wtime();                    \
            work;                                          \
            GA_Sync();                                     \
            best = fmin(best, MPI_Wtime() - start);        \
        }                                                  \
        if (GA_Nodeid() == 0) printf("%g\n", best);        \
    } while (0)

static void check(int holds) {
    if (!holds) GA_Error("wrong values", 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    GA_Initialize();
    check(GA_Nnodes() == 2 && MA_init(C_DBL, 20000000, 20000000));
    int a = NGA_Create(C_DBL, 2, (int[]){SIDE, SIDE}, "a", NULL), b = GA_Duplicate(a, "b");
    int ones = NGA_Create(C_DBL, 1, (int[]){SIDE}, "ones", NULL), index[2];
    double one = 1, value;
    GA_Fill(ones, &one);
    GA_Fill(b, &one);
    BEST(GA_Fill(a, &(double){2}));
    BEST(GA_Scale(a, &(double){-1}));
    BEST(GA_Add(&one, a, &(double){0.5}, b, a));
    check(GA_Ddot(a, b) == 0.5 * SIDE * SIDE);
    BEST(GA_Copy(b, a));
    BEST(check(GA_Ddot(a, b) == SIDE * SIDE));
    BEST(GA_Transpose(b, a));
    BEST(GA_Symmetrize(a));
    BEST(GA_Elem_multiply(a, b, a));
    BEST(GA_Abs_value(a));
    BEST(NGA_Select_elem(a, "max", &value, index));
    BEST(GA_Norm1(a, &value));
    BEST(GA_Scale_rows(a, ones));
    BEST(GA_Shift_diagonal(a, &one));
    check(GA_Ddot(a, b) == SIDE * (SIDE + REPEATS));
    int from[][2] = {{500, 500}, {1999, 1999}}, to[][2] = {{0, 0}, {1499, 1499}};
    BEST(NGA_Copy_patch('N', b, from[0], from[1], a, to[0], to[1]));

    a = NGA_Create(C_DBL, 2, (int[]){SOLVED_SIDE, SOLVED_SIDE}, "a", NULL);
    int c = GA_Duplicate(a, "c"), x = GA_Duplicate(a, "x");
    static double values[SOLVED_SIDE];
    for (int row = GA_Nodeid(); row < SOLVED_SIDE; row += 2) {
        for (int column = 0; column < SOLVED_SIDE; column++) values[column] = 1 / (1 + fabs(row - 1.0 * column));
        NGA_Put(a, (int[]){row, 0}, (int[]){row, SOLVED_SIDE - 1}, values, (int[]){SOLVED_SIDE});
    }
    BEST(GA_Dgemm('N', 'N', SOLVED_SIDE, SOLVED_SIDE, SOLVED_SIDE, 1, a, a, 0, c));
    BEST((GA_Copy(c, x), GA_Lu_solve('N', a, x)));
    GA_Add(&one, x, &(double){-1}, a, x);
    check(GA_Ddot(x, x) < 1e-12);
    BEST(GA_Diag_std_seq(a, x, values));
    GA_Terminate();
    return MPI_Finalize();
}
