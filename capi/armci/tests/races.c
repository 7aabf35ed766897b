/* usage: races RANKS NODES ordered|racy. In each way, rank 0 puts and rank 1 then gets, and only MPI
 * or a message orders them. With `racy` the put comes too late, or the news flows the other way.
 * Each way has an allocation of its own, and so a report of its own.
 *
 * This program is also a profiler of MPI_Bcast, which has to see every call. */
#include <armci.h>
#include <message.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD

void fortran_barrier(void), fortran_message(void), f08_allreduce(void);

static int broadcasts, word, words[8];
static MPI_Request requests[2];
static MPI_Comm reversed;

int MPI_Bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    broadcasts += data == &word;
    return PMPI_Bcast(data, count, type, root, comm);
}

static void barrier(void) { MPI_Barrier(WORLD); }
static void allreduce(void) { MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_MAX, reversed); }
static void allgather(void) { MPI_Allgather(&word, 1, MPI_INT, words, 1, MPI_INT, WORLD); }
static void broadcast(void) { MPI_Bcast(&word, 1, MPI_INT, ranks - 1, reversed); }
static void reduce(void) { MPI_Reduce(&word, words, 1, MPI_INT, MPI_MAX, 1, WORLD); }
static void wrong_broadcast(void) { MPI_Bcast(&word, 1, MPI_INT, 1, WORLD); }
static void wrong_reduce(void) { MPI_Reduce(&word, words, 1, MPI_INT, MPI_MAX, 0, WORLD); }

static void ibarrier(void) {
    MPI_Ibarrier(WORLD, requests);
    for (int is_over = 0; !is_over;) MPI_Test(requests, &is_over, MPI_STATUS_IGNORE);
}

static void send_to(int rank, int tag) { MPI_Send(&word, 1, MPI_INT, rank, tag, WORLD); }
static void receive(int tag) { MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, tag, WORLD, MPI_STATUS_IGNORE); }

static void message(void) {
    if (me == 0) send_to(1, 1);
    if (me == 1) receive(1);
}

static void wrong_message(void) {
    if (me == 1) send_to(0, 2);
    if (me == 0) receive(2);
}

static void passed_on(void) {
    if (me == 0) send_to(2, 3);
    if (me == 2) receive(3), send_to(1, 3);
    if (me == 1) receive(3);
}

static void ring(void) {
    MPI_Sendrecv_replace(&word, 1, MPI_INT, next, 4, previous, 4, WORLD, MPI_STATUS_IGNORE);
}

static void wait_any(void) {
    int index = 1;
    MPI_Status status = {.MPI_TAG = 5};
    requests[0] = requests[1] = MPI_REQUEST_NULL;
    if (me == 0) MPI_Isend(&word, 1, MPI_INT, ranks - 2, 5, reversed, requests + 1);
    if (me == 1) MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, requests + 1);
    if (me < 2) MPI_Waitany(2, requests, &index, &status);
    CHECK(index == 1 && (me != 1 || status.MPI_TAG == 5));
}

static void test_some(void) {
    requests[0] = MPI_REQUEST_NULL;
    if (me == 0) send_to(1, 6);
    if (me == 1) MPI_Irecv(&word, 1, MPI_INT, 0, 6, WORLD, requests + 1);
    MPI_Status statuses[2];
    for (int done = 0; me == 1 && !done;) MPI_Testsome(2, requests, &done, words, statuses);
}

static void persistent(void) {
    if (me > 1) return;
    if (me == 0) MPI_Send_init(&word, 1, MPI_INT, 1, 7, WORLD, requests);
    if (me == 1) MPI_Recv_init(&word, 1, MPI_INT, 0, 7, WORLD, requests);
    MPI_Status *volatile ignored = MPI_STATUSES_IGNORE;
    EACH(turn, 2) MPI_Startall(1, requests), MPI_Waitall(1, requests, ignored);
    MPI_Request_free(requests);
}

static void armci_message(void) {
    if (me == 0) armci_msg_snd(8, &word, sizeof word, 1);
    if (me == 1) armci_msg_rcvany(8, &word, sizeof word, NULL);
}

static void (*const ways[])(void) = {
    wrong_broadcast, wrong_reduce, wrong_message, /* these three order nothing here */
    barrier, allreduce, allgather, broadcast, reduce, ibarrier, message, passed_on, ring, wait_any,
    test_some, persistent, armci_message, fortran_barrier, fortran_message, f08_allreduce,
};

__attribute__((noinline)) static void write_there(long *there) {
    long values[4] = {1, 2, 3, 4};
    ARMCI_Put(values, there, sizeof values, 2); /* the racing put */
    ARMCI_Fence(2);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    join(argc, argv);
    CHECK(argc == 4 && ranks >= 3 && ranks <= LENGTH(words));
    int is_racy = !strcmp(argv[3], "racy");
    MPI_Comm_split(WORLD, 0, -me, &reversed);
    ARMCI_Init();
    EACH(way, LENGTH(ways)) {
        void *parts[LENGTH(words)];
        long values[4];
        int orders = way >= 3;
        if (!orders && !is_racy) continue;
        ARMCI_Malloc(parts, 64 + way);
        if (me == 0 && !(is_racy && orders)) write_there(parts[2]);
        ways[way]();
        if (me == 0 && is_racy && orders) write_there(parts[2]);
        if (me == 1) ARMCI_Get(parts[2], values, sizeof values, 2);
        ARMCI_Barrier();
    }
    EQUAL(broadcasts, 1 + is_racy);
    if (me == 0) printf("%d ways\n", LENGTH(ways));
    ARMCI_Finalize();
    return MPI_Finalize();
}
