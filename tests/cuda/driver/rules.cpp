// Checks that the stand-in is as strict as driver.h says. Each case runs in a process of its own.
#include <cuda.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

static CUcontext context;
static CUdeviceptr memory, other;
static CUipcMemHandle handle;
static CUstream stream;
static void *pinned;

static void expect(bool condition) {
    if (!condition) _exit(1);
}

static void start() {
    expect(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent(context));
    expect(!cuMemAlloc(&memory, 2 << 20) && !cuIpcGetMemHandle(&handle, memory));
    expect(!cuMemHostAlloc(&pinned, 8, 0) && !cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
}

static void import() { cuIpcOpenMemHandle(&other, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS); }

static void free_while_imported() {
    int handles[2], answers[2];
    expect(!pipe(handles) && !pipe(answers));
    if (fork() == 0) {
        close(handles[1]);
        start();
        expect(read(handles[0], &handle, sizeof handle) == sizeof handle);
        import();
        // It holds the mapping until its parent has gone.
        _exit(write(answers[1], "", 1) + read(handles[0], &handle, 1));
    }
    start();
    expect(write(handles[1], &handle, sizeof handle) == sizeof handle && read(answers[0], &handle, 1) == 1);
    cuMemFree(memory);
}

static void block_stream() { start(), cuStreamWaitValue64(stream, memory, 1, CU_STREAM_WAIT_VALUE_EQ), ualarm(300000, 0); }

static const struct {
    const char *name;
    // The signal that ends it, or 0.
    int signal;
    void (*run)();
} CASES[] = {
    {"right use", 0, [] { start(), expect(!cuMemsetD8Async(memory, 0, 8, stream) && !cuCtxSynchronize() && !cuMemFree(memory)); }},
    {"a host access", SIGSEGV, [] { start(), *reinterpret_cast<volatile char *>(memory) = 0; }},
    {"no cuInit", SIGABRT, [] { cuDevicePrimaryCtxRetain(&context, 0); }},
    {"no context", SIGABRT, [] { start(), cuCtxPopCurrent(&context), cuMemAlloc(&other, 8); }},
    {"one's own handle", SIGABRT, [] { start(), import(); }},
    {"a free while imported", SIGABRT, free_while_imported},
    {"a second free", SIGABRT, [] { start(), cuMemFree(memory), cuMemFree(memory); }},
    {"a destroyed stream", SIGABRT, [] { start(), cuStreamDestroy(stream), cuStreamQuery(stream); }},
    {"a wait on pageable memory", SIGABRT, [] { start(), cuStreamWaitValue64(stream, CUdeviceptr(&other), 0, 0); }},
    {"a write after a free", 0, [] { start(), cuMemsetD8Async(memory, 0, 8, stream), expect(cuMemFree(memory) == CUDA_ERROR_ILLEGAL_ADDRESS); }},
    {"a write out of bounds", 0, [] { start(), cuMemsetD8Async(memory + 1, 0, 2 << 20, stream), expect(cuCtxSynchronize() && cuMemAlloc(&other, 8)); }},
    {"an allocation behind a wait", SIGALRM, [] { block_stream(), cuMemAlloc(&other, 8); }},
    {"another stream behind a wait", SIGALRM, [] { block_stream(), cuMemsetD8Async(memory + 8, 0, 8, 0); while (cuStreamQuery(0)) {} }},
};

int main() {
    rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    int failures = 0, status;
    for (auto &one : CASES) {
        if (fork() == 0) expect(freopen("/dev/null", "w", stderr)), one.run(), _exit(0);
        wait(&status);
        if (one.signal ? WIFSIGNALED(status) && WTERMSIG(status) == one.signal : status == 0) continue;
        fprintf(stderr, "the stand-in got %s wrong: status %#x\n", one.name, status);
        failures++;
    }
    return failures != 0;
}
