/* A libfabric.so.1 that poses as a provider whose hardware the tests lack.
 *
 * It moves the bytes through a real libfabric's tcp provider on loopback. It declares the modes of
 * cxi, efa or opx, holds back and reorders whatever those leave unordered, refuses work at random,
 * and ends the process at a call that breaks one of their rules.
 *
 * FARSPAN_TEST_LIBFABRIC  the path of the real library
 * FARSPAN_TEST_SHIM       cxi, efa or opx, and then any of these, with commas:
 *   cut=N                 after N operations of a process, its others never complete
 *   locked=N              a region of more than N bytes cannot be registered
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

enum { DEPTH = 256, MAX_IOV = 4, MAX_REGIONS = 1 << 16 };

static const struct profile {
    const char *name, *domains[2];
    uint64_t mode, order;
    int mr_mode;
    size_t key_size, iov_limit;
    bool can_wait;
} profiles[] = {
    {"cxi", {"cxi0", "cxi1"}, 0, FI_ORDER_SAS | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR,
     FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 8, 1, true},
    {"efa", {"efa_0-rdm", "efa_1-rdm"}, FI_CONTEXT2, FI_ORDER_SAS,
     FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY, 8, MAX_IOV, false},
    {"opx", {"hfi1_0"}, FI_CONTEXT2 | FI_ASYNC_IOV, 0, 0, 2, 1, false},
}, *profile;

static typeof(fi_getinfo) *real_getinfo;
static typeof(fi_dupinfo) *real_dupinfo;
static typeof(fi_freeinfo) *real_freeinfo;
static typeof(fi_fabric) *real_fabric;
static typeof(fi_strerror) *real_strerror;
static struct fi_info *real_info;
static size_t cut = SIZE_MAX, locked = SIZE_MAX;

#define RULE(holds, rule) ((holds) ? (void)0 : broken(rule))
static _Noreturn void broken(const char *rule) {
    fprintf(stderr, "shim: a rule is broken: %s\n", rule);
    abort();
}

static bool chance(unsigned one_in) {
    static _Thread_local unsigned seed = 1;
    return rand_r(&seed) % one_in == 0;
}

__attribute__((constructor)) static void load(void) {
    const char *words = getenv("FARSPAN_TEST_SHIM"), *path = getenv("FARSPAN_TEST_LIBFABRIC"), *word;
    void *library = path ? dlopen(path, RTLD_NOW | RTLD_DEEPBIND) : NULL;
    RULE(words && library, "FARSPAN_TEST_SHIM and FARSPAN_TEST_LIBFABRIC are set");
    for (size_t at = 0; at < sizeof profiles / sizeof *profiles; at++)
        if (!strncmp(words, profiles[at].name, 3)) profile = &profiles[at];
    RULE(profile, "FARSPAN_TEST_SHIM starts with cxi, efa or opx");
    if ((word = strstr(words, "cut="))) cut = atol(word + 4);
    if ((word = strstr(words, "locked="))) locked = atol(word + 7);
    real_getinfo = dlsym(library, "fi_getinfo");
    real_dupinfo = dlsym(library, "fi_dupinfo");
    real_freeinfo = dlsym(library, "fi_freeinfo");
    real_fabric = dlsym(library, "fi_fabric");
    real_strerror = dlsym(library, "fi_strerror");
}

struct region {
    struct fid_mr fid;
    struct fid_mr *real;
    struct shim *shim;
    const char *start;
    size_t len, users;
    uint64_t access, key;
    bool is_bound, is_enabled;
};

struct operation {
    struct fi_context2 real_context;
    struct operation *next;
    uint64_t kind, flags;
    struct iovec iov[MAX_IOV];
    const struct iovec *late_iov;
    struct region *regions[MAX_IOV];
    struct fi_rma_iov remote;
    size_t count, len;
    fi_addr_t peer;
    void *context, *copy;
};

/* One of each object, which is all that a job's rank opens. */
struct shim {
    struct fid_fabric fabric, *real_fabric;
    struct fid_domain domain, *real_domain;
    struct fid_cq cq, *real_cq;
    struct fid_ep ep, *real_ep;
    atomic_flag is_entered;
    uint64_t order, last_key;
    /* Not yet given to the real provider, oldest first; and complete, but not yet reported. */
    struct operation *held, *done;
    size_t transmits, posts, regions, bound_regions;
    /* The wait object, which fires once after each fi_trywait, and what it watches. */
    int wait_fd, real_fd, signal_fd;
    bool is_enabled, is_armed, key_is_taken[MAX_REGIONS];
};

