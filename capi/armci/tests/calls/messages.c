/* The calls of message.h, on the world. */
#include <math.h>

#include "calls.h"

static int first_on_node_of(int rank) {
    return armci_domain_glob_proc_id(ARMCI_DOMAIN_SMP, armci_domain_id(ARMCI_DOMAIN_SMP, rank), 0);
}

/* Whether `rank` takes part in this rank's collective. */
static int is_in(int scope, int rank) {
    if (scope == SCOPE_NODE) return ARMCI_Same_node(rank);
    if (scope == SCOPE_ALL || rank == me) return 1;
    return first_on_node_of(me) == me && first_on_node_of(rank) == rank;
}

static int last_in(int scope) {
    int rank = ranks - 1;
    while (!is_in(scope, rank)) rank--;
    return rank;
}

enum { COUNT = 5 };

static long term(int rank, int at) { return (rank * 3 + at * 2) % 7 - 3; }

static long combine(const char *op, long a, long b) {
#define IS(name) !strncmp(op, name, strlen(name))
    if (IS("absm")) return combine(op + 3, labs(a), labs(b));
    if (IS("&&") || IS("land")) return a && b;
    if (IS("||") || IS("lor")) return a || b;
    if (IS("&") || IS("band")) return a & b;
    if (IS("max")) return a > b ? a : b;
    if (IS("min")) return a < b ? a : b;
    return IS("+") ? a + b : IS("*") ? a * b : a | b;
}

static long reduced(int scope, const char *op, int at) {
    long result = term(me, at);
    if (!IS("+") && !IS("*")) result = combine(op, result, result);
    EACH(rank, ranks) if (rank != me && is_in(scope, rank)) result = combine(op, result, term(rank, at));
    return result;
}

#define CHECK_REDUCTION(type, scope, call) \
    do { \
        type values[COUNT]; \
        EACH(at, COUNT) values[at] = term(me, at); \
        call; \
        EACH(at, COUNT) EQUAL(values[at], reduced(scope, op, at)); \
    } while (0)

#define CHECK_TYPE(type, code, letters) \
    do { \
        CHECK_REDUCTION(type, SCOPE_ALL, armci_msg_##letters##gop(values, COUNT, op)); \
        CHECK_REDUCTION(type, SCOPE_NODE, armci_msg_clus_##letters##gop(values, COUNT, op)); \
        CHECK_REDUCTION(type, SCOPE_ALL, armci_msg_reduce(values, COUNT, op, code)); \
    } while (0)

static void reductions_match_loops(void) {
    /* Fortran pads its strings. The bitwise ones come last. */
    char *ops[] = {"+",    "*  ", "max", "min   ", "absmax", "absmin", "&&", "||",
                   "land", "lor", "&",   "band",   "|",      "bor",    "or"};
    EACH(step, LENGTH(ops)) {
        char *op = ops[step];
        CHECK_TYPE(int, ARMCI_INT, i);
        CHECK_TYPE(long, ARMCI_LONG, l);
        CHECK_TYPE(long long, ARMCI_LONG_LONG, ll);
        if (step >= 10) continue;
        CHECK_TYPE(float, ARMCI_FLOAT, f);
        CHECK_TYPE(double, ARMCI_DOUBLE, d);
    }
    armci_msg_dgop(NULL, 0, "+");
}

static void collectives_keep_to_their_scope(void) {
    char *op = "+";
    EACH(scope, 3) {
        CHECK_REDUCTION(long, scope, armci_msg_gop_scope(scope, values, COUNT, op, ARMCI_LONG));
        CHECK_REDUCTION(int, scope, armci_msg_reduce_scope(scope, values, COUNT, op, ARMCI_INT));
        int value = me;
        armci_msg_bcast_scope(scope, &value, sizeof value, last_in(scope));
        EQUAL(value, last_in(scope));
        int record[] = {me, -me};
        armci_msg_sel_scope(scope, record, sizeof record, "max", ARMCI_INT, 1);
        EQUAL(record[1], -last_in(scope));
    }
}

static void broadcasts(void) {
    enum { INTS = 100001 };
    int *values = window[me];
    EACH(at, INTS) values[at] = at + me;
    armci_msg_bcast(values + 2, (INTS - 2) * sizeof(int), ranks - 1);
    armci_msg_brdcst(values + 1, sizeof(int), 0);
    armci_msg_clus_brdcst(values, sizeof(int));
    EACH(at, INTS) EQUAL(values[at], at + (at > 1 ? ranks - 1 : at ? 0 : first_on_node_of(me)));
}

static void selection_skips_those_that_do_not_contribute(void) {
    struct {
        double value;
        long rank;
    } record = {me ? INFINITY : -5, me};
    armci_msg_sel(&record, sizeof record, "min", ARMCI_DOUBLE, me != 0);
    EQUAL(record.rank, ranks > 1);
    record.rank = me;
    armci_msg_sel(&record, sizeof record, "max", ARMCI_DOUBLE, 0);
    EQUAL(record.rank, me);
}

/* Counts the ranks of each scope up its tree, with two-sided messages. */
static void trees_span_their_scopes(void) {
    CHECK(armci_msg_me() == me && armci_msg_nproc() == ranks);
    EACH(scope, 3) {
        if (scope == SCOPE_MASTERS && first_on_node_of(me) != me) continue;
        int root, up, left, right, below[2], bytes, count = 1, wanted = 0;
        armci_msg_bintree(scope, &root, &up, &left, &right);
        if (left >= 0) {
            armci_msg_rcv(scope, below, sizeof below, &bytes, left);
            EQUAL(bytes, sizeof(int));
            count += below[0];
        }
        if (right >= 0) {
            EQUAL(armci_msg_rcvany(scope, below, sizeof below, NULL), right);
            count += below[0];
        }
        EQUAL(up < 0, me == root);
        EACH(rank, ranks) wanted += is_in(scope, rank);
        if (up >= 0) armci_msg_snd(scope, &count, sizeof count, up);
        else EQUAL(count, wanted);
    }
}

static void the_timer_counts_seconds(void) {
    double outer = MPI_Wtime(), started = armci_timer(), inner = MPI_Wtime();
    while (MPI_Wtime() < inner + 0.01) continue;
    armci_msg_barrier();
    double passed = armci_timer() - started;
    CHECK(passed > 0.009 && passed < MPI_Wtime() - outer + 0.001);
}

const Case message_cases[] = {
    CASE(reductions_match_loops),
    CASE(collectives_keep_to_their_scope),
    CASE(broadcasts),
    CASE(selection_skips_those_that_do_not_contribute),
    CASE(trees_span_their_scopes),
    CASE(the_timer_counts_seconds),
    END,
};
