/* libarmci over loopback TCP beside its floor: the same bytes on a bare socket that both ranks spin on.
 *
 * The two take turns in short batches, so that both meet the same state of the machine. Each line has
 * the medians of both times and of their ratio. An argument selects the cases whose names contain it. */
#define _GNU_SOURCE
#include <armci.h>
#include <arpa/inet.h>
#include <errno.h>
#include <message.h>
#include <mpi.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORD = 8, BATCHES = 41, MOST_BYTES = 64 << 20 };
#define CHECK(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

typedef enum { PUT, GET, BARRIER, SUM } Kind;

static char *local, *parts[2];
static int rank, peer;

static void move(int sends, long bytes) {
    char *data = rank ? parts[rank] : local;
    for (long done = 0; done < bytes;) {
        long count = sends ? send(peer, data + done, bytes - done, MSG_DONTWAIT)
                           : recv(peer, data + done, bytes - done, MSG_DONTWAIT);
        CHECK(count > 0 || (count < 0 && errno == EAGAIN));
        done += count > 0 ? count : 0;
    }
}

static void on_socket(Kind kind, long bytes) {
    int is_exchange = kind == BARRIER || kind == SUM;
    move(is_exchange || rank == 0, kind == GET ? WORD : bytes);
    move(!is_exchange && rank == 1, kind == PUT ? WORD : bytes);
}

static void with_armci(Kind kind, long bytes) {
    if (kind == BARRIER) ARMCI_Barrier();
    if (kind == SUM) armci_msg_dgop((double *)local, bytes / WORD, "+");
    if (kind == GET && rank == 0) ARMCI_Get(parts[1], local, bytes, 1);
    if (kind == PUT && rank == 0) ARMCI_Put(local, parts[1], bytes, 1), ARMCI_Fence(1);
}

static double time_batch(void (*operation)(Kind, long), Kind kind, long bytes) {
    long calls = 1 + (16 << 20) / (bytes + (32 << 10));
    ARMCI_Barrier();
    double start = MPI_Wtime();
    for (long call = 0; call < calls; call++) operation(kind, bytes);
    double microseconds = 1e6 * (MPI_Wtime() - start) / calls;
    ARMCI_Barrier();
    return microseconds;
}

static int ascending(const void *a, const void *b) { return *(const double *)a > *(const double *)b ? 1 : -1; }

static double median(double *samples) {
    qsort(samples, BATCHES, sizeof *samples, ascending);
    return samples[BATCHES / 2];
}

static void compare(const char *filter, Kind kind, long bytes) {
    char name[64];
    snprintf(name, sizeof name, "%s, %ld B", (const char *[]){"put", "get", "barrier", "sum"}[kind], bytes);
    if (!strstr(name, filter)) return;
    double ours[BATCHES], bare[BATCHES], ratios[BATCHES];
    for (int at = 0; at < BATCHES; at++) {
        ours[at] = time_batch(with_armci, kind, bytes);
        bare[at] = time_batch(on_socket, kind, bytes);
        ratios[at] = ours[at] / bare[at];
    }
    if (rank == 0) printf("| %s | %.1f | %.1f | %.2f |\n", name, median(ours), median(bare), median(ratios));
}

static void connect_ranks(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    peer = socket(AF_INET, SOCK_STREAM, 0);
    if (rank == 0) {
        CHECK(bind(peer, &address, sizeof address) == 0 && listen(peer, 1) == 0);
        CHECK(getsockname(peer, &address, &(socklen_t){sizeof address}) == 0);
    }
    MPI_Bcast(&address, sizeof address, MPI_BYTE, 0, MPI_COMM_WORLD);
    CHECK(rank == 0 ? (peer = accept(peer, NULL, NULL)) >= 0 : connect(peer, &address, sizeof address) == 0);
    CHECK(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    ARMCI_Init();
    rank = armci_msg_me();
    if (armci_msg_nproc() != 2) ARMCI_Error("this needs 2 ranks", 1);
    connect_ranks();
    ARMCI_Malloc((void **)parts, MOST_BYTES);
    local = ARMCI_Malloc_local(MOST_BYTES);
    memset(parts[rank], 0, MOST_BYTES);
    memset(local, 0, MOST_BYTES);

    const char *filter = argc > 1 ? argv[1] : "";
    if (rank == 0) puts("| Case | farspan, µs | Bare socket, µs | Ratio |\n|---|--:|--:|--:|");
    static const long lengths[] = {WORD, 4 << 10, 64 << 10, 1 << 20, MOST_BYTES};
    for (size_t at = 0; at < sizeof lengths / sizeof *lengths; at++) {
        compare(filter, PUT, lengths[at]);
        compare(filter, GET, lengths[at]);
    }
    compare(filter, BARRIER, WORD);
    compare(filter, SUM, WORD);
    compare(filter, SUM, 32 << 10);
    ARMCI_Finalize();
    return MPI_Finalize();
}
