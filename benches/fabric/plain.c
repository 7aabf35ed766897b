/* The cases of main.rs as plain libfabric calls, on the provider that FI_PROVIDER names.
 *
 * The process forks its target, which only polls. A write is complete when the target has it, as
 * after a fence. It prints the seconds that each case takes for one transfer. With an argument it has
 * what farspan needs to sleep when idle and to serve while the program computes, though it uses
 * neither: a completion queue that can be slept on, and a second thread, which makes locks atomic.
 * A word is then a message and its answer, since the provider's reads and writes may tear it. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

enum { LONG = 1 << 20, DEPTH = 8, BATCHES = 7 };

#define CHECK(call) ((call) >= 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))

static struct {
    char name[256];
    uint64_t address, key;
} own, target;
static struct fid_ep *endpoint;
static struct fid_cq *queue;
static struct fid_mr *region;
static fi_addr_t peer;
static char memory[DEPTH * LONG];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int completions(void) {
    struct fi_cq_entry entries[DEPTH];
    ssize_t count = fi_cq_read(queue, entries, DEPTH);
    if (count == -FI_EAGAIN) return 0;
    CHECK(count);
    return count;
}

/* Starts `count` transfers, and waits for them. */
static void transfer(int writes, size_t bytes, int count) {
    static struct fi_context2 contexts[DEPTH];
    void *descriptor = fi_mr_desc(region);
    for (int posted = 0, done = 0; done < count;) {
        struct iovec local = {memory + posted % DEPTH * LONG, bytes};
        struct fi_rma_iov remote = {target.address, bytes, target.key};
        struct fi_msg_rma message = {&local, &descriptor, 1, peer, &remote, 1, &contexts[posted % DEPTH], 0};
        ssize_t status = posted == count ? -FI_EAGAIN
                         : writes        ? fi_writemsg(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                                         : fi_readmsg(endpoint, &message, FI_COMPLETION);
        if (status == -FI_EAGAIN) done += completions();
        else CHECK(status), posted++;
    }
}

static void post_receive(void) {
    static struct fi_context2 context;
    CHECK(fi_recv(endpoint, memory, 8, fi_mr_desc(region), FI_ADDR_UNSPEC, &context));
}

/* Sends a word, and waits for the next that comes. */
static void exchange(void) {
    ssize_t status;
    while ((status = fi_inject(endpoint, memory, 8, peer)) == -FI_EAGAIN) completions();
    CHECK(status);
    post_receive();
    while (!completions()) {}
}

static void *idle(void *unused) {
    pause();
    return unused;
}

int main(int arguments, char **values) {
    (void)values;
    int channel[2], like_farspan = arguments > 1;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel));
    pid_t child = fork();
    CHECK(child);

    if (like_farspan) CHECK(-pthread_create(&(pthread_t){0}, NULL, idle, NULL));
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(fi_getinfo(FI_VERSION(1, 15), "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = info->domain_attr->av_type}, &addresses, NULL));
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = like_farspan ? FI_WAIT_FD : FI_WAIT_NONE};
    CHECK(fi_cq_open(domain, &attributes, &queue, NULL));
    CHECK(fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    CHECK(fi_enable(endpoint));
    memset(memory, child ? 1 : 2, sizeof memory);
    uint64_t access = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    CHECK(fi_mr_reg(domain, memory, sizeof memory, access, 0, 1, 0, &region, NULL));

    CHECK(fi_getname(&endpoint->fid, own.name, &(size_t){sizeof own.name}));
    own.address = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0;
    own.key = fi_mr_key(region);
    close(channel[!!child]);
    CHECK(write(channel[!child], &own, sizeof own));
    CHECK(read(channel[!child], &target, sizeof target) - (ssize_t)sizeof target);
    CHECK(fi_av_insert(addresses, target.name, 1, &peer, 0, NULL) - 1);
    if (!child) {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        post_receive();
        while (!completions()) {}
        for (;;) exchange();
    }
    transfer(0, LONG, 1);
    CHECK(memory[LONG - 1] - 2);

    for (int is_long = 0; is_long < 2; is_long++) {
        for (int writes = 1; writes >= 0; writes--) {
            int count = is_long ? DEPTH : 1, calls = is_long ? 16 : 2000;
            double best = 1e30;
            for (int batch = 0; batch < BATCHES; batch++) {
                double start = now();
                for (int call = 0; call < calls; call++) {
                    if (like_farspan && !is_long) exchange();
                    else transfer(writes, is_long ? LONG : 8, count);
                }
                double seconds = (now() - start) / calls / count;
                best = seconds < best ? seconds : best;
            }
            printf("%g\n", best);
        }
    }
    return 0;
}
