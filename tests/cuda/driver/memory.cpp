// Device memory, pinned memory and IPC. A device address is reserved and inaccessible. Its bytes are
// in a file that is mapped elsewhere, and that an importer opens through /proc.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "driver.h"

const size_t CAPACITY = 1 << 30, PAGE = 4096, IPC_BLOCK = 2 << 20;

// The first page of a file.
struct Header {
    std::atomic<int> importers;
    std::atomic<bool> is_freed;
    uint64_t serial;
};

struct Handle {
    pid_t process;
    int file, device;
    size_t bytes;
    uint64_t serial;
};

enum Kind { OWN, IMPORTED, PINNED, MANAGED };

struct Allocation {
    Kind kind;
    // Null for memory that every context reaches.
    CUcontext context;
    uint64_t start;
    char *data;
    Handle handle;
    Header *header() const { return reinterpret_cast<Header *>(data - PAGE); }
};

static auto &allocations = *new std::map<uint64_t, Allocation>;
static Allocation *recent[2], *last;

static Allocation *find(uint64_t address) {
    auto holds = [&](Allocation *it) { return it && address - it->start < it->handle.bytes; };
    for (Allocation *it : recent)
        if (holds(it)) return it;
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin() || !holds(&(--next)->second)) return nullptr;
    recent[1] = recent[0];
    return recent[0] = &next->second;
}

void *translate(CUcontext context, uint64_t address, size_t bytes, size_t alignment) {
    last = find(address);
    if (!last || bytes > last->start + last->handle.bytes - address || (last->context && last->context != context))
        throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS};
    if (address % alignment) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS};
    return last->data + (address - last->start);
}

bool last_access_has_atomics() {
    return last->kind != PINNED && (last->handle.device == last->context->device || link_is("nvlink"));
}

// Addresses are not reused, so that a stale one always faults.
static Allocation &add(Kind kind, CUcontext context, Handle handle, int file) {
    void *reserved = mmap(nullptr, handle.bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    void *mapped = mmap(nullptr, PAGE + handle.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(reserved != MAP_FAILED && mapped != MAP_FAILED, "the stand-in cannot map memory");
    // The manual promises no more alignment than this.
    uint64_t start = reinterpret_cast<uint64_t>(reserved) + 256;
    return allocations[start] = {kind, context, start, static_cast<char *>(mapped) + PAGE, handle};
}

static Allocation &starting_at(const char *function, CUcontext context, uint64_t address, Kind kind) {
    Allocation *found = find(address);
    if (!found || found->start != address || found->kind != kind) refuse(function, "no such allocation starts there");
    if (found->context != context) refuse(function, "the allocation belongs to another context");
    return *found;
}

static void remove(Allocation &allocation) {
    munmap(allocation.header(), PAGE + allocation.handle.bytes);
    recent[0] = recent[1] = nullptr;
    allocations.erase(uint64_t(allocation.start));
}

static size_t free_bytes(CUcontext context) {
    size_t free = CAPACITY;
    for (auto &[start, it] : allocations) free -= it.kind == OWN && it.context == context ? it.handle.bytes : 0;
    return free;
}

#define ENTER_AND_SYNCHRONIZE \
    ENTER; \
    if (synchronize(lock, context)) return context->failure

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    ENTER;
    *free = free_bytes(context), *total = CAPACITY;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER_AND_SYNCHRONIZE;
    static uint64_t serial;
    REQUIRE(bytes != 0, "the size is 0");
    if (bytes > free_bytes(context)) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = memfd_create("device", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, PAGE + bytes) == 0, "the stand-in cannot make a file");
    Allocation &made = add(OWN, context, {getpid(), file, context->device, bytes, ++serial}, file);
    made.header()->serial = serial;
    memset(made.data, 0xa5, bytes);
    *address = made.start;
    return CUDA_SUCCESS;
}

