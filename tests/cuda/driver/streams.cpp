// Streams and events. Work runs when somebody has asked about it often enough, or else after a delay.
#include <atomic>
#include <set>
#include <thread>
#include <utility>

#include "driver.h"

using namespace std::chrono;

const auto LONGEST_DELAY = 20ms;
const unsigned QUERIES_PER_STEP = 3;
const int GREATEST_PRIORITY = -5;
// A call blocks while its queue is this long.
const size_t QUEUE_DEPTH = 512;

struct CUstream_st {
    CUcontext context;
    int priority = 0, queue = 0;
    // The number in its queue of its last work.
    uint64_t last = 0;
    CUgraph capture = nullptr;
};

struct CUgraph_st {
    std::vector<std::function<bool()>> work;
};

struct CUevent_st {
    CUcontext context;
    Queue *queue = nullptr;
    uint64_t last = 0;
};

static auto &streams = *new std::set<CUstream>;
static auto &events = *new std::set<CUevent>;
static auto &default_streams = *new std::map<CUcontext, CUstream_st>;

static CUstream find(const char *function, CUcontext context, CUstream stream) {
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return &default_streams.try_emplace(context, CUstream_st{context}).first->second;
    if (!streams.count(stream)) refuse(function, "the stream does not exist");
    return stream;
}

static CUstream find_own(const char *function, CUcontext context, CUstream stream) {
    stream = find(function, context, stream);
    if (stream->context != context) refuse(function, "the stream belongs to another context");
    return stream;
}

// Runs the first work of a queue, and returns whether it could. A failed context runs nothing.
static bool step(CUcontext context, Queue &queue) {
    if (context->failure || queue.work.empty()) return false;
    try {
        if (!queue.work.front().run()) return false;
    } catch (Fault fault) {
        context->failure = fault.error;
        return false;
    }
    queue.work.pop_front();
    queue.completed++;
    return true;
}

void start_gpu_thread() {
    std::thread([] {
        for (;; std::this_thread::sleep_for(2ms)) {
            Lock lock(driver_mutex);
            for (int device = 0; device < gpu_count(); device++)
                for (auto &[number, queue] : context_of(device)->queues)
                    while (!queue.work.empty() && steady_clock::now() - queue.work.front().submitted > LONGEST_DELAY &&
                           step(context_of(device), queue)) {}
        }
    }).detach();
}

CUresult synchronize(Lock &lock, CUcontext context, bool only_default_stream) {
    for (CUstream stream : streams)
        REQUIRE(!stream->capture || stream->context != context, "a stream of the context is being captured");
    std::vector<std::pair<Queue *, uint64_t>> goals;
    for (auto &[number, queue] : context->queues)
        if (number == 0 || !only_default_stream) goals.emplace_back(&queue, queue.submitted);
    for (;;) {
        bool is_done = true;
        for (auto [queue, goal] : goals) {
            while (queue->completed < goal && step(context, *queue)) {}
            is_done &= queue->completed >= goal;
        }
        if (is_done || context->failure) return context->failure;
        lock.unlock();
        std::this_thread::sleep_for(50us);
        lock.lock();
    }
}

static CUresult query(CUcontext context, Queue &queue, uint64_t last) {
    if (queue.completed < last && ++queue.queries % QUERIES_PER_STEP == 0) step(context, queue);
    return context->failure ? context->failure : queue.completed < last ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult submit(const char *function, CUcontext context, CUstream stream, std::function<bool()> run) {
    stream = find_own(function, context, stream);
    if (stream->capture) return stream->capture->work.push_back(std::move(run)), CUDA_SUCCESS;
    Queue &queue = context->queues[stream->queue];
    // The caller holds the mutex.
    while (queue.work.size() >= QUEUE_DEPTH && !context->failure)
        if (!step(context, queue)) driver_mutex.unlock(), std::this_thread::sleep_for(50us), driver_mutex.lock();
    queue.work.push_back({std::move(run), steady_clock::now()});
    stream->last = ++queue.submitted;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER;
    REQUIRE(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING, "there are no such flags");
    // A stream that waits for the default one is held up by it, whatever its priority.
    priority = flags == CU_STREAM_NON_BLOCKING ? std::max(GREATEST_PRIORITY, std::min(priority, 0)) : 0;
    static int newest = GREATEST_PRIORITY;
    int queue = getenv("FARSPAN_TEST_GPU_APART") && flags == CU_STREAM_NON_BLOCKING ? --newest : priority;
    streams.insert(*stream = new CUstream_st{context, priority, queue});
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
    ENTER;
    *priority = find_own(__func__, context, stream)->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    ENTER;
    REQUIRE(streams.count(stream) && !stream->capture, "the stream cannot begin a capture");
    stream->capture = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER;
    REQUIRE(streams.count(stream) && stream->capture, "the stream is not being captured");
    *graph = std::exchange(stream->capture, nullptr);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    *executable = reinterpret_cast<CUgraphExec>(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER;
    for (auto &run : reinterpret_cast<CUgraph>(executable)->work) submit(__func__, context, stream, run);
    return CUDA_SUCCESS;
}

// Handles are not reused, so that a stale one is always noticed.
CUresult cuStreamDestroy(CUstream stream) {
    ENTER;
    REQUIRE(streams.erase(stream), "the stream does not exist");
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *found) {
    ENTER;
    *found = find(__func__, context, stream)->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER;
    *status = find_own(__func__, context, stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER;
    stream = find_own(__func__, context, stream);
    REQUIRE(!stream->capture, "the stream is being captured");
    return query(context, context->queues[stream->queue], stream->last);
}

static std::atomic<uint64_t> &word_at(const char *function, CUcontext context, CUdeviceptr address) {
    try {
        return *static_cast<std::atomic<uint64_t> *>(translate(context, address, 8, 8));
    } catch (Fault) {
        refuse(function, "the word is misaligned, or not in memory that the GPU can reach");
    }
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    ENTER;
    REQUIRE(flags <= CU_STREAM_WAIT_VALUE_AND, "not every GPU has these flags");
    word_at(__func__, context, address);
    return submit(__func__, context, stream, [=] {
        uint64_t word = word_at("cuStreamWaitValue64", context, address);
        if (flags == CU_STREAM_WAIT_VALUE_GEQ) return int64_t(word - value) >= 0;
        return flags == CU_STREAM_WAIT_VALUE_EQ ? word == value : (word & value) != 0;
    });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
    ENTER;
    REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT, "without its fence the write may overtake earlier ones");
    word_at(__func__, context, address);
    return submit(__func__, context, stream, [=] { return word_at("cuStreamWriteValue64", context, address) = value, true; });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER;
    REQUIRE(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_DISABLE_TIMING, "the stand-in lacks these flags");
    events.insert(*event = new CUevent_st{context});
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    REQUIRE(events.count(event), "the event does not exist");
    REQUIRE(event->context == context, "the event belongs to another context");
    REQUIRE(!find(__func__, context, stream)->capture, "an event in a capture can never be queried");
    submit(__func__, context, stream, [] { return true; });
    stream = find(__func__, context, stream);
    *event = {context, &context->queues[stream->queue], stream->last};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER;
    REQUIRE(events.count(event), "the event does not exist");
    REQUIRE(event->queue, "the event was never recorded, so it proves nothing");
    return query(event->context, *event->queue, event->last);
}

CUresult cuEventDestroy(CUevent event) {
    ENTER;
    REQUIRE(events.erase(event), "the event does not exist");
    return CUDA_SUCCESS;
}
