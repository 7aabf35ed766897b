/* Makes a Soft-RoCE device behave like adapters that the tests lack, and ends the process at a call
 * that breaks one of their rules. `with` preloads it. It replaces what `dlsym` finds in libibverbs,
 * so the library's providers and an MPI that is linked with it are not affected.
 *
 * FARSPAN_TEST_VERBS has any of these, with commas:
 *   no-inline   refuses over 64 bytes of inline space and grants none
 *   irdma       an inline request may have only one entry, since no more would be copied
 *   adapter     the vendor is one whose devices need no CPU, though words may still tear here
 *   one-entry   a request has one scatter entry
 *   pairs=N     a device has N queue pairs, of which the job's processes may take half together
 *   no-srq      there are no shared receive queues, though the device's attributes say so
 *   short-srq   a shared receive queue has 4 entries, so senders often find it empty
 *   infiniband  ports are addressed by LID, without a global header
 *   ports       there are the three devices of `several` below
 *   subnets     with `infiniband`: packets between different devices are lost
 *
 * The partition key, service level and traffic class must always be those of the settings.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#undef ibv_query_port
#undef ibv_reg_mr

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
enum { FIRST_LID = 41, ROCE_GID_INDEX = 1, SHORT_SRQ = 4, NO_PAIR = 0xfffff0 };

/* The first has the fastest lane and is near both cores, but has a third of the others' rate. The
 * second is near core 0, and the third near core 1. Ports before `port` are down. */
static const struct model {
    const char *name;
    uint8_t port, width, speed;
} several[] = {{"shim0", 1, 1, 128}, {"shim1", 1, 8, 32}, {"shim2", 2, 8, 32}};
static const uint16_t partitions[] = {0xffff, 0x0012, 0x8012, 0x8034};

static bool has(const char *word) {
    const char *words = getenv("FARSPAN_TEST_VERBS");
    return words && strstr(words, word);
}

static long setting(const char *name, long otherwise) {
    return getenv(name) ? strtol(getenv(name), NULL, 0) : otherwise;
}

static int most_pairs(void) {
    return has("pairs=") ? atoi(strstr(getenv("FARSPAN_TEST_VERBS"), "pairs=") + 6) : 0;
}

#define RULE(holds, rule) ((holds) ? (void)0 : broken(rule))
static _Noreturn void broken(const char *rule) {
    fprintf(stderr, "shim: a rule is broken: %s\n", rule);
    abort();
}

/* For the tests: the bytes that each device has opened to other nodes, and the queue pairs whose
 * last request is a write. */
atomic_size_t farspan_shim_exposed_bytes[LENGTH(several)], farspan_shim_unread_writes;

/* Devices and ports. */

static struct listed {
    struct ibv_device device, *real;
} listed[LENGTH(several)];

/* A closed context's entry is cleared, so the lookups need no lock. */
static struct ibv_context *_Atomic contexts[LENGTH(several)][16];

static int device_of(struct ibv_context *context) {
    for (int device = 0; device < LENGTH(contexts); device++)
        for (int at = 0; at < LENGTH(*contexts); at++)
            if (contexts[device][at] == context) return device;
    broken("the context is open");
}

static int active_port(struct ibv_context *context) { return several[device_of(context)].port; }

static typeof(ibv_get_device_list) *real_ibv_get_device_list;
static struct ibv_device **shim_ibv_get_device_list(int *count) {
    struct ibv_device **real = real_ibv_get_device_list(count);
    static struct ibv_device *list[LENGTH(several) + 1];
    if (!real || !*count) return NULL;
    *count = has("ports") ? LENGTH(several) : 1;
    Dl_info self;
    dladdr(listed, &self);
    for (int at = 0; at < *count; at++) {
        listed[at] = (struct listed){**real, *real};
        struct ibv_device *device = list[at] = &listed[at].device;
        if (!has("ports")) break;
        strcpy(device->name, several[at].name);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/%s", dirname(strdupa(self.dli_fname)),
                 several[at].name);
    }
    return list;
}

/* The real list is kept, since `listed` points into it. */
static typeof(ibv_free_device_list) *real_ibv_free_device_list;
static void shim_ibv_free_device_list(struct ibv_device **list) { (void)list; }

static typeof(ibv_post_send) *real_post_send, shim_post_send;

static typeof(ibv_open_device) *real_ibv_open_device;
static struct ibv_context *shim_ibv_open_device(struct ibv_device *device) {
    struct listed *entry = (struct listed *)device;
    struct ibv_context *context = real_ibv_open_device(entry->real);
    if (!context) return NULL;
    real_post_send = context->ops.post_send;
    context->ops.post_send = shim_post_send;
    for (int at = 0; at < LENGTH(*contexts); at++)
        if (atomic_compare_exchange_strong(&contexts[entry - listed][at], &(struct ibv_context *){NULL}, context))
            return context;
    broken("a job closes its devices");
}

