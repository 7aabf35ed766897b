// The element types and their arithmetic. They give the bits of accumulate/src/rule.rs.
#pragma once

#include <platform.cuh>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The codes of `ElementType` and of `Op`. `REPLACE` is the kernels' own.
enum Element { I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C32, C64 };
enum Op { SUM, PRODUCT, MIN, MAX, AND, OR, XOR, REPLACE };

template <class To, class From> __device__ To bits_as(From from) {
    static_assert(sizeof(To) <= sizeof(From), "a cast takes the first bytes");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The 16-bit floats compute in `float`, and round once.
struct Half {
    u16 bits;
    __device__ float widen() const { return widen_f16(bits); }
    __device__ static Half round(float value) { return {round_to_f16(value)}; }
};

struct Bfloat {
    u16 bits;
    __device__ float widen() const { return bits_as<float>(u32(bits) << 16); }
    __device__ static Bfloat round(float value) {
        u32 bits = bits_as<u32>(value);
        // A GPU's NaN has all its low bits set, so rounding would carry into the sign.
        return {u16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    }
};

template <class T> struct Complex {
    T re, im;
    __device__ Complex operator+(Complex other) const { return {re + other.re, im + other.im}; }
    __device__ Complex operator*(Complex other) const {
        return {re * other.re - im * other.im, re * other.im + im * other.re};
    }
};

template <class T> __device__ T combine_integers(u32 op, T left, T right) {
    switch (op) {
    case SUM: return T(u64(left) + u64(right));
    case PRODUCT: return T(u64(left) * u64(right));
    case MIN: return left < right ? left : right;
    case MAX: return left < right ? right : left;
    case AND: return left & right;
    case OR: return left | right;
    default: return left ^ right;
    }
}

template <class T> __device__ T combine_reals(u32 op, T left, T right) {
    if (op == SUM) return left + right;
    if (op == PRODUCT) return left * right;
    if (left != left || right != right) return left + right;
    bool left_is_less = left == right ? bits_as<i64>(double(left)) < 0 : left < right;
    return left_is_less == (op == MIN) ? left : right;
}

template <class T> __device__ T combine(u32 op, T left, T right) { return combine_integers(op, left, right); }
__device__ inline float combine(u32 op, float left, float right) { return combine_reals(op, left, right); }
__device__ inline double combine(u32 op, double left, double right) { return combine_reals(op, left, right); }
__device__ inline Half combine(u32 op, Half left, Half right) {
    return Half::round(combine(op, left.widen(), right.widen()));
}
__device__ inline Bfloat combine(u32 op, Bfloat left, Bfloat right) {
    return Bfloat::round(combine(op, left.widen(), right.widen()));
}
template <class T> __device__ Complex<T> combine(u32 op, Complex<T> left, Complex<T> right) {
    return op == SUM ? left + right : left * right;
}