static struct shim *enter(struct shim *shim) {
    RULE(!atomic_flag_test_and_set(&shim->is_entered), "FI_THREAD_DOMAIN allows one call at a time");
    return shim;
}
static void leave(struct shim **shim) { atomic_flag_clear(&(*shim)->is_entered); }
#define ENTER(owner) struct shim *shim __attribute__((cleanup(leave))) = enter(owner)
#define OWNER(object, member) container_of((void *)(object), struct shim, member)

/* Memory regions */

static int region_enable(struct region *region) {
    int status = fi_mr_reg(region->shim->real_domain, region->start, region->len, region->access, 0,
                           region->key, 0, &region->real, NULL);
    region->is_enabled = !status;
    region->fid.key = region->key;
    return status;
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags) {
    struct region *region = (void *)fid;
    ENTER(region->shim);
    RULE(profile->mr_mode & FI_MR_ENDPOINT && to == &shim->ep.fid && !flags && !region->is_bound,
         "a region is bound once, to an endpoint, under FI_MR_ENDPOINT");
    RULE(shim->is_enabled, "the endpoint is enabled before its regions");
    region->is_bound = true;
    shim->bound_regions++;
    return 0;
}

static int region_control(struct fid *fid, int command, void *argument) {
    struct region *region = (void *)fid;
    ENTER(region->shim);
    RULE(command == FI_ENABLE && !argument && region->is_bound, "a region is bound, and then enabled");
    return region_enable(region);
}

static int region_close(struct fid *fid) {
    struct region *region = (void *)fid;
    ENTER(region->shim);
    RULE(!region->users || !shim->real_ep, "a region outlives the operations that use it");
    if (region->real) fi_close(&region->real->fid);
    shim->key_is_taken[region->key % MAX_REGIONS] = false;
    shim->bound_regions -= region->is_bound;
    shim->regions--;
    memset(region, 0, sizeof *region);
    free(region);
    return 0;
}

static int region_open(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                       uint64_t key, uint64_t flags, struct fid_mr **into, void *context) {
    static struct fi_ops ops = {sizeof ops, .close = region_close, .bind = region_bind, .control = region_control};
    ENTER(OWNER(domain, domain));
    RULE(start && len && !offset && !flags, "a region has memory, and no offset or flags");
    if (len > locked) return -FI_ENOMEM;
    if (profile->mr_mode & FI_MR_PROV_KEY) {
        /* All 64 bits matter, and `transfer` finds the region's address in them. */
        key = 1ull << 63 | (uintptr_t)start << 15 | ++shim->last_key % (1 << 15);
    } else {
        RULE(key < MAX_REGIONS && !shim->key_is_taken[key], "a requested key fits mr_key_size, and is unused");
        shim->key_is_taken[key] = true;
    }
    struct region *region = malloc(sizeof *region);
    *region = (struct region){{{FI_CLASS_MR, context, &ops}, region, FI_KEY_NOTAVAIL}, .shim = shim,
                              .start = start, .len = len, .access = access, .key = key};
    shim->regions++;
    *into = &region->fid;
    return profile->mr_mode & FI_MR_ENDPOINT ? 0 : region_enable(region);
}

/* Operations */

static void append(struct operation **list, struct operation *operation) {
    while (*list) list = &(*list)->next;
    *list = operation;
    operation->next = NULL;
}

static ssize_t start(struct shim *shim, struct operation *it) {
    if (it->late_iov)
        RULE(!memcmp(it->late_iov, it->iov, it->count * sizeof *it->iov), "FI_ASYNC_IOV keeps the iovec in use");
    struct fi_msg message = {it->iov, NULL, it->count, it->peer, it, 0};
    struct fi_msg_rma access = {it->iov, NULL, it->count, it->peer, &it->remote, 1, it, 0};
    switch (it->kind) {
    case FI_RECV: return fi_recvmsg(shim->real_ep, &message, it->flags);
    case FI_SEND: return fi_sendmsg(shim->real_ep, &message, it->flags);
    case FI_READ: return fi_readmsg(shim->real_ep, &access, it->flags);
    default: return fi_writemsg(shim->real_ep, &access, it->flags);
    }
}