static typeof(ibv_close_device) *real_ibv_close_device;
static int shim_ibv_close_device(struct ibv_context *context) {
    for (int device = device_of(context), at = 0; at < LENGTH(*contexts); at++)
        if (contexts[device][at] == context) contexts[device][at] = NULL;
    return real_ibv_close_device(context);
}

static typeof(ibv_query_device) *real_ibv_query_device;
static int shim_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *into) {
    int status = real_ibv_query_device(context, into);
    into->phys_port_cnt = active_port(context);
    if (has("adapter")) into->vendor_id = 0x02c9;
    if (has("one-entry")) into->max_sge = into->max_sge_rd = 1;
    if (has("short-srq")) into->max_srq_wr = SHORT_SRQ;
    if (most_pairs()) into->max_qp = most_pairs();
    return status;
}

static typeof(ibv_query_port) *real_ibv_query_port;
static int shim_ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat) {
    int status = real_ibv_query_port(context, 1, compat), device = device_of(context);
    struct ibv_port_attr *into = (void *)compat;
    if (port != active_port(context)) into->state = IBV_PORT_DOWN;
    into->active_width = several[device].width;
    into->active_speed = several[device].speed;
    into->pkey_tbl_len = LENGTH(partitions);
    if (has("infiniband")) {
        into->link_layer = IBV_LINK_LAYER_INFINIBAND;
        into->lid = FIRST_LID + device;
        into->gid_tbl_len = 1;
        into->flags = 0;
    }
    return status;
}

static typeof(ibv_query_pkey) *real_ibv_query_pkey;
static int shim_ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *into) {
    RULE(port == active_port(context) && index < LENGTH(partitions), "a partition is in the table");
    *into = htobe16(partitions[index]);
    return 0;
}

/* Separate subnets have the same prefix unless an administrator has changed it. */
static typeof(ibv_query_gid) *real_ibv_query_gid;
static int shim_ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *into) {
    RULE(port == active_port(context), "a GID is of the active port");
    if (!has("infiniband")) return real_ibv_query_gid(context, 1, index, into);
    *into = (union ibv_gid){.raw = {0xfe, 0x80, [15] = FIRST_LID + device_of(context)}};
    return index == 0 ? 0 : -1;
}

static typeof(_ibv_query_gid_ex) *real__ibv_query_gid_ex;
static int shim__ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                                  struct ibv_gid_entry *into, uint32_t flags, size_t bytes) {
    if (!has("infiniband")) return real__ibv_query_gid_ex(context, 1, index, into, flags, bytes);
    into->gid_type = IBV_GID_TYPE_IB;
    return shim_ibv_query_gid(context, port, index, &into->gid);
}

/* Memory and queues. */

static typeof(ibv_reg_mr) *real_ibv_reg_mr;
static struct ibv_mr *shim_ibv_reg_mr(struct ibv_pd *domain, void *start, size_t bytes, int access) {
    char thread[16];
    prctl(PR_GET_NAME, thread);
    RULE(bytes <= 1 << 20 || strcmp(thread, "farspan-control"), "the control thread pins nothing long");
    if (access & IBV_ACCESS_REMOTE_WRITE) farspan_shim_exposed_bytes[device_of(domain->context)] += bytes;
    return real_ibv_reg_mr(domain, start, bytes, access);
}

static typeof(ibv_create_srq) *real_ibv_create_srq;
static struct ibv_srq *shim_ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted) {
    RULE(!has("short-srq") || wanted->attr.max_wr <= SHORT_SRQ, "a shared queue keeps to max_srq_wr");
    return has("no-srq") ? errno = EOPNOTSUPP, NULL : real_ibv_create_srq(domain, wanted);
}

/* It hangs on a queue pair's `qp_context`. */
struct pair {
    struct ibv_qp_cap granted;
    int token;
    bool has_unread_write, has_one_inline_entry;
};

/* The ranks of a job have one parent. A name in the abstract namespace is free once its holder dies. */
static int take_token(int device) {
    int token = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (int number = 0; number < most_pairs() / 2; number++) {
        struct sockaddr_un name = {.sun_family = AF_UNIX};
        sprintf(name.sun_path + 1, "farspan-shim-%d-%d-%d", getppid(), device, number);
        if (!bind(token, (void *)&name, sizeof name)) return token;
    }
    broken("a job takes at most half of max_qp");
}

