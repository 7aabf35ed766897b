/* ARMCI programs that meet an awkward host, launcher or MPI. `run` says what each must do.
 *
 *   cases RANKS NODES CASE [single|funneled|serialized|multiple]
 */
#define _GNU_SOURCE
#include <armci.h>
#include <errno.h>
#include <fenv.h>
#include <message.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../check.h"

/* These stand between the library and MPI. The one named in FAILING_CALL returns an error. */
static int fails(const char *name) {
    const char *failing = getenv("FAILING_CALL");
    return failing && !strcmp(failing, name);
}

#define MAY_FAIL(name, parameters, arguments) \
    int MPI_##name parameters { return fails("MPI_" #name) ? MPI_ERR_INTERN : PMPI_##name arguments; }

MAY_FAIL(Comm_dup, (MPI_Comm old, MPI_Comm *new), (old, new))
MAY_FAIL(Comm_free, (MPI_Comm *comm), (comm))
MAY_FAIL(Comm_create_group, (MPI_Comm old, MPI_Group group, int tag, MPI_Comm *new), (old, group, tag, new))
MAY_FAIL(Send, (const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm),
         (data, count, type, to, tag, comm))
MAY_FAIL(Allgather,
         (const void *mine, int sent, MPI_Datatype from, void *all, int received, MPI_Datatype to, MPI_Comm comm),
         (mine, sent, from, all, received, to, comm))

static atomic_int probes;

int MPI_Iprobe(int source, int tag, MPI_Comm comm, int *found, MPI_Status *status) {
    probes++;
    return PMPI_Iprobe(source, tag, comm, found, status);
}

static void **allocate(long bytes) {
    void **parts = malloc(ranks * sizeof *parts);
    EQUAL(ARMCI_Malloc(parts, bytes), 0);
    memset(parts[me], 0, bytes);
    ARMCI_Barrier();
    return parts;
}

static void ring(void) {
    EQUAL(armci_msg_nproc(), ranks);
    EQUAL(ARMCI_Same_node(next) && ARMCI_Same_node(previous), nodes == 1);
    void **word = allocate(8);
    long one = 1;
    ARMCI_Acc(ARMCI_ACC_LNG, &one, &one, word[next], 8, next);
    ARMCI_Barrier();
    EQUAL(*(long *)word[me], 1);
}

/* `main` has closed the stream of all ranks but the first. */
static void closed_stdout(void) {
    EACH(line, 200) printf("iteration %d, energy -76.0267656731\n", line);
    CHECK(me == 0 || (fflush(stdout) == EOF && errno == EBADF));
    ARMCI_Barrier();
    allocate(4 << 20);
    ring();
}

