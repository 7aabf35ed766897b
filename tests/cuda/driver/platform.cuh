// CUDA C++ for the CPU: what the kernels' source needs in order to compile with g++.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "driver.h"

#define __device__
#define __global__
#define __grid_constant__

inline struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

// The context of the kernel that is running.
inline CUcontext running;

template <class T> T *at(unsigned long long address) {
    return static_cast<T *>(translate(running, address, sizeof(T), alignof(T)));
}

inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short round_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

// The word is the one that `at` has just given.
template <class T, class Change> T apply_atomically(T *word, Change change) {
    REQUIRE(last_access_has_atomics(), "this memory has no atomics for this GPU");
    T old, changed;
    __atomic_load(word, &old, __ATOMIC_RELAXED);
    do changed = change(old);
    while (!__atomic_compare_exchange(word, &old, &changed, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

#define ATOMIC(name, result) \
    template <class T> T atomic##name##_system(T *word, T value) { \
        return apply_atomically(word, [=]([[maybe_unused]] T old) { return result; }); \
    }
ATOMIC(Add, old + value)
ATOMIC(And, old & value)
ATOMIC(Or, old | value)
ATOMIC(Xor, old ^ value)
ATOMIC(Exch, value)

template <class T> T atomicCAS_system(T *word, T expected, T value) {
    return apply_atomically(word, [=](T old) { return old == expected ? value : old; });
}

// As on a GPU, this one flushes subnormal operands and results to zero.
inline float atomicAdd_system(float *word, float value) {
    auto flush = [](float number) { return std::fpclassify(number) == FP_SUBNORMAL ? std::copysign(0.0f, number) : number; };
    return apply_atomically(word, [=](float old) { return flush(flush(old) + flush(value)); });
}