static typeof(ibv_create_qp) *real_ibv_create_qp;
static struct ibv_qp *shim_ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    RULE(!has("one-entry") || wanted->cap.max_send_sge == 1, "a queue pair keeps to max_sge");
    if (has("no-inline") && wanted->cap.max_inline_data > 64) return errno = EINVAL, NULL;
    struct ibv_qp *made = real_ibv_create_qp(domain, wanted);
    if (!made) return NULL;
    if (has("no-inline")) wanted->cap.max_inline_data = 0;
    if (has("one-entry")) wanted->cap.max_send_sge = 1;
    struct pair *pair = made->qp_context = malloc(sizeof *pair);
    *pair = (struct pair){wanted->cap, most_pairs() ? take_token(device_of(domain->context)) : -1, false, has("irdma")};
    return made;
}

static typeof(ibv_destroy_qp) *real_ibv_destroy_qp;
static int shim_ibv_destroy_qp(struct ibv_qp *queue) {
    struct pair *pair = queue->qp_context;
    if (pair->token >= 0) close(pair->token);
    farspan_shim_unread_writes -= pair->has_unread_write;
    free(pair);
    return real_ibv_destroy_qp(queue);
}

static void translate_path(struct ibv_context *context, struct ibv_qp_attr *next) {
    struct ibv_ah_attr *path = &next->ah_attr;
    RULE(path->port_num == active_port(context), "a path starts at the active port");
    RULE(path->sl == setting("FARSPAN_RDMA_SL", 0), "the service level is that of the setting");
    RULE(!path->is_global || path->grh.traffic_class == setting("FARSPAN_RDMA_TRAFFIC_CLASS", 0),
         "the traffic class is that of the setting");
    path->port_num = 1;
    if (!has("infiniband")) return;
    int device = path->dlid - FIRST_LID;
    RULE(!path->is_global, "a packet within a subnet has no global header");
    RULE(0 <= device && device < (has("ports") ? LENGTH(several) : 1), "a LID is that of a port");
    if (has("subnets") && device != device_of(context)) next->dest_qp_num = NO_PAIR;
    *path = (struct ibv_ah_attr){.grh = {.sgid_index = ROCE_GID_INDEX, .hop_limit = 1}, .is_global = 1, .port_num = 1};
    RULE(!real_ibv_query_gid(context, 1, ROCE_GID_INDEX, &path->grh.dgid), "the real device has an IPv4 GID");
}

static typeof(ibv_modify_qp) *real_ibv_modify_qp;
static int shim_ibv_modify_qp(struct ibv_qp *queue, struct ibv_qp_attr *given, int changed) {
    struct ibv_qp_attr next = *given;
    if (changed & IBV_QP_PORT) {
        RULE(next.port_num == active_port(queue->context), "a queue pair is on the active port");
        RULE(next.pkey_index < LENGTH(partitions) &&
                 partitions[next.pkey_index] == (setting("FARSPAN_RDMA_PKEY", 0xffff) | 0x8000),
             "a queue pair is a full member of the partition of the setting");
        next.port_num = 1;
        next.pkey_index = 0;
    }
    if (changed & IBV_QP_AV) translate_path(queue->context, &next);
    return real_ibv_modify_qp(queue, &next, changed);
}

static int shim_post_send(struct ibv_qp *queue, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    struct pair *pair = queue->qp_context;
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        size_t bytes = 0;
        for (int at = 0; at < request->num_sge; at++) {
            RULE(request->sg_list[at].length > 0, "no entry has the length 0, which means 2 GiB");
            bytes += request->sg_list[at].length;
        }
        RULE(request->num_sge <= (int)pair->granted.max_send_sge, "a request keeps to the granted entries");
        if (request->send_flags & IBV_SEND_INLINE) {
            RULE(bytes <= pair->granted.max_inline_data, "a request keeps to the granted inline space");
            RULE(!pair->has_one_inline_entry || request->num_sge == 1, "an inline request has one entry");
        }
        bool is_write = request->opcode == IBV_WR_RDMA_WRITE;
        farspan_shim_unread_writes += is_write - pair->has_unread_write;
        pair->has_unread_write = is_write;
    }
    return real_post_send(queue, first, refused);
}

void *dlsym(void *restrict library, const char *restrict name) {
    typeof(dlsym) *real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    void *found = real_dlsym(library, name);
#define REPLACE(function) \
    if (found && !strcmp(name, #function)) return real_##function = found, shim_##function
    REPLACE(ibv_get_device_list);
    REPLACE(ibv_free_device_list);
    REPLACE(ibv_open_device);
    REPLACE(ibv_close_device);
    REPLACE(ibv_query_device);
    REPLACE(ibv_query_port);
    REPLACE(ibv_query_pkey);
    REPLACE(ibv_query_gid);
    REPLACE(_ibv_query_gid_ex);
    REPLACE(ibv_reg_mr);
    REPLACE(ibv_create_srq);
    REPLACE(ibv_create_qp);
    REPLACE(ibv_destroy_qp);
    REPLACE(ibv_modify_qp);
    return found;
}
