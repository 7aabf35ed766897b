/* The driver's calls that the C tests make. Like CUDA's runtime, they load the driver late. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__LINE__, #condition))
#define EACH(index, count) for (int index = 0; index < (count); index++)

static void failed(int line, const char *condition) {
    fprintf(stderr, "line %d: not true: %s\n", line, condition);
    abort();
}

static void *driver;

/* Every parameter of these calls fits an integer register. */
static void call(const char *name, uintptr_t first, uintptr_t second, uintptr_t third) {
    int (*function)(uintptr_t, uintptr_t, uintptr_t);
    CHECK(*(void **)&function = dlsym(driver, name));
    int status = function(first, second, third);
    if (status) fprintf(stderr, "%s: %d\n", name, status);
    CHECK(!status);
}

static int driver_is_loaded(void) { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL; }

static void start_cuda(void) {
    void *context;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_LAZY));
    call("cuInit", 0, 0, 0);
    call("cuDevicePrimaryCtxRetain", (uintptr_t)&context, 0, 0);
    call("cuCtxPushCurrent_v2", (uintptr_t)context, 0, 0);
}

static void *device_malloc(size_t bytes) {
    void *memory;
    call("cuMemAlloc_v2", (uintptr_t)&memory, bytes, 0);
    return memory;
}

static void synchronize(void) { call("cuCtxSynchronize", 0, 0, 0); }

/* The copy may still be under way when the driver's call returns. */
static void upload(void *to, const void *from, size_t bytes) {
    call("cuMemcpyHtoD_v2", (uintptr_t)to, (uintptr_t)from, bytes);
    synchronize();
}

static void download(void *to, const void *from, size_t bytes) {
    call("cuMemcpyDtoH_v2", (uintptr_t)to, (uintptr_t)from, bytes);
}
