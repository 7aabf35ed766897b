/* local RANKS NODES: rank 0 moves memory of ARMCI_Malloc_local to the last rank and back, in two jobs.
 *
 * `run` checks in the statistics that direct transfers have copied none of it. */
#include <armci.h>
#include <stdint.h>

#include "check.h"

enum { WORDS = 2048 };

/* The longest is too long to be kept once it is freed, so its address comes back with new pages. */
static const long lengths[] = {WORDS, 3 * WORDS + 1, 5 << 17, WORDS, 65 << 17, 65 << 17};

static long *allocate(long words) {
    long *block = ARMCI_Malloc_local(words * sizeof(long));
    CHECK(block && (uintptr_t)block % 64 == 0);
    return block;
}

/* Moves the last words of `block`. */
static void exchange(long *block, long words, void *remote) {
    static long seed;
    long *moved = block + words - WORDS;
    seed += WORDS;
    EACH(at, WORDS) moved[at] = seed + at;
    ARMCI_Put(moved, remote, WORDS * sizeof(long), ranks - 1);
    memset(moved, 0, WORDS * sizeof(long));
    ARMCI_Get(remote, moved, WORDS * sizeof(long), ranks - 1);
    EACH(at, WORDS) EQUAL(moved[at], seed + at);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    join(argc, argv);
    long *early = allocate(WORDS), *kept[2];
    EACH(job, 2) {
        ARMCI_Init();
        void *parts[ranks];
        ARMCI_Malloc(parts, WORDS * sizeof(long));
        kept[job] = allocate(WORDS);
        EACH(at, WORDS) kept[job][at] = job - at;
        EACH(at, me == 0 ? LENGTH(lengths) - 2 * job : 0) {
            long *block = allocate(lengths[at]), *small = allocate(1);
            exchange(block, lengths[at], parts[ranks - 1]);
            ARMCI_Free_local(block);
            ARMCI_Free_local(small);
        }
        if (job == 0) ARMCI_Free_local(early);
        ARMCI_Finalize();
    }
    EACH(job, 2) {
        EACH(at, WORDS) EQUAL(kept[job][at], job - at);
        ARMCI_Free_local(kept[job]);
    }
    ARMCI_Free_local(allocate(WORDS));
    ARMCI_Free_local(NULL);
    return MPI_Finalize();
}
