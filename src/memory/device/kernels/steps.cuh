// What a transfer does to each unit of a row. A step reads in `load` and writes in `store`, so that
// a thread can have several loads under way.
#pragma once

#include "elements.cuh"

// `dst += scale * src`, or else `dst ^= src`.
struct Update {
    struct {
        u64 words[2];
    } scale;
    u64 is_xor;
};

struct alignas(16) Quad {
    u32 words[4];
};

template <class T> struct Copy {
    typedef T Value;
    static const u32 BYTES = sizeof(T);
    __device__ static T load(const Update &, u64 src, u64, u64) { return *at<T>(src); }
    __device__ static void store(const Update &, u64 dst, T value) { *at<T>(dst) = value; }
};

template <class T> struct AddInteger : Copy<T> {
    __device__ static void store(const Update &update, u64 dst, T value) {
        if (update.is_xor)
            atomicXor_system(at<T>(dst), value);
        else
            atomicAdd_system(at<T>(dst), bits_as<T>(update.scale) * value);
    }
};

// Replaces a word, which was last seen to be `seen`, by a function of it.
template <class T, class Change> __device__ void change_atomically(u64 address, T seen, Change change) {
    for (T changed; (changed = change(seen)) != seen;) {
        T found = atomicCAS_system(at<T>(address), seen, changed);
        if (found == seen) return;
        seen = found;
    }
}

__device__ inline void add_atomically(u64 dst, double addend) { atomicAdd_system(at<double>(dst), addend); }

// The GPU's own addition flushes subnormal floats to zero. Beside an addend of at least 2^-100 they
// round away, and no sum is one.
__device__ inline void add_atomically(u64 dst, float addend) {
    if (fabsf(addend) >= 0x1p-100f)
        atomicAdd_system(at<float>(dst), addend);
    else
        change_atomically(dst, u32(*at<volatile u32>(dst)), [=](u32 old) { return bits_as<u32>(bits_as<float>(old) + addend); });
}

template <class T> struct AddReal : Copy<T> {
    __device__ static void store(const Update &update, u64 dst, T value) {
        add_atomically(dst, bits_as<T>(update.scale) * value);
    }
};

// A unit is one part of a number, so that neighbouring threads update neighbouring words.
template <class T> struct AddComplex : Copy<T> {
    __device__ static T load(const Update &update, u64 src, u64, u64 column) {
        u64 number = src - (column & 1) * sizeof(T);
        Complex<T> product = bits_as<Complex<T>>(update.scale) * Complex<T>{*at<T>(number), *at<T>(number + sizeof(T))};
        return column & 1 ? product.im : product.re;
    }
    __device__ static void store(const Update &, u64 dst, T addend) { add_atomically(dst, addend); }
};

template <class T> __device__ T updated(const Update &update, T dst, T src) {
    if constexpr (__is_class(T))
        return T::round(dst.widen() + bits_as<T>(update.scale).widen() * src.widen());
    else
        return update.is_xor ? dst ^ src : T(dst + u32(bits_as<T>(update.scale)) * src);
}

// Elements `T` of 1 or 2 bytes, a `Unit` of them at a time. The GPU has no atomic that computes as
// the CPU does, so the aligned 8 bytes around them are swapped. A window's memory is a multiple of
// that size.
template <class T, class Unit> struct AddNarrow {
    struct Value {
        u64 src, seen;
    };
    static const u32 BYTES = sizeof(Unit), BITS = 8 * sizeof(T);
    __device__ static Value load(const Update &, u64 src, u64 dst, u64) {
        return {*at<Unit>(src), *at<volatile u64>(dst & ~7ull)};
    }
    __device__ static void store(const Update &update, u64 dst, Value value) {
        change_atomically(dst & ~7ull, value.seen, [&](u64 word) {
#pragma unroll
            for (u32 bit = 0; bit < 8 * BYTES; bit += BITS) {
                u32 shift = BYTES == 8 ? bit : 8 * (dst & 7);
                T result = updated(update, bits_as<T>(word >> shift), bits_as<T>(value.src >> bit));
                u64 bits = 0;
                memcpy(&bits, &result, sizeof result);
                word = (word & ~(((1ull << BITS) - 1) << shift)) | bits << shift;
            }
            return word;
        });
    }
};

// The numbers are those of `Step` in mod.rs.
#define STEPS(EACH) \
    EACH(0, Copy<u8>) \
    EACH(1, Copy<u16>) \
    EACH(2, Copy<u32>) \
    EACH(3, Copy<u64>) \
    EACH(4, Copy<Quad>) \
    EACH(5, AddInteger<u32>) \
    EACH(6, AddInteger<u64>) \
    EACH(7, AddReal<float>) \
    EACH(8, AddReal<double>) \
    EACH(9, AddComplex<float>) \
    EACH(10, AddComplex<double>) \
    EACH(11, AddNarrow<u8, u8>) \
    EACH(12, AddNarrow<u16, u16>) \
    EACH(13, AddNarrow<Half, u16>) \
    EACH(14, AddNarrow<Bfloat, u16>) \
    EACH(15, AddNarrow<u8, u64>) \
    EACH(16, AddNarrow<u16, u64>) \
    EACH(17, AddNarrow<Half, u64>) \
    EACH(18, AddNarrow<Bfloat, u64>)
