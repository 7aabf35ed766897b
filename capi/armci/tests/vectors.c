/* vectors RANKS NODES ordered|shuffled: rank 0 moves a long list of descriptors in each direction.
 *
 * No two destinations overlap, so their order must not change how many messages that takes: `run`
 * compares the statistics of the two ways. */
#include <armci.h>

#include "check.h"

enum { SEGMENTS = 3000, PRIME = 1237 };

static long local[2 * SEGMENTS];
static void *here[SEGMENTS], *there[SEGMENTS];
static armci_giov_t list[SEGMENTS];
static int shuffles;

static int place(int segment) { return 2 * (shuffles ? segment * PRIME % SEGMENTS : segment); }

/* Descriptors of one length can be joined. Those of alternating lengths cannot. */
static void describe(long *remote, int is_get, int lengths) {
    EACH(at, SEGMENTS) {
        here[at] = local + (is_get ? place(at) : 2 * at);
        there[at] = remote + (is_get ? 2 * at : place(at));
        void **src = is_get ? there : here, **dst = is_get ? here : there;
        list[at] = (armci_giov_t){src + at, dst + at, (1 + at % lengths) * sizeof(long), 1};
    }
}

static void move(long *remote, int target, int lengths) {
    long two = 2;
    EACH(at, 2 * SEGMENTS) local[at] = at + lengths;
    describe(remote, 0, lengths);
    ARMCI_PutV(list, SEGMENTS, target);
    ARMCI_AccV(ARMCI_ACC_LNG, &two, list, SEGMENTS, target);
    describe(remote, 1, lengths);
    ARMCI_GetV(list, SEGMENTS, target);
    EACH(at, SEGMENTS) EQUAL(local[place(place(at) / 2)], 3 * (2 * at + lengths));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    join(argc, argv);
    EQUAL(ranks, 2);
    shuffles = !strcmp(argv[3], "shuffled");
    ARMCI_Init();
    void *parts[2];
    ARMCI_Malloc(parts, sizeof local);
    if (me == 0) EACH(lengths, 2) move(parts[1], 1, lengths + 1);
    ARMCI_Finalize();
    return MPI_Finalize();
}
