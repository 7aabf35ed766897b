// Initialization, devices, contexts and errors.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "driver.h"

// These are never destroyed, since threads may outlive `main`.
std::mutex &driver_mutex = *new std::mutex;
static auto &contexts = *new std::deque<CUctx_st>;
static thread_local CUcontext stack[16];
static thread_local int depth;
static pid_t initializer;

void refuse(const char *function, const std::string &rule) {
    fprintf(stderr, "stand-in CUDA driver: %s: %s\n", function, rule.c_str());
    abort();
}

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int gpu_count() { return setting("FARSPAN_TEST_GPUS", 1); }

bool link_is(const char *kind) {
    const char *link = getenv("FARSPAN_TEST_GPU_LINK");
    return !strcmp(link ? link : "nvlink", kind);
}

bool is_initialized() {
    REQUIRE(!initializer || initializer == getpid(), "a forked child cannot use its parent's driver");
    return initializer;
}

CUcontext context_of(int device) { return &contexts[device]; }

CUcontext current_context(const char *function) {
    if (!is_initialized()) refuse(function, "cuInit has not succeeded");
    if (!depth) refuse(function, "the thread has no current context");
    return stack[depth - 1];
}

#define ENTER_FOR_DEVICE(device) \
    Lock lock(driver_mutex); \
    REQUIRE(is_initialized(), "cuInit has not succeeded"); \
    REQUIRE((device) >= 0 && (device) < gpu_count(), "there is no such device")

CUresult cuInit(unsigned flags) {
    Lock lock(driver_mutex);
    REQUIRE(flags == 0, "the flags must be 0");
    if (gpu_count() == 0) return CUDA_ERROR_NO_DEVICE;
    if (is_initialized()) return CUDA_SUCCESS;
    for (int device = 0; device < gpu_count(); device++) contexts.emplace_back().device = device;
    initializer = getpid();
    start_gpu_thread();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("FARSPAN_TEST_CUDA", 12000);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) case code: *name = #code; return CUDA_SUCCESS;
    switch (error) {
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
        NAME(CUDA_ERROR_MISALIGNED_ADDRESS)
        NAME(CUDA_ERROR_LAUNCH_FAILED)
    default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorString(CUresult, const char **text) {
    *text = "(the stand-in has no description)";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER_FOR_DEVICE(0);
    *count = gpu_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_FOR_DEVICE(device);
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, "the stand-in lacks this attribute");
    *value = 7;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ENTER_FOR_DEVICE(device);
    memset(uuid, 'a' + device, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice from, CUdevice to) {
    ENTER_FOR_DEVICE(from);
    REQUIRE(to >= 0 && to < gpu_count() && to != from, "the devices must exist and differ");
    REQUIRE(attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, "the stand-in lacks this attribute");
    *value = link_is("nvlink");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_FOR_DEVICE(device);
    *context = context_of(device);
    (*context)->is_retained = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER_FOR_DEVICE(0);
    bool is_known = false;
    for (auto &known : contexts) is_known |= &known == context && known.is_retained;
    REQUIRE(is_known, "the context has not been retained");
    REQUIRE(depth < 16, "contexts are pushed and not popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    Lock lock(driver_mutex);
    *context = current_context(__func__);
    depth--;
    return CUDA_SUCCESS;
}

// This is how a caller asks whether there is a current context, so having none is no offence.
CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_FOR_DEVICE(0);
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *device = stack[depth - 1]->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    ENTER;
    return synchronize(lock, context);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    static thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "there is no such mode");
    std::swap(*mode, current);
    return CUDA_SUCCESS;
}
