/* usage: shmem PES [MISUSE]. OpenSHMEM on device memory. */
#include <shmemx.h>
#include <string.h>

#include "device.h"

enum { LEN = 1000 };
static int me, pes, next, previous;
static long on_host[LEN], got[LEN];
static const long constants[4] = {5, 6, 7, 8};

static long value(int pe, int index) { return 10000 * pe + index; }

static void fill(long *device) {
    EACH(at, LEN) got[at] = value(me, at);
    upload(device, got, sizeof got);
}

static void local_side(void) {
    long *local = device_malloc(sizeof got);
    fill(local);
    shmem_long_put(on_host, local, LEN, next);
    shmem_barrier_all();
    EACH(at, LEN) CHECK(on_host[at] == value(previous, at));
    shmem_long_iget(local + 1, on_host, 2, 3, 100, next);
    shmem_long_get(local + 500, constants, 4, next);
    download(got, local, sizeof got);
    EACH(at, 100) CHECK(got[2 * at] == value(me, 2 * at) && got[1 + 2 * at] == value(me, 3 * at));
    CHECK(!memcmp(got + 500, constants, sizeof constants));
    shmem_barrier_all();
    /* A session copies small sources, which the CPU cannot do here. */
    shmem_ctx_session_start(SHMEM_CTX_DEFAULT, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    shmem_long_put(on_host, local + 500, 1, next);
    shmemx_long_accumulate(on_host, local + 503, 10, 1, next);
    shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    shmem_barrier_all();
    CHECK(on_host[0] == 85);
}

static void device_heap(void) {
    CHECK(!shmemx_malloc_device(0) && !shmemx_malloc_device((size_t)1 << 60));
    long *source = shmemx_malloc_device(sizeof got), *dest = shmemx_malloc_device(sizeof got);
    CHECK(shmem_ptr(dest + 1, me) == dest + 1 && shmem_addr_accessible(dest, next) && shmem_long_g(dest, next) == 0);
    fill(source);
    shmem_barrier_all();
    shmem_long_put_nbi(dest, source, LEN, next);
    shmem_barrier_all();
    CHECK(shmem_long_atomic_fetch_add(dest + 7, 1, next) == value(me, 7) && shmem_long_g(dest + 7, next) == value(me, 8));
    shmem_long_atomic_fetch_nbi(source + LEN - 1, dest + 7, next);
    shmem_barrier_all();
    download(got, source + LEN - 1, sizeof(long));
    CHECK(got[0] == value(me, 8));
    fill(source);

    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, dest, source, LEN);
    download(got, dest, sizeof got);
    EACH(at, LEN) CHECK(got[at] == value(pes * (pes - 1) / 2, pes * at));
    shmem_long_broadcast(SHMEM_TEAM_WORLD, dest, source, 2, pes - 1);
    shmem_long_fcollect(SHMEM_TEAM_WORLD, dest + 10, source + 3, 1);
    shmem_long_collect(SHMEM_TEAM_WORLD, dest + 20, source + 4, 1);
    shmem_long_alltoall(SHMEM_TEAM_WORLD, dest + 30, source, 1);
    shmem_long_alltoalls(SHMEM_TEAM_WORLD, dest + 40, source, 2, 3, 1);
    shmem_long_sum_inscan(SHMEM_TEAM_WORLD, dest + 60, source, 1);
    download(got, dest, sizeof got);
    CHECK(got[1] == value(pes - 1, 1) && got[60] == value(me * (me + 1) / 2, 0));
    EACH(pe, pes) CHECK(got[10 + pe] == value(pe, 3) && got[20 + pe] == value(pe, 4) && got[30 + pe] == value(pe, me));
    EACH(pe, pes) CHECK(got[40 + 2 * pe] == value(pe, 3 * me));
    CHECK(got[41] == value(pes * (pes - 1) / 2, pes * 41));
    shmem_free(source);
    shmem_free(dest);
}

static void streams(void) {
    long *source = shmemx_malloc_device(sizeof got), *dest = shmemx_malloc_device(sizeof got);
    uint64_t *signals = shmemx_malloc_device(2 * sizeof *signals);
    struct CUstream_st *stream;
    const ptrdiff_t every_other = 2 * sizeof(long), packed = sizeof(long), two = 2, one = 1;
    call("cuStreamCreateWithPriority", (uintptr_t)&stream, 1, 0);
    fill(source);
    shmemx_barrier_all_on_stream(stream);
    shmemx_long_put_signal_on_stream(dest, source, 100, signals, 1, SHMEM_SIGNAL_ADD, next, stream);
    shmemx_signal_wait_until_on_stream(signals, SHMEM_CMP_GE, 1, stream);
    shmemx_long_accumulate_on_stream(dest + 100, dest, 3, 100, previous, stream);
    shmemx_long_accumulate_strided_on_stream(dest + 200, &two, dest, &one, -1, (size_t[]){1, 50}, 1, previous, stream);
    shmemx_putmem_strided_on_stream(dest + 300, &every_other, source, &packed, (size_t[]){packed, 50}, 1, next, stream);
    shmemx_putmem_on_stream(dest + 400, source, sizeof(long), next, stream);
    shmemx_signal_op_on_stream(signals + 1, 7, SHMEM_SIGNAL_SET, previous, stream);
    shmemx_signal_wait_until_on_stream(signals + 1, SHMEM_CMP_EQ, 7, stream);
    shmemx_long_get_on_stream(dest + 500, source, 100, next, stream);
    shmemx_getmem_strided_on_stream(dest + 600, &packed, source, &every_other, (size_t[]){packed, 50}, 1, next, stream);
    shmemx_barrier_all_on_stream(NULL);
    shmemx_barrier_all_on_stream(stream);
    synchronize();
    shmem_barrier_all();
    download(got, dest, sizeof got);
    EACH(at, 100) CHECK(got[at] == value(previous, at) && got[100 + at] == 3 * value(me, at) && got[500 + at] == value(next, at));
    EACH(at, 50) CHECK(got[200 + 2 * at] == -value(me, at) && got[201 + 2 * at] == 0);
    EACH(at, 50) CHECK(got[300 + 2 * at] == value(previous, at) && got[600 + at] == value(next, 2 * at));
    CHECK(got[400] == value(previous, 0) && got[401] == 0);
}

static void misuse(const char *how) {
    long *device = shmemx_malloc_device(sizeof got), *local = device_malloc(2 << 20);
    if (!strcmp(how, "wait")) shmem_long_wait_until(device, SHMEM_CMP_EQ, 1);
    if (!strcmp(how, "lock")) shmem_set_lock(device);
    if (!strcmp(how, "resize")) shmem_realloc(device, 8);
    if (!strcmp(how, "host-source")) shmemx_long_put_on_stream(device, got, 1, next, NULL);
    if (!strcmp(how, "past-the-end")) shmem_getmem((char *)local + (2 << 20) - 8, device, 16, next);
    if (!strcmp(how, "misaligned")) shmemx_long_accumulate(device, (long *)((char *)local + 1), 1, 1, next);
}

int main(int count, char **arguments) {
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    CHECK(count > 1 && pes == atoi(arguments[1]));
    shmem_long_p(on_host, 1, next);
    shmem_barrier_all();
    CHECK(!driver_is_loaded());
    start_cuda();
    if (count > 2) {
        misuse(arguments[2]);
    } else {
        local_side();
        device_heap();
        streams();
    }
    shmem_finalize();
    return 0;
}
