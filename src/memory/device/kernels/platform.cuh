// What the kernels need of the GPU beyond CUDA C++. The tests have a file of this name for the CPU.
#pragma once

template <class T> __device__ T *at(unsigned long long address) {
    return static_cast<T *>(__cvta_global_to_generic(address));
}

__device__ inline float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short round_to_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
