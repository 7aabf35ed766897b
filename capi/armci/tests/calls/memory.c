/* Allocation, and what is said about nodes. */
#include "calls.h"

static void parts_may_be_empty(void) {
    /* One allocation for each rank that alone has bytes, and one where nobody has. */
    void *parts[MOST_RANKS + 1][MOST_RANKS];
    EACH(owner, ranks + 1) {
        EQUAL(ARMCI_Malloc_memdev(parts[owner], me == owner ? 8 * ranks : 0, "dram"), 0);
        EACH(rank, ranks) EQUAL(parts[owner][rank] != NULL, rank == owner);
    }
    EACH(gone, ranks + 1) {
        for (int owner = gone; owner < ranks; owner++) {
            ARMCI_PutValueLong(gone + owner, (long *)parts[owner][owner] + me, owner);
            EQUAL(ARMCI_GetValueLong((long *)parts[owner][owner] + me, owner), gone + owner);
        }
        EQUAL(ARMCI_Free_memdev(parts[gone][me]), 0);
    }
}

static void many_allocations_are_told_apart(void) {
    /* Between nodes each one costs several round trips. */
    int count = nodes == 1 ? 2000 : 60;
    void *(*parts)[MOST_RANKS] = malloc(count * sizeof *parts);
    EACH(round, 2) {
        /* The second round refills the holes that the first one leaves. */
        for (int at = 0; at < count; at += 1 + round) {
            ARMCI_Malloc(parts[at], 4 + (at + round + me) % 3 * 3000);
            EQUAL((uintptr_t)parts[at][me] % 4096, 0);
            ARMCI_PutValueInt(at, parts[at][next], next);
        }
        EACH(step, count) {
            int at = random_below(count);
            EQUAL(ARMCI_GetValueInt(parts[at][next], next), at);
        }
        for (int at = 0; at < count; at += 2 - round) ARMCI_Free(parts[at][me]);
    }
    free(parts);
}

static void neighbours_memory_can_be_dereferenced(void) {
    CHECK(ARMCI_Uses_shm() && ARMCI_Same_node(me));
    EACH(rank, ranks) if (ARMCI_Same_node(rank)) AT(int, rank)[me] = me + 1;
    ARMCI_Barrier();
    EACH(rank, ranks) EQUAL(AT(int, me)[rank], ARMCI_Same_node(rank) ? rank + 1 : 0);
}

/* However small the nodes that are reported, ranks on a real one still share memory. */
static void real_neighbours_share_memory(void) {
    const char *setting = getenv("FARSPAN_RANKS_PER_NODE");
    int per_node = setting ? atoi(setting) : ranks, place, first = me, firsts[MOST_RANKS];
    MPI_Comm host, node;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, me, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &place);
    MPI_Comm_split(host, place / per_node, me, &node);
    MPI_Bcast(&first, 1, MPI_INT, 0, node);
    MPI_Allgather(&first, 1, MPI_INT, firsts, 1, MPI_INT, MPI_COMM_WORLD);
    EACH(rank, ranks) if (firsts[rank] == first) AT(int, rank)[me] = 1;
    ARMCI_Barrier();
    EACH(rank, ranks) EQUAL(AT(int, me)[rank], firsts[rank] == first);
    MPI_Comm_free(&node);
    MPI_Comm_free(&host);
}

static void domains_agree_with_each_other(void) {
    const armci_domain_t smp = ARMCI_DOMAIN_SMP;
    int own = armci_domain_my_id(smp), node_of[MOST_RANKS], listed = 0;
    MPI_Allgather(&own, 1, MPI_INT, node_of, 1, MPI_INT, MPI_COMM_WORLD);
    EACH(rank, ranks) {
        EQUAL(armci_domain_id(smp, rank), node_of[rank]);
        EQUAL(armci_domain_same_id(smp, rank), node_of[rank] == own);
        EQUAL(ARMCI_Same_node(rank), node_of[rank] == own);
        EQUAL(armci_sameclusnode(rank), node_of[rank] == own);
        /* Global Arrays needs nodes of one size, whose ranks are consecutive. */
        EQUAL(node_of[rank], rank / (ranks / nodes));
    }
    EACH(node, nodes) {
        int local_rank = 0;
        EACH(rank, ranks) {
            if (node_of[rank] == node) EQUAL(armci_domain_glob_proc_id(smp, node, local_rank++), rank);
        }
        EQUAL(armci_domain_nprocs(smp, node), local_rank);
        listed += local_rank;
    }
    EQUAL(listed, ranks);
    EQUAL(armci_domain_nprocs(smp, -1), armci_domain_nprocs(smp, own));
}

static void an_owners_address_works_for_others(void) {
    void *addresses[MOST_RANKS] = {0};
    addresses[me] = AT(int, me) + 5;
    armci_exchange_address(addresses, ranks);
    ARMCI_PutValueInt(me + 1, addresses[next], next);
    ARMCI_Barrier();
    EQUAL(AT(int, me)[5], previous + 1);
}

const Case memory_cases[] = {
    CASE(parts_may_be_empty),
    CASE(many_allocations_are_told_apart),
    CASE(neighbours_memory_can_be_dereferenced),
    CASE(real_neighbours_share_memory),
    CASE(domains_agree_with_each_other),
    CASE(an_owners_address_works_for_others),
    END,
};
