/* Groups, their memory and their collectives. */
#include "calls.h"

/* Collective over the members, whose world ranks are listed. The group is a copy, as in GA. */
static void exercise(ARMCI_Group group, int size, const int *members) {
    int rank, told, sum = 0;
    EQUAL(ARMCI_Group_rank(&group, &rank), 0);
    ARMCI_Group_size(&group, &told);
    CHECK(told == size && members[rank] == me && ARMCI_Uses_shm_grp(&group));
    int gathered[MOST_RANKS];
    MPI_Allgather(&me, 1, MPI_INT, gathered, 1, MPI_INT, group.comm);
    EACH(at, size) {
        CHECK(gathered[at] == members[at] && ARMCI_Absolute_id(&group, at) == members[at]);
        sum += members[at];
    }

    void *parts[MOST_RANKS], *lone[MOST_RANKS], *exchanged[MOST_RANKS];
    int after = (rank + 1) % size, before = (rank + size - 1) % size;
    ARMCI_Malloc_group(parts, sizeof(int), &group);
    ARMCI_Malloc_group_memdev(lone, rank == 0, &group, "dram");
    ARMCI_PutValueInt(me, parts[after], members[after]);
    armci_msg_group_barrier(&group);
    EQUAL(*(int *)parts[rank], members[before]);
    exchanged[rank] = (void *)(uintptr_t)me;
    armci_exchange_address_grp(exchanged, size, &group);
    EQUAL((uintptr_t)exchanged[after], members[after]);
    ARMCI_Free_group(parts[rank], &group);
    ARMCI_Free_group(lone[rank], &group);

#define CHECK_SUM(type, function) \
    do { \
        type value = me; \
        function(&value, 1, "+", &group); \
        EQUAL(value, sum); \
    } while (0)
    CHECK_SUM(int, armci_msg_group_igop);
    CHECK_SUM(long, armci_msg_group_lgop);
    CHECK_SUM(long long, armci_msg_group_llgop);
    CHECK_SUM(float, armci_msg_group_fgop);
    CHECK_SUM(double, armci_msg_group_dgop);

    int value = 1, near = 0;
    EACH(at, size) near += ARMCI_Same_node(members[at]);
    armci_msg_group_gop_scope(SCOPE_NODE, &value, 1, "+", ARMCI_INT, &group);
    EQUAL(value, near);
    value = me;
    armci_msg_group_bcast_scope(SCOPE_ALL, &value, sizeof value, members[size - 1], &group);
    EQUAL(value, members[size - 1]);
    value = me;
    armci_grp_clus_brdcst(&value, sizeof value, size / 2, size - size / 2, &group);
    EQUAL(value, rank < size / 2 ? me : members[size / 2]);
}

/* The ranks that are as odd as `rank`, from the highest down. */
static int same_parity(int rank, int *members) {
    int size = 0;
    EACH(at, ranks) if ((ranks - 1 - at) % 2 == rank % 2) members[size++] = ranks - 1 - at;
    return size;
}

static void members_alone_make_a_group(void) {
    int members[MOST_RANKS], size = same_parity(me, members);
    ARMCI_Group group;
    ARMCI_Group_create(size, members, &group);
    exercise(group, size, members);
    ARMCI_Group_free(&group);
}

static void outsiders_may_call_too(void) {
    int members[MOST_RANKS], size = same_parity(0, members), rank;
    ARMCI_Group group;
    ARMCI_Group_create(size, members, &group);
    if (me % 2 == 0) exercise(group, size, members);
    else CHECK(ARMCI_Group_rank(&group, &rank) != 0 && group.comm == MPI_COMM_NULL);
    EQUAL(ARMCI_Absolute_id(&group, size - 1), 0);
    ARMCI_Group_free(&group);
}

static void children_count_in_their_parent(void) {
    int members[MOST_RANKS], size = same_parity(me, members), first = 0;
    ARMCI_Group world, half, twin, current, children[2];
    ARMCI_Group_get_world(&world);
    EQUAL(ARMCIX_Group_split(&world, me % 2, -me, &half), 0);
    EQUAL(ARMCIX_Group_dup(&half, &twin), 0);
    exercise(twin, size, members);

    ARMCI_Group_create_child(1, &first, &children[0], &half);
    ARMCI_Group_set_default(&twin);
    ARMCI_Group_get_default(&current);
    CHECK(current.comm == twin.comm);
    ARMCI_Group_create(1, &first, &children[1]);
    ARMCI_Group_set_default(&world);
    ARMCI_Group_free(&half);
    ARMCI_Group_free(&twin);
    EACH(at, 2) {
        if (me == members[0]) exercise(children[at], 1, members);
        ARMCI_Group_free(&children[at]);
    }

    ARMCIX_Group_split(&world, me == 0 ? 5 : MPI_UNDEFINED, 0, &half);
    EQUAL(half.comm != MPI_COMM_NULL, me == 0);
    ARMCI_Group_free(&half);
}

const Case group_cases[] = {
    CASE(members_alone_make_a_group),
    CASE(outsiders_may_call_too),
    CASE(children_count_in_their_parent),
    END,
};