// The manual does not promise that this waits for the work that uses the memory, only that it may.
// So it frees first, and waits then.
CUresult cuMemFree(CUdeviceptr address) {
    ENTER;
    Allocation &allocation = starting_at(__func__, context, address, OWN);
    allocation.header()->is_freed = true;
    REQUIRE(allocation.header()->importers == 0, "another process has not closed its IPC mapping");
    close(allocation.handle.file);
    remove(allocation);
    return synchronize(lock, context);
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
    ENTER_AND_SYNCHRONIZE;
    REQUIRE(flags <= (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), "the stand-in lacks these flags");
    *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(*address != MAP_FAILED, "the stand-in cannot map memory");
    memset(*address, 0xa5, bytes);
    uint64_t start = reinterpret_cast<uint64_t>(*address);
    CUcontext reached_by = flags & CU_MEMHOSTALLOC_PORTABLE ? nullptr : context;
    allocations[start] = {PINNED, reached_by, start, static_cast<char *>(*address), {0, 0, context->device, bytes, 0}};
    return CUDA_SUCCESS;
}

// For the tests alone.
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned) {
    CUresult status = cuMemHostAlloc(reinterpret_cast<void **>(address), bytes, CU_MEMHOSTALLOC_PORTABLE);
    Lock lock(driver_mutex);
    if (status == CUDA_SUCCESS) allocations[*address].kind = MANAGED;
    return status;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    ENTER;
    return submit(__func__, context, stream, [=] { return memset(translate(context, address, bytes, 1), value, bytes), true; });
}

// The library does not use these three. They are for the tests' own copies.
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    ENTER;
    return submit(__func__, context, stream, [=] {
        return memcpy(translate(context, to, bytes, 1), translate(context, from, bytes, 1), bytes), true;
    });
}

// It returns once it has read its source, and not once the data is in place.
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    ENTER;
    return submit(__func__, context, nullptr, [=, copy = std::string(static_cast<const char *>(from), bytes)] {
        return memcpy(translate(context, to, bytes, 1), copy.data(), bytes), true;
    });
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    ENTER;
    submit(__func__, context, nullptr, [=] { return memcpy(to, translate(context, from, bytes, 1), bytes), true; });
    return synchronize(lock, context, true);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER;
    Allocation &allocation = starting_at(__func__, context, address, OWN);
    REQUIRE(allocation.handle.bytes % IPC_BLOCK == 0, "the handle could expose other allocations of a 2 MiB block");
    *handle = {};
    memcpy(handle, &allocation.handle, sizeof(Handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle opaque, unsigned flags) {
    ENTER_AND_SYNCHRONIZE;
    Handle handle;
    memcpy(&handle, &opaque, sizeof handle);
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    REQUIRE(handle.process != getpid(), "a process cannot open its own handle");
    for (auto &[start, it] : allocations)
        REQUIRE(it.handle.process != handle.process || it.handle.serial != handle.serial, "the handle is open already");
    if (handle.device != context->device && link_is("none")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    std::string path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    REQUIRE(file >= 0, "the memory has been freed");
    Allocation &made = add(IMPORTED, context, handle, file);
    close(file);
    made.header()->importers++;
    REQUIRE(made.header()->serial == handle.serial && !made.header()->is_freed, "the memory has been freed");
    *address = made.start;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER;
    Allocation &allocation = starting_at(__func__, context, address, IMPORTED);
    allocation.header()->importers--;
    remove(allocation);
    return synchronize(lock, context);
}

// It needs no context, and gives zeros for an address that CUDA does not know.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **results, CUdeviceptr address) {
    Lock lock(driver_mutex);
    if (!is_initialized()) return CUDA_ERROR_NOT_INITIALIZED;
    for (int device = 0; device < gpu_count(); device++)
        if (context_of(device)->failure) return context_of(device)->failure;
    Allocation unknown = {}, *found = find(address), &it = found ? *found : unknown;
    for (unsigned at = 0; at < count; at++) {
        auto give = [&](auto value) { memcpy(results[at], &value, sizeof value); };
        switch (attributes[at]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: give(!found ? CUmemorytype(0) : it.kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(found ? it.handle.device : -2); break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(it.start); break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(it.handle.bytes); break;
        case CU_POINTER_ATTRIBUTE_CONTEXT: give(it.context); break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: give(it.kind == MANAGED); break;
        default: refuse(__func__, "the stand-in lacks this attribute");
        }
    }
    return CUDA_SUCCESS;
}