static bool must_follow(const struct shim *shim, const struct operation *it, const struct operation *earlier) {
    uint64_t order = it->kind == FI_SEND ? FI_ORDER_SAS : it->kind == FI_READ ? FI_ORDER_RMA_RAR : FI_ORDER_RMA_WAW;
    return it->peer == earlier->peer && it->kind == earlier->kind && shim->order & order;
}

/* Starts about half of the held operations. */
static void release(struct shim *shim) {
    for (struct operation **place = &shim->held, *it; (it = *place);) {
        bool waits = chance(2);
        for (struct operation *earlier = shim->held; earlier != it && !waits; earlier = earlier->next)
            waits = must_follow(shim, it, earlier);
        ssize_t status = waits ? -FI_EAGAIN : start(shim, it);
        RULE(!status || status == -FI_EAGAIN, "the real provider takes the operation");
        if (status) place = &it->next;
        else *place = it->next;
    }
}

static ssize_t post(struct shim *shim, uint64_t kind, const struct fi_msg *message, struct fi_rma_iov remote,
                    uint64_t flags) {
    RULE(shim->is_enabled && shim->real_ep, "operations need an enabled endpoint");
    RULE(message->iov_count >= 1 && message->iov_count <= profile->iov_limit, "iov_limit");
    RULE(flags & FI_COMPLETION && message->context, "this shim reports every completion");
    if (chance(16) || (kind != FI_RECV && shim->transmits == DEPTH)) return -FI_EAGAIN;
    struct operation *it = malloc(sizeof *it);
    *it = (struct operation){.kind = kind, .flags = flags, .remote = remote, .count = message->iov_count,
                             .peer = message->addr, .context = message->context};
    for (size_t at = 0; at < it->count; at++) {
        struct region *region = message->desc ? message->desc[at] : NULL;
        const char *first = (it->iov[at] = message->msg_iov[at]).iov_base;
        it->len += it->iov[at].iov_len;
        RULE(region || !(profile->mr_mode & FI_MR_LOCAL), "FI_MR_LOCAL needs a descriptor");
        if (!region) continue;
        RULE(region->shim == shim && region->is_enabled && region->access & kind && first >= region->start &&
                 first + it->iov[at].iov_len <= region->start + region->len,
             "a descriptor is of an enabled region that holds the memory and allows the access");
        (it->regions[at] = region)->users++;
    }
    RULE(!(kind & (FI_READ | FI_WRITE)) || it->len == remote.len, "both sides are equally long");
    if (profile->mode & FI_ASYNC_IOV) it->late_iov = message->msg_iov;
    if (profile->mode & FI_CONTEXT2) memset(it->context, 0xa5, sizeof(struct fi_context2));
    if (kind == FI_RECV) {
        RULE(!start(shim, it), "the real provider takes the receive");
        return 0;
    }
    shim->transmits++;
    if (shim->posts++ >= cut) return 0;
    if (kind == FI_WRITE && !(flags & FI_DELIVERY_COMPLETE)) {
        /* It is complete at once, and a copy is written later. */
        struct operation *late = malloc(sizeof *late);
        char *end = malloc(it->len);
        *late = (struct operation){.kind = kind, .flags = flags, .iov = {{end, it->len}}, .remote = remote,
                                   .count = 1, .peer = it->peer, .copy = end};
        for (size_t at = 0; at < it->count; at++) end = mempcpy(end, it->iov[at].iov_base, it->iov[at].iov_len);
        append(&shim->done, it);
        it = late;
    }
    append(&shim->held, it);
    /* An adapter would go on by itself, and then interrupt. */
    if (shim->is_armed) eventfd_write(shim->signal_fd, 1);
    shim->is_armed = false;
    return 0;
}

static ssize_t receive_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    ENTER(OWNER(ep, ep));
    return post(shim, FI_RECV, message, (struct fi_rma_iov){0}, flags);
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags) {
    ENTER(OWNER(ep, ep));
    return post(shim, FI_SEND, message, (struct fi_rma_iov){0}, flags);
}

static ssize_t transfer(struct fid_ep *ep, uint64_t kind, const struct fi_msg_rma *it, uint64_t flags) {
    ENTER(OWNER(ep, ep));
    RULE(it->rma_iov_count == 1, "rma_iov_limit");
    struct fi_rma_iov remote = *it->rma_iov;
    RULE(remote.key != FI_KEY_NOTAVAIL, "a key is read after its region is enabled");
    RULE(profile->mr_mode & FI_MR_PROV_KEY ? remote.key >> 63 : remote.key < MAX_REGIONS, "a key is passed on whole");
    if (profile->mr_mode & FI_MR_VIRT_ADDR) remote.addr -= remote.key << 1 >> 16;
    RULE(remote.addr < 1ull << 40, "a remote address is virtual under FI_MR_VIRT_ADDR, and else an offset");
    return post(shim, kind, &(struct fi_msg){it->msg_iov, it->desc, it->iov_count, it->addr, it->context, 0}, remote, flags);
}

