// A stand-in for the CUDA driver, for machines without a GPU. It is stricter than the real one:
//
// - Device memory faults when the host touches it, and starts as garbage.
// - Work on a stream runs as late as it may, and a kernel's threads run one by one, backwards.
// - All streams of one priority share a queue, so one that waits holds up the others.
// - Allocating, freeing, mapping and loading wait for all of the context's streams.
// - A kernel's access that is out of bounds or misaligned fails the context for good.
// - A call that the driver's manual forbids, or leaves undefined, aborts with a message.
//
// FARSPAN_TEST_GPUS       how many there are, of 1 GiB each; 1 by default
// FARSPAN_TEST_GPU_LINK   what joins them: nvlink (default), pcie (no atomics) or none
// FARSPAN_TEST_GPU_APART  if set, each stream has a queue of its own, and the newest runs first
// FARSPAN_TEST_CUDA       the driver's version; 12000 by default
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

typedef std::unique_lock<std::mutex> Lock;

struct Work {
    // Returns false while it has to wait.
    std::function<bool()> run;
    std::chrono::steady_clock::time_point submitted;
};

struct Queue {
    std::deque<Work> work;
    uint64_t submitted = 0, completed = 0;
    unsigned queries = 0;
};

struct CUctx_st {
    int device;
    bool is_retained = false;
    CUresult failure = CUDA_SUCCESS;
    // The default stream's is number 0.
    std::map<int, Queue> queues;
};

// Thrown by a kernel's access.
struct Fault {
    CUresult error;
};

// Guards everything.
extern std::mutex &driver_mutex;

[[noreturn]] void refuse(const char *function, const std::string &rule);
#define REQUIRE(condition, rule) ((condition) ? (void)0 : refuse(__func__, rule))

int gpu_count();
bool link_is(const char *kind);
bool is_initialized();
CUcontext context_of(int device);
CUcontext current_context(const char *function);

// Starts a call that needs a current context, which has not failed.
#define ENTER \
    Lock lock(driver_mutex); \
    [[maybe_unused]] CUcontext context = current_context(__func__); \
    if (context->failure) return context->failure

// Waits for the context's work so far, and returns its failure.
CUresult synchronize(Lock &lock, CUcontext context, bool only_default_stream = false);
CUresult submit(const char *function, CUcontext context, CUstream stream, std::function<bool()> run);
void start_gpu_thread();

// Where the CPU finds bytes that a kernel of `context` reaches. It throws a `Fault`.
void *translate(CUcontext context, uint64_t address, size_t bytes, size_t alignment);
// Whether the last address that was translated is in memory with atomics.
bool last_access_has_atomics();
