// Modules and launches. A kernel is the library's own source, compiled for the CPU.
#include <algorithm>
#include <cfenv>
#include <memory>
#include <set>

#include <kernels.cu>

struct CUmod_st {
    CUcontext context;
    std::string ptx;
};

struct CUfunc_st {
    CUcontext context;
    // Copies the parameters, and returns what each thread runs.
    std::function<void()> (*bind)(void *);
};

template <class Parameters, void KERNEL_FUNCTION(Parameters)> static std::function<void()> bind(void *given) {
    return [copy = *static_cast<Parameters *>(given)] { KERNEL_FUNCTION(copy); };
}

// The tests' own kernel. Its PTX is a `trap`.
static void fail(u64) { throw Fault{CUDA_ERROR_LAUNCH_FAILED}; }

static const struct {
    const char *name;
    size_t parameter_bytes;
    std::function<void()> (*bind)(void *);
} KERNELS[] = {
#define ENTRY(name, Parameters) {#name, sizeof(Parameters), bind<Parameters, name>},
#define ROWS_ENTRY(number, ...) ENTRY(rows_##number, Rows)
    STEPS(ROWS_ENTRY) ENTRY(pieces, Pieces) ENTRY(atomic, Atomic) ENTRY(fold, Fold) ENTRY(fail, u64)};

static auto &functions = *new std::set<CUfunction>;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    *module = new CUmod_st{context, static_cast<const char *>(image)};
    REQUIRE((*module)->ptx.find(".target sm_70") != std::string::npos, "the image is no PTX for this GPU");
    return synchronize(lock, context);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER;
    REQUIRE(module->context == context, "the module belongs to another context");
    for (auto &kernel : KERNELS) {
        if (strcmp(kernel.name, name)) continue;
        REQUIRE(kernel.parameter_bytes <= 4096, "a kernel's parameters have at most 4 KiB");
        std::string declaration = name + ("_param_0[" + std::to_string(kernel.parameter_bytes)) + "]";
        REQUIRE(module->ptx.find(declaration) != std::string::npos, "the PTX lacks " + declaration);
        functions.insert(*function = new CUfunc_st{context, kernel.bind});
        return synchronize(lock, context);
    }
    refuse(__func__, "there is no such kernel");
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void **parameters, void **extra) {
    ENTER;
    REQUIRE(functions.count(function) && function->context == context, "the function is not of this context");
    REQUIRE(blocks >= 1 && blocks < 1u << 31 && threads >= 1 && threads <= 1024, "the grid or block has a bad size");
    REQUIRE(parameters && !extra, "the parameters are given in exactly one way");
    REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes, "the stand-in has only flat grids");
    return submit(__func__, context, stream, [=, thread = function->bind(parameters[0])] {
        // A GPU knows nothing of the floating-point mode of the thread that happens to run this.
        struct DefaultMode {
            fenv_t saved;
            DefaultMode() { fegetenv(&saved), fesetenv(FE_DFL_ENV); }
            ~DefaultMode() { fesetenv(&saved); }
        } mode;
        running = context, gridDim.x = blocks, blockDim.x = threads;
        for (blockIdx.x = blocks; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) thread();
        return true;
    });
}