static ssize_t read_remote(struct fid_ep *ep, const struct fi_msg_rma *it, uint64_t flags) {
    return transfer(ep, FI_READ, it, flags);
}

static ssize_t write_remote(struct fid_ep *ep, const struct fi_msg_rma *it, uint64_t flags) {
    return transfer(ep, FI_WRITE, it, flags);
}

/* The completion queue */

/* Returns the caller's context. */
static void *finish(struct shim *shim, struct operation *it) {
    unsigned char *context = it->context;
    if (context && profile->mode & FI_CONTEXT2)
        for (size_t at = 0; at < sizeof(struct fi_context2); at++)
            RULE(context[at] == 0xa5, "under FI_CONTEXT2 the context is the provider's until the completion");
    for (size_t at = 0; at < it->count; at++)
        if (it->regions[at]) it->regions[at]->users--;
    shim->transmits -= context && it->kind != FI_RECV;
    free(it->copy);
    free(it);
    return context;
}

static ssize_t queue_read(struct fid_cq *cq, void *into, size_t most) {
    ENTER(OWNER(cq, cq));
    RULE(shim->real_ep, "the queue is read while its endpoint is open");
    struct fi_cq_msg_entry real[16], *entries = into;
    struct epoll_event off = {0};
    if (shim->is_armed) {
        epoll_ctl(shim->wait_fd, EPOLL_CTL_MOD, shim->real_fd, &off);
        shim->is_armed = false;
    }
    release(shim);
    ssize_t status = fi_cq_read(shim->real_cq, real, 16);
    for (ssize_t at = 0; at < status; at++) {
        struct operation *it = real[at].op_context;
        it->len = real[at].len;
        if (it->context) append(&shim->done, it);
        else finish(shim, it);
    }
    size_t count = 0;
    for (struct operation **place = &shim->done, *it; (it = *place) && count < most;) {
        if (chance(3)) {
            place = &it->next;
            continue;
        }
        *place = it->next;
        entries[count] = (struct fi_cq_msg_entry){.flags = it->kind, .len = it->kind == FI_RECV ? it->len : 0};
        entries[count++].op_context = finish(shim, it);
    }
    return count ? (ssize_t)count : status < 0 ? status : -FI_EAGAIN;
}

static ssize_t queue_read_error(struct fid_cq *cq, struct fi_cq_err_entry *into, uint64_t flags) {
    ENTER(OWNER(cq, cq));
    ssize_t status = fi_cq_readerr(shim->real_cq, into, flags);
    if (status == 1 && into->op_context) into->op_context = finish(shim, into->op_context);
    return status;
}

static const char *queue_describe(struct fid_cq *cq, int code, const void *data, char *into, size_t len) {
    return fi_cq_strerror(OWNER(cq, cq)->real_cq, code, data, into, len);
}

static int queue_control(struct fid *cq, int command, void *into) {
    if (command != FI_GETWAIT || !profile->can_wait) return -FI_ENOSYS;
    *(int *)into = OWNER(cq, cq)->wait_fd;
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
    ENTER(OWNER(fabric, fabric));
    RULE(profile->can_wait && count == 1 && *fids == &shim->cq.fid, "fi_trywait needs a wait object");
    if (shim->held || shim->done) return -FI_EAGAIN;
    int status = fi_trywait(shim->real_fabric, &(struct fid *){&shim->real_cq->fid}, 1);
    if (status) return status;
    eventfd_read(shim->signal_fd, &(eventfd_t){0});
    shim->is_armed = true;
    return epoll_ctl(shim->wait_fd, EPOLL_CTL_MOD, shim->real_fd, &(struct epoll_event){.events = EPOLLIN});
}

