/* Handles, fences, flags and notifications: what has happened when. */
#include <sched.h>

#include "calls.h"

enum { LONGS = 20000 };
static long block[LONGS];

static void fill(long value) { EACH(at, LONGS) block[at] = value; }

static void check_all(const long *values, long value) { EACH(at, LONGS) EQUAL(values[at], value); }

/* As Global Arrays does, with no call that could move anything along. */
static void spin_until(int *flag, int value) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != value) sched_yield();
}

static void waited_operations_are_ordered_without_fences(void) {
    armci_hdl_t handle;
    long scale = 2;
    EACH(round, 6) {
        int bytes = round % 2 ? sizeof block : sizeof(long);
        fill(round + 1);
        ARMCI_INIT_HANDLE(&handle);
        ARMCI_NbPut(block, window[next], bytes, next, &handle);
        ARMCI_Wait(&handle);
        ARMCI_NbAcc(ARMCI_ACC_LNG, &scale, block, window[next], bytes, next, &handle);
        ARMCI_Wait(&handle);
        ARMCI_NbGet(window[next], block, bytes, next, &handle);
        ARMCI_Wait(&handle);
        EACH(at, bytes / (int)sizeof(long)) EQUAL(block[at], 3 * (round + 1));
    }
}

static void every_way_to_wait_completes_gets(void) {
    enum { COUNT = 300, WAYS = 8 };
    EACH(at, COUNT) AT(long, me)[at] = 1000 * me + at;
    ARMCI_Barrier();
    EACH(way, WAYS) {
        armci_hdl_t handles[COUNT], one, copy;
        memset(handles, 0x5a + 37 * way, sizeof handles); /* Never initialized. */
        ARMCI_INIT_HANDLE(&one);
        EQUAL(ARMCI_Test(&one), 0);
        if (way == 2) ARMCI_SET_AGGREGATE_HANDLE(&one);
        fill(-1);
        EACH(at, COUNT) {
            armci_hdl_t *handle = way < 2 ? &handles[at] : way < 5 ? &one : NULL;
            ARMCI_NbGet(AT(long, at % ranks) + at, block + at, sizeof(long), at % ranks, handle);
        }
        switch (way) {
        case 0: EACH(at, COUNT) EQUAL(ARMCI_Wait(&handles[COUNT - 1 - at]), 0); break;
        case 1: EACH(at, COUNT) while (ARMCI_Test(&handles[at])) sched_yield(); break;
        case 2: ARMCI_Wait(&one), ARMCI_UNSET_AGGREGATE_HANDLE(&one), ARMCI_Wait(&one); break;
        case 3: copy = one, ARMCI_Wait(&copy); break;
        case 4: ARMCI_INIT_HANDLE(&one), ARMCI_WaitAll(); break;
        case 5: EACH(rank, ranks) ARMCI_WaitProc(rank); break;
        case 6: ARMCIX_Progress(), ARMCI_Wait(NULL); break;
        case 7: ARMCI_AllFence(); break;
        }
        EACH(at, COUNT) EQUAL(block[at], 1000 * (at % ranks) + at);
    }
}

static void fences_cover_unwaited_writes(void) {
    ARMCI_Group world;
    ARMCI_Group_get_world(&world);
    EACH(round, 6) {
        fill(round + 1);
        ARMCI_NbPut(block, window[next], sizeof block, next, NULL);
        ARMCI_NbPutValueLong(-round, AT(long, next) + LONGS, next, NULL);
        round % 3 == 2 ? ARMCI_GroupFence(&world) : round % 3 ? ARMCI_Fence(next) : ARMCI_AllFence();
        MPI_Barrier(MPI_COMM_WORLD);
        check_all(window[me], round + 1);
        EQUAL(AT(long, me)[LONGS], -round);
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

static void waited_writes_arrive_by_themselves(void) {
    armci_hdl_t handle;
    ARMCI_INIT_HANDLE(&handle);
    ARMCI_PutValueInt(1, AT(int, next), next);
    spin_until(AT(int, me), 1);
    ARMCI_NbPutValueInt(2, AT(int, next) + 1, next, &handle);
    ARMCI_Wait(&handle);
    spin_until(AT(int, me) + 1, 2);
}

static void flags_follow_their_data(void) {
    void *flags[MOST_RANKS];
    ARMCI_Malloc(flags, sizeof(int));
    *(int *)flags[me] = 0;
    int count[] = {sizeof block / 4, 4}, stride[] = {sizeof block / 4}, *flag = flags[next];
    for (int round = 1; round <= 3; round++) {
        ARMCI_Barrier();
        fill(round);
        if (round == 1) ARMCI_Put_flag(block, window[next], sizeof block, flag, round, next);
        else (round == 2 ? ARMCI_PutS_flag : ARMCI_PutS_flag_dir)(
            block, stride, window[next], stride, count, 1, flag, round, next);
        spin_until(flags[me], round);
        check_all(window[me], round);
    }
    ARMCI_Barrier();
    ARMCI_Put_flag(NULL, NULL, 0, flag, -4, next);
    spin_until(flags[me], -4);
    ARMCI_Free(flags[me]);
}

static void notifications_are_counted_and_follow_writes(void) {
    enum { ROUNDS = 3 };
    EACH(round, ROUNDS) {
        fill(round + 1);
        ARMCI_NbPut(block, AT(long, next) + round * LONGS, sizeof block, next, NULL);
        EQUAL(armci_notify(next), round + 1);
    }
    EACH(round, ROUNDS) {
        int awaited, arrived = armci_notify_wait(previous, &awaited);
        CHECK(awaited == round + 1 && awaited <= arrived && arrived <= ROUNDS);
        check_all(AT(long, me) + round * LONGS, round + 1);
    }
}

/* The receiver joins the barrier only once the sender, which is in it, has moved the message. */
static void own_mpi_messages_move_during_a_barrier(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    fill(me);
    if (me == 1) MPI_Recv(block, LONGS, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (me == 0 && ranks > 1) MPI_Isend(block, LONGS, MPI_LONG, 1, 0, MPI_COMM_WORLD, &request);
    ARMCI_Barrier();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check_all(block, me == 1 ? 0 : me);
}

const Case order_cases[] = {
    CASE(waited_operations_are_ordered_without_fences),
    CASE(every_way_to_wait_completes_gets),
    CASE(fences_cover_unwaited_writes),
    CASE(waited_writes_arrive_by_themselves),
    CASE(flags_follow_their_data),
    CASE(notifications_are_counted_and_follow_writes),
    CASE(own_mpi_messages_move_during_a_barrier),
    END,
};
