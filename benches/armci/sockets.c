/* What loopback TCP alone costs: two processes that spin on one socket, with no library.
 *
 * Prints "case<TAB>bytes<TAB>ns" for sending each argument's bytes and getting a word back, and then
 * for both sides sending a word at once, as in a barrier. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { WORD = 8, BATCHES = 7, MOST_BYTES = 64 << 20 };
#define CHECK(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

static char data[MOST_BYTES];
static int peer, is_first;

static void move(int sends, long bytes) {
    for (long done = 0; done < bytes;) {
        long count = sends ? send(peer, data + done, bytes - done, MSG_DONTWAIT)
                           : recv(peer, data + done, bytes - done, MSG_DONTWAIT);
        CHECK(count > 0 || (count < 0 && errno == EAGAIN));
        done += count > 0 ? count : 0;
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

static int ascending(const void *a, const void *b) { return *(const double *)a > *(const double *)b ? 1 : -1; }

/* With no bytes, it times the exchange. */
static void measure(long bytes) {
    double samples[BATCHES];
    long calls = 1 + (40 << 20) / (bytes + (64 << 10));
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = now();
        for (long call = 0; call < calls; call++) {
            move(is_first || !bytes, bytes ? bytes : WORD);
            move(!is_first && bytes, WORD);
        }
        samples[batch] = (now() - start) / calls;
    }
    qsort(samples, BATCHES, sizeof *samples, ascending);
    if (is_first) printf("%s\t%ld\t%.1f\n", bytes ? "round_trip" : "exchange", bytes, samples[BATCHES / 2]);
}

int main(int count, char **arguments) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &address, sizeof address) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address, &(socklen_t){sizeof address}) == 0);
    is_first = fork() > 0;
    peer = is_first ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
    CHECK(is_first || connect(peer, &address, sizeof address) == 0);
    CHECK(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    cpu_set_t core = {0};
    CPU_SET(is_first, &core);
    CHECK(sched_setaffinity(0, sizeof core, &core) == 0);
    memset(data, 1, sizeof data);
    for (int at = 1; at < count; at++) {
        CHECK(atol(arguments[at]) > 0 && atol(arguments[at]) <= MOST_BYTES);
        measure(atol(arguments[at]));
    }
    measure(0);
    wait(NULL);
}