/* Rank 1 reaches each collective only if rank 0 keeps its long send moving while it waits there. */
static void pending_isend(void) {
    enum { BYTES = 4 << 20 };
    char *message = calloc(1, BYTES);
    EACH(collective, 3) {
        MPI_Request sent = MPI_REQUEST_NULL;
        int sum = 1;
        if (me == 0) MPI_Isend(message, BYTES, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &sent);
        if (me == 1) MPI_Recv(message, BYTES, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (collective == 0) ARMCI_Barrier();
        if (collective == 1) allocate(8);
        if (collective == 2) armci_msg_igop(&sum, 1, "+");
        EQUAL(sum, collective == 2 ? ranks : 1);
        MPI_Wait(&sent, MPI_STATUS_IGNORE);
    }
}

/* At MPI_THREAD_SERIALIZED another thread may be inside MPI while this one waits for a mutex. */
static void lock_stays_out_of_mpi(void) {
    ARMCI_Create_mutexes(1);
    if (me == 1) ARMCI_Lock(0, 0);
    ARMCI_Barrier();
    int before = probes;
    if (me == 0) ARMCI_Lock(0, 0);
    if (me == 1) usleep(200000);
    if (me <= 1) ARMCI_Unlock(0, 0);
    EQUAL(probes, before);
    ARMCI_Destroy_mutexes();
}

static void group_order(void) {
    ARMCI_Group group;
    ARMCI_Group_create(2, (int[]){me, 1 - me}, &group);
}

static void nobody_sends(void) {
    int word;
    armci_msg_rcv(7, &word, sizeof word, NULL, next);
}

static void nobody_receives(void) {
    enum { BYTES = 4 << 20 };
    armci_msg_snd(7, calloc(1, BYTES), BYTES, next);
}

static void every_mpi_call(void) {
    ARMCI_Group group;
    int word = me;
    ARMCI_Group_create(2, (int[]){0, 1}, &group);
    ARMCI_Group_free(&group);
    if (me == 0) armci_msg_snd(7, &word, sizeof word, 1);
    if (me == 1) armci_msg_rcv(7, &word, sizeof word, NULL, 0);
    EQUAL(word, 0);
}

/* Rank 1's own thread serves the first accumulate while it waits, and a library thread the second. */
static void rounding(void) {
    void **sum = allocate(8);
    double tiny = 1e-30, one = 1, got;
    fesetround(FE_UPWARD);
    EACH(sleeps, 2) {
        ARMCI_Barrier();
        if (me == 1 && sleeps) usleep(500000);
        if (me != 0) continue;
        if (sleeps) usleep(100000);
        ARMCI_Put(&one, sum[1], 8, 1);
        ARMCI_Acc(ARMCI_ACC_DBL, &one, &tiny, sum[1], 8, 1);
        ARMCI_Get(sum[1], &got, 8, 1);
        EQUAL(got, 1);
    }
    ARMCI_Barrier();
    volatile double large = 1, small = tiny;
    CHECK(large + small > 1);
}

/* Windows, and then malloc, take three quarters of what `ulimit -v` leaves. */
static void address_space(void) {
    struct rlimit limit;
    long pages, left;
    getrlimit(RLIMIT_AS, &limit);
    EQUAL(fscanf(fopen("/proc/self/statm", "r"), "%ld", &pages), 1);
    left = limit.rlim_cur - pages * getpagesize();
    MPI_Allreduce(MPI_IN_PLACE, &left, 1, MPI_LONG, MPI_MIN, MPI_COMM_WORLD);
    CHECK(left > (long)limit.rlim_cur / 2);
    ARMCI_Free(allocate(left / 4 * 3 / ranks)[me]);
    void *volatile own = malloc(left / 4 * 3);
    CHECK(own);
}

/* Starts the library on a copy of `parent`, as Global Arrays does. */
static int on_communicator(MPI_Comm parent) {
    MPI_Comm copy;
    int size;
    PMPI_Comm_dup(parent, &copy);
    MPI_Comm_size(copy, &size);
    CHECK(ARMCI_Init_mpi_comm(copy));
    EQUAL(armci_msg_nproc(), size);
    ARMCI_Finalize();
    return MPI_Finalize();
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(ring), CASE(closed_stdout), CASE(pending_isend), CASE(lock_stays_out_of_mpi), CASE(group_order),
        CASE(nobody_sends), CASE(nobody_receives), CASE(every_mpi_call), CASE(rounding), CASE(address_space),
    };
    const char *names[] = {"single", "funneled", "serialized", "multiple"};
    const int levels[] = {MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED, MPI_THREAD_MULTIPLE};
    if (argc < 4) return fputs("usage: cases RANKS NODES CASE [LEVEL]\n", stderr), 2;
    int wanted = argc > 4 ? -1 : MPI_THREAD_SINGLE, level;
    EACH(at, LENGTH(names)) if (argc > 4 && !strcmp(argv[4], names[at])) wanted = levels[at];
    MPI_Init_thread(&argc, &argv, wanted, &level);
    EQUAL(level, wanted);
    /* As NWChem does. */
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (!strcmp(argv[3], "on_world")) return on_communicator(MPI_COMM_WORLD);
    if (!strcmp(argv[3], "on_self")) return on_communicator(MPI_COMM_SELF);

    void (*run)(void) = NULL;
    EACH(at, LENGTH(cases)) if (!strcmp(argv[3], cases[at].name)) run = cases[at].run;
    CHECK(run);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    if (run == closed_stdout && me) close(1);
    ARMCI_Init();
    join(argc, argv);
    run();
    ARMCI_Barrier();
    ARMCI_Finalize();
    return MPI_Finalize();
}