static int queue_close(struct fid *cq) {
    ENTER(OWNER(cq, cq));
    RULE(!shim->real_ep, "the endpoint is closed before its queue");
    if (profile->can_wait) close(shim->wait_fd), close(shim->signal_fd);
    return fi_close(&shim->real_cq->fid);
}

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **into, void *context) {
    static struct fi_ops ops = {sizeof ops, .close = queue_close, .control = queue_control};
    static struct fi_ops_cq calls = {sizeof calls, .read = queue_read, .readerr = queue_read_error, .strerror = queue_describe};
    ENTER(OWNER(domain, domain));
    RULE(attributes->format == FI_CQ_FORMAT_MSG, "this shim has only FI_CQ_FORMAT_MSG");
    /* efa refuses a wait object. opx accepts the request, and has none. */
    if (attributes->wait_obj != FI_WAIT_NONE && !strcmp(profile->name, "efa")) return -FI_ENOSYS;
    struct fi_cq_attr real = {.format = FI_CQ_FORMAT_MSG, .wait_obj = profile->can_wait ? FI_WAIT_FD : FI_WAIT_NONE};
    int status = fi_cq_open(shim->real_domain, &real, &shim->real_cq, NULL);
    if (!status && profile->can_wait) {
        status = fi_control(&shim->real_cq->fid, FI_GETWAIT, &shim->real_fd);
        shim->wait_fd = epoll_create1(EPOLL_CLOEXEC);
        shim->signal_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        epoll_ctl(shim->wait_fd, EPOLL_CTL_ADD, shim->real_fd, &(struct epoll_event){0});
        epoll_ctl(shim->wait_fd, EPOLL_CTL_ADD, shim->signal_fd, &(struct epoll_event){.events = EPOLLIN});
    }
    shim->cq = (struct fid_cq){{FI_CLASS_CQ, context, &ops}, &calls};
    *into = &shim->cq;
    return status;
}

/* The endpoint, the domain and the fabric */

static int endpoint_bind(struct fid *ep, struct fid *to, uint64_t flags) {
    ENTER(OWNER(ep, ep));
    RULE(!shim->is_enabled, "an endpoint is bound before it is enabled");
    return fi_ep_bind(shim->real_ep, to == &shim->cq.fid ? &shim->real_cq->fid : to, flags);
}

static int endpoint_control(struct fid *ep, int command, void *argument) {
    ENTER(OWNER(ep, ep));
    shim->is_enabled |= command == FI_ENABLE;
    return fi_control(&shim->real_ep->fid, command, argument);
}

static int endpoint_name(struct fid *ep, void *into, size_t *len) {
    ENTER(OWNER(ep, ep));
    RULE(shim->is_enabled, "an endpoint has an address once it is enabled");
    return fi_getname(&shim->real_ep->fid, into, len);
}

static int endpoint_close(struct fid *ep) {
    ENTER(OWNER(ep, ep));
    RULE(!shim->bound_regions, "an endpoint outlives the regions that are bound to it");
    int status = fi_close(&shim->real_ep->fid);
    shim->real_ep = NULL;
    return status;
}

static int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **into, void *context) {
    static struct fi_ops ops = {sizeof ops, .close = endpoint_close, .bind = endpoint_bind, .control = endpoint_control};
    static struct fi_ops_cm cm = {sizeof cm, .getname = endpoint_name};
    static struct fi_ops_msg msg = {sizeof msg, .recvmsg = receive_message, .sendmsg = send_message};
    static struct fi_ops_rma rma = {sizeof rma, .readmsg = read_remote, .writemsg = write_remote};
    ENTER(OWNER(domain, domain));
    RULE(!shim->real_ep, "a process needs one endpoint, however many peers it has");
    shim->order = info->tx_attr->msg_order;
    shim->ep = (struct fid_ep){{FI_CLASS_EP, context, &ops}, .cm = &cm, .msg = &msg, .rma = &rma};
    *into = &shim->ep;
    return fi_endpoint(shim->real_domain, real_info, &shim->real_ep, NULL);
}

static int addresses_open(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **into, void *context) {
    return fi_av_open(OWNER(domain, domain)->real_domain, attributes, into, context);
}

static int domain_close(struct fid *domain) {
    struct shim *shim = OWNER(domain, domain);
    RULE(!shim->regions && !fi_close(&shim->real_domain->fid), "a domain is closed after all that is in it");
    return 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **into, void *context) {
    static struct fi_ops ops = {sizeof ops, .close = domain_close};
    static struct fi_ops_domain calls = {sizeof calls, .av_open = addresses_open, .cq_open = queue_open, .endpoint = endpoint_open};
    static struct fi_ops_mr mr = {sizeof mr, .reg = region_open};
    struct shim *shim = OWNER(fabric, fabric);
    RULE(info->domain_attr->mr_mode == profile->mr_mode, "the domain is opened as fi_getinfo described it");
    shim->domain = (struct fid_domain){{FI_CLASS_DOMAIN, context, &ops}, &calls, &mr};
    *into = &shim->domain;
    return fi_domain(shim->real_fabric, real_info, &shim->real_domain, NULL);
}

