/* calls RANKS NODES [PART OF THE NAMES OF THE CASES TO RUN] */
#include "calls.h"

void *window[MOST_RANKS];

int main(int argc, char **argv) {
    const Case *families[] = {transfer_cases, shape_cases, order_cases,
                              memory_cases,   group_cases, message_cases};
    MPI_Init(&argc, &argv);
    join(argc, argv);
    CHECK(ranks <= MOST_RANKS);
    EQUAL(ARMCI_Init_args(&argc, &argv), 0);
    EQUAL(armci_domain_count(ARMCI_DOMAIN_SMP), nodes);
    ARMCI_Malloc(window, WINDOW_BYTES);
    EACH(family, LENGTH(families)) {
        for (const Case *test = families[family]; test->name; test++) {
            if (argc > 3 && !strstr(test->name, argv[3])) continue;
            memset(window[me], 0, WINDOW_BYTES);
            ARMCI_Barrier();
            double started = MPI_Wtime();
            test->run();
            ARMCI_Barrier();
            if (me == 0) printf("%s: %.2f s\n", test->name, MPI_Wtime() - started);
            fflush(stdout);
        }
    }
    ARMCI_Free(window[me]);
    ARMCI_Finalize();
    return MPI_Finalize();
}
