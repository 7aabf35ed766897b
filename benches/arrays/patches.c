/* The patch cases of main.rs, for Global Arrays. The argument is the calls in a batch. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include <ga.h>

enum { SIDE = 1024, PATCH = 64, BATCHES = 7 };

static double buffer[PATCH * PATCH];

static void move(int array, int verb, int anywhere, int call) {
    int turn = call + 500 * GA_Nodeid();
    int row = anywhere ? turn * 389 % (SIDE - PATCH) : SIDE / 2 + call % 8 * PATCH;
    int column = anywhere ? turn * 157 % (SIDE - PATCH) : call / 8 % 16 * PATCH;
    int low[] = {row, column}, high[] = {row + PATCH - 1, column + PATCH - 1}, pitch = PATCH;
    double scale = 0.5;
    if (verb == 0)
        NGA_Get(array, low, high, buffer, &pitch);
    else
        NGA_Acc(array, low, high, buffer, &pitch, &scale);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    GA_Initialize();
    if (argc != 2 || GA_Nnodes() != 2)
        GA_Error("needs two ranks and the number of calls", 1);
    int calls = atoi(argv[1]), shape[] = {SIDE, SIDE}, parts[] = {2, 1}, starts[] = {0, SIDE / 2, 0};
    int array = NGA_Create_irreg(C_DBL, 2, shape, "patches", parts, starts);
    int ones = GA_Duplicate(array, "ones");
    double one = 1;
    GA_Fill(ones, &one);

    for (int verb = 0; verb < 2; verb++) {
        for (int anywhere = 0; anywhere < 2; anywhere++) {
            int acts = anywhere || GA_Nodeid() == 0;
            double best = 1e30;
            GA_Fill(array, &one);
            for (int at = 0; at < PATCH * PATCH; at++)
                buffer[at] = 2;
            for (int batch = 0; batch < BATCHES; batch++) {
                GA_Sync();
                double start = MPI_Wtime();
                for (int call = 0; acts && call < calls; call++)
                    move(array, verb, anywhere, call);
                GA_Sync();
                double seconds = (MPI_Wtime() - start) / calls;
                best = seconds < best ? seconds : best;
            }
            double added = (double)verb * (1 + anywhere) * BATCHES * calls * PATCH * PATCH;
            if (GA_Ddot(array, ones) != SIDE * SIDE + added || (acts && buffer[99] != 1 + verb))
                GA_Error("wrong values", 1);
            if (GA_Nodeid() == 0)
                printf("%g\n", best);
        }
    }
    GA_Terminate();
    return MPI_Finalize();
}
