/* Contiguous transfers, single values, accumulates, atomics and mutexes. */
#include <complex.h>
#include <pthread.h>

#include "calls.h"

static char pattern(int rank, int at) { return (char)(rank * 31 + at + at / 251); }

static void bytes_arrive_and_no_others(void) {
    const int sizes[] = {0, 1, 7, 8, 17, 4096, 70001, WINDOW_BYTES - 4};
    char *local = ARMCI_Malloc_local(WINDOW_BYTES), *back = malloc(WINDOW_BYTES);
    EACH(at, WINDOW_BYTES) local[at] = pattern(me, at);
    EACH(step, LENGTH(sizes)) {
        int bytes = sizes[step];
        EQUAL(ARMCI_Put(local, AT(char, next) + 3, bytes, next), 0);
        EQUAL(ARMCI_Get(AT(char, next) + 2, back, bytes + 2, next), 0);
        CHECK(back[0] == 0 && back[bytes + 1] == 0 && !memcmp(back + 1, local, bytes));
    }
    ARMCI_Barrier();
    ARMCI_Access_begin(window[me]);
    ARMCI_Copy(AT(char, me) + 3, back, 5000);
    ARMCI_Access_end(window[me]);
    EACH(at, 5000) EQUAL(back[at], pattern(previous, at));
    EQUAL(ARMCI_Put(NULL, NULL, 0, next), 0);
    EQUAL(ARMCI_Free_local(local), 0);
    free(back);
}

#define CHECK_VALUES(type, Name, value) \
    do { \
        type *remote = AT(type, next), copy[2]; \
        armci_hdl_t handle; \
        ARMCI_INIT_HANDLE(&handle); \
        ARMCI_PutValue##Name(value, remote, next); \
        EQUAL(ARMCI_GetValue##Name(remote, next), value); \
        EACH(at, 20) ARMCI_NbPutValue##Name(value + at, remote + 1 + at, next, &handle); \
        ARMCI_Wait(&handle); \
        ARMCI_GetValue(remote + 5, &copy[0], next, sizeof(type)); \
        ARMCI_NbGetValue(remote + 20, &copy[1], next, sizeof(type), &handle); \
        ARMCI_Wait(&handle); \
        CHECK(copy[0] == value + 4 && copy[1] == value + 19); \
    } while (0)

static void single_values(void) {
    CHECK_VALUES(int, Int, -77);
    CHECK_VALUES(long, Long, 0x123456789abcL);
    CHECK_VALUES(float, Float, 2.5f);
    CHECK_VALUES(double, Double, -1e10 - 0.25);
}

/* All ranks add to the last one at once. Small whole numbers make the order irrelevant. */
#define CHECK_ACCUMULATE(type, code, factor, term) \
    do { \
        enum { COUNT = 1001, ROUNDS = 5 }; \
        type scale = factor, source[COUNT], *sums = (type *)(AT(char, ranks - 1) + code * 20000); \
        EACH(at, COUNT) source[at] = term; \
        EACH(round, ROUNDS) { \
            ARMCI_Acc(code, &scale, source, sums, sizeof source, ranks - 1); \
            ARMCI_NbAcc(code, &scale, source, sums, sizeof source, ranks - 1, NULL); \
        } \
        ARMCI_Barrier(); \
        ARMCI_Get(sums, source, sizeof source, ranks - 1); \
        EACH(at, COUNT) CHECK(source[at] == 2 * ROUNDS * ranks * scale * (term)); \
    } while (0)

static void accumulates_of_every_type(void) {
    CHECK_ACCUMULATE(int, ARMCI_ACC_INT, -3, at);
    CHECK_ACCUMULATE(long, ARMCI_ACC_LNG, 1L << 33, at - 9);
    CHECK_ACCUMULATE(float, ARMCI_ACC_FLT, 0.5, at);
    CHECK_ACCUMULATE(double, ARMCI_ACC_DBL, 1, at + 0.25);
    CHECK_ACCUMULATE(float complex, ARMCI_ACC_CPL, 2 - I, at + 3 * I);
    CHECK_ACCUMULATE(double complex, ARMCI_ACC_DCP, 0.5 + 4 * I, 7 - at * I);
}

static void random_access_updates_are_exclusive_or(void) {
    long bits = 1L << (40 + me) | 1;
    EACH(round, 3) ARMCI_Acc(ARMCI_ACC_RA, NULL, &bits, window[0], sizeof bits, 0);
    ARMCI_Barrier();
    EQUAL(ARMCI_GetValueLong(window[0], 0), ((1L << ranks) - 1) << 40 | ranks % 2);
}

/* On a node, all but the first call on a page take a shorter path. */
static void short_calls_match_a_model(void) {
    enum { COUNT = 5001, LONGEST = 1100 };
    static double model[COUNT], values[COUNT];
    void *parts[MOST_RANKS];
    ARMCI_Malloc(parts, sizeof model);
    memset(model, 0, sizeof model);
    double *remote = parts[next], scale = -3;
    ARMCI_Put(model, remote, sizeof model, next);
    EACH(step, 300) {
        int count = 1 + random_below(step % 2 ? 10 : LONGEST), bytes = count * sizeof(double);
        int first = step % 7 ? random_below(COUNT - count) : COUNT - count;
        EACH(at, count) values[at] = step + at;
        switch (random_below(3)) {
        case 0:
            ARMCI_Put(values, remote + first, bytes, next);
            memcpy(model + first, values, bytes);
            break;
        case 1:
            ARMCI_Acc(ARMCI_ACC_DBL, &scale, values, remote + first, bytes, next);
            EACH(at, count) model[first + at] += scale * values[at];
            break;
        default:
            ARMCI_Get(remote + first, values, bytes, next);
            CHECK(!memcmp(values, model + first, bytes));
        }
    }
    ARMCI_Get(remote, values, sizeof model, next);
    CHECK(!memcmp(values, model, sizeof model));
    ARMCI_Free(parts[me]);
}

/* Short and strided accumulates take different paths, which must take the same locks. */
static void all_accumulates_exclude_each_other(void) {
    int rounds = nodes == 1 ? 50000 : 50, last = ranks - 1;
    int count[] = {sizeof(double), 2}, stride[] = {2 * sizeof(double)};
    double ones[] = {1, 1, 1}, *sum = AT(double, last) + 10000;
    EACH(round, rounds) {
        if (me % 2) ARMCI_Acc(ARMCI_ACC_DBL, ones, ones, sum, sizeof(double), last);
        else ARMCI_AccS(ARMCI_ACC_DBL, ones, ones, stride, sum, stride, count, 1, last);
    }
    ARMCI_Barrier();
    EQUAL(ARMCI_GetValueDouble(sum, last), rounds * ranks);
}

enum { TICKETS = 40, THREADS = 2 };

static void *take_tickets(void *sum) {
    EACH(round, TICKETS) {
        long ticket;
        ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, &ticket, window[0], 1, 0);
        *(long *)sum += ticket;
        ARMCI_Lock(0, ranks - 1);
        ARMCI_PutValueLong(ARMCI_GetValueLong(AT(long, 0) + 1, 0) + 1, AT(long, 0) + 1, 0);
        ARMCI_Unlock(0, ranks - 1);
    }
    return NULL;
}