static int fabric_close(struct fid *fabric) {
    struct shim *shim = OWNER(fabric, fabric);
    RULE(!fi_close(&shim->real_fabric->fid), "a fabric is closed after its domain");
    free(shim);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **into, void *context) {
    static struct fi_ops ops = {sizeof ops, .close = fabric_close};
    static struct fi_ops_fabric calls = {sizeof calls, .domain = domain_open, .trywait = try_wait};
    RULE(strcmp(attributes->name, "efa-direct"), "efa-direct sends no message longer than a packet");
    struct shim *shim = calloc(1, sizeof *shim);
    shim->fabric = (struct fid_fabric){{FI_CLASS_FABRIC, context, &ops}, &calls, attributes->api_version};
    *into = &shim->fabric;
    return real_fabric(real_info->fabric_attr, &shim->real_fabric, NULL);
}

static void find_real_provider(uint32_t version) {
    /* The real library reads its filter once, and must not see the name that this one poses under. */
    char *filter = getenv("FI_PROVIDER");
    setenv("FI_PROVIDER", "tcp;ofi_rxm", 1);
    struct fi_info *hints = real_dupinfo(NULL);
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = FI_ORDER_SAS | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    RULE(!real_getinfo(version, "127.0.0.1", NULL, FI_SOURCE, hints, &real_info), "the real library has tcp;ofi_rxm");
    real_freeinfo(hints);
    filter ? setenv("FI_PROVIDER", filter, 1) : unsetenv("FI_PROVIDER");
}

static struct fi_info *describe(const char *fabric, const char *domain, uint64_t order, struct fi_info *next) {
    struct fi_info *info = real_dupinfo(NULL);
    *info->tx_attr = (struct fi_tx_attr){.msg_order = order, .size = DEPTH, .iov_limit = profile->iov_limit, .rma_iov_limit = 1};
    *info->rx_attr = (struct fi_rx_attr){.msg_order = order, .size = DEPTH, .iov_limit = profile->iov_limit};
    *info->ep_attr = (struct fi_ep_attr){FI_EP_RDM, .max_msg_size = 1 << 30, .max_order_waw_size = order ? SIZE_MAX : 0};
    *info->domain_attr = (struct fi_domain_attr){.name = strdup(domain), .threading = FI_THREAD_DOMAIN,
                                                 .data_progress = FI_PROGRESS_MANUAL, .resource_mgmt = FI_RM_ENABLED,
                                                 .mr_mode = profile->mr_mode, .mr_key_size = profile->key_size};
    *info->fabric_attr = (struct fi_fabric_attr){.name = strdup(fabric), .prov_name = strdup(profile->name)};
    if (!strcmp(profile->name, "opx")) info->tx_attr->size = SIZE_MAX;
    info->caps = FI_MSG | FI_RMA | FI_LOCAL_COMM | FI_REMOTE_COMM;
    info->mode = profile->mode;
    info->next = next;
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **into) {
    RULE(version <= fi_version() && !node && !service && !flags, "fi_getinfo asks for this version or an older one");
    if (!real_info) find_real_provider(version);
    uint64_t order = hints->tx_attr->msg_order;
    *into = NULL;
    if (hints->ep_attr->type != FI_EP_RDM || order & ~profile->order || profile->mode & ~hints->mode ||
        profile->mr_mode & ~hints->domain_attr->mr_mode || hints->domain_attr->data_progress == FI_PROGRESS_AUTO)
        return -FI_ENODATA;
    for (int at = 1; at >= 0; at--)
        if (profile->domains[at]) *into = describe(profile->name, profile->domains[at], order, *into);
    if (!strcmp(profile->name, "efa")) *into = describe("efa-direct", profile->domains[0], order, *into);
    return 0;
}

uint32_t fi_version(void) { return FI_VERSION(1, 15); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return real_dupinfo(info); }
void fi_freeinfo(struct fi_info *info) { real_freeinfo(info); }
const char *fi_strerror(int code) { return real_strerror(code); }
