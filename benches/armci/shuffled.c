/* Times vector calls of 20,000 one-segment descriptors, with destinations in order and shuffled. */
#include <mpi.h>
#include <stdio.h>

#include "armci.h"

enum { SEGMENTS = 20000, PRIME = 7919, ROUNDS = 15 };
enum verb { GET, PUT, ACCUMULATE };

static long local[2 * SEGMENTS];
static void *sources[SEGMENTS], *destinations[SEGMENTS];
static armci_giov_t list[SEGMENTS];

/* With two `lengths`, segments of 8 and 16 bytes alternate. */
static double seconds(enum verb verb, long *remote, int lengths, int shuffles) {
    long *from = verb == GET ? remote : local, *to = verb == GET ? local : remote, one = 1;
    for (long i = 0; i < SEGMENTS; i++) {
        sources[i] = from + 2 * i;
        destinations[i] = to + 2 * (shuffles ? i * PRIME % SEGMENTS : i);
        list[i] = (armci_giov_t){sources + i, destinations + i, 8 + 8 * (i % lengths), 1};
    }
    double start = MPI_Wtime();
    if (verb == GET) ARMCI_GetV(list, SEGMENTS, 1);
    else if (verb == PUT) ARMCI_PutV(list, SEGMENTS, 1);
    else ARMCI_AccV(ARMCI_ACC_LNG, &one, list, SEGMENTS, 1);
    ARMCI_Fence(1);
    return MPI_Wtime() - start;
}

static void compare(enum verb verb, long *remote, int lengths) {
    const char *names[] = {"get", "put", "accumulate"};
    double best[2] = {1e9, 1e9};
    for (int round = 0; round < 2 * ROUNDS; round++) {
        double taken = seconds(verb, remote, lengths, round % 2);
        if (taken < best[round % 2]) best[round % 2] = taken;
    }
    printf("| %s | %s | %.0f | %.0f | %.2f |\n", names[verb], lengths == 1 ? "8" : "8 and 16",
           1e6 * best[0], 1e6 * best[1], best[1] / best[0]);
}

int main(int argc, char **argv) {
    void *parts[2];
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    if (armci_msg_nproc() != 2) ARMCI_Error("this needs 2 ranks", 2);
    ARMCI_Malloc(parts, sizeof local);
    if (armci_msg_me() == 0) {
        puts("| Call | Segment bytes | In order, µs | Shuffled, µs | Ratio |\n|---|---|--:|--:|--:|");
        for (int lengths = 1; lengths <= 2; lengths++)
            for (enum verb verb = GET; verb <= ACCUMULATE; verb++) compare(verb, parts[1], lengths);
    }
    ARMCI_Finalize();
    return MPI_Finalize();
}