static void threads_share_counters_and_mutexes(void) {
    pthread_t threads[THREADS];
    long sums[THREADS] = {0}, total = 0, tickets = TICKETS * THREADS * ranks;
    EQUAL(ARMCI_Create_mutexes(me == ranks - 1), 0);
    EACH(at, THREADS) pthread_create(&threads[at], NULL, take_tickets, &sums[at]);
    EACH(at, THREADS) {
        pthread_join(threads[at], NULL);
        total += sums[at];
    }
    EQUAL(ARMCI_Destroy_mutexes(), 0);
    armci_msg_lgop(&total, 1, "+");
    EQUAL(total, tickets * (tickets - 1) / 2);
    EQUAL(ARMCI_GetValueLong(AT(long, 0) + 1, 0), tickets);
}

static void atomics_have_their_width(void) {
    int small[2] = {41, -1}, *word = AT(int, next) + 1;
    ARMCI_Rmw(ARMCI_SWAP, small, word, 999, next);
    CHECK(small[0] == 0 && small[1] == -1);
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD, small, word, -50, next);
    CHECK(small[0] == 41 && small[1] == -1);
    int around[3];
    ARMCI_Get(word - 1, around, sizeof around, next);
    CHECK(around[0] == 0 && around[1] == -9 && around[2] == 0);

    long large = 1L << 40, *wide = AT(long, next) + 4;
    ARMCI_Rmw(ARMCI_SWAP_LONG, &large, wide, 999, next);
    EQUAL(large, 0);
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, &large, wide, -1, next);
    EQUAL(large, 1L << 40);
    EQUAL(ARMCI_GetValueLong(wide, next), (1L << 40) - 1);
}

static void mutexes_are_distinct(void) {
    ARMCI_Group world, reversed;
    ARMCI_Group_get_world(&world);
    ARMCIX_Group_split(&world, 0, -me, &reversed);
    armcix_mutex_hdl_t first = ARMCIX_Create_mutexes_hdl(me + 2, &reversed);
    armcix_mutex_hdl_t second = ARMCIX_Create_mutexes_hdl(1, &world);
    ARMCIX_Lock_hdl(first, next + 1, next);
    ARMCI_Barrier();
    CHECK(ARMCIX_Trylock_hdl(first, me + 1, me) != 0);
    EQUAL(ARMCIX_Trylock_hdl(first, me, me), 0);
    EQUAL(ARMCIX_Trylock_hdl(second, 0, me), 0);
    ARMCI_Barrier();
    ARMCIX_Unlock_hdl(first, next + 1, next);
    ARMCIX_Unlock_hdl(second, 0, me);
    ARMCIX_Unlock_hdl(first, me, me);
    EQUAL(ARMCIX_Destroy_mutexes_hdl(first), 0);
    EQUAL(ARMCIX_Destroy_mutexes_hdl(second), 0);
    ARMCI_Group_free(&reversed);
}

const Case transfer_cases[] = {
    CASE(bytes_arrive_and_no_others),
    CASE(single_values),
    CASE(accumulates_of_every_type),
    CASE(random_access_updates_are_exclusive_or),
    CASE(short_calls_match_a_model),
    CASE(all_accumulates_exclude_each_other),
    CASE(threads_share_counters_and_mutexes),
    CASE(atomics_have_their_width),
    CASE(mutexes_are_distinct),
    END,
};
