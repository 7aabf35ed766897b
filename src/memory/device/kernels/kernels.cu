// farspan's kernels. Each takes one struct, which has a twin in mod.rs. No kernel waits for another,
// and no thread for another. After a change, run `scripts/gpu-kernels`.
#include "steps.cuh"

#define KERNEL(name, Parameters) extern "C" __global__ void name(const __grid_constant__ Parameters p)

__device__ inline u64 thread_number() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline u64 thread_count() { return u64(gridDim.x) * blockDim.x; }

// The units that a thread of a strided kernel moves.
const u32 UNROLL = 4;

// The units `first..end` of the packed form of a strided transfer. Each row is cut into `segments`,
// and `1 << lane_bits` neighbouring threads share a segment.
struct Rows {
    Update update;
    u64 src, dst, row_units, first, end;
    u64 segments, first_segment, end_segment, lane_bits, levels;
    struct {
        u64 count, src_stride, dst_stride;
    } level[12];
};

template <class Step> __device__ void move_rows(const Rows &p) {
    u32 lane_bits = p.lane_bits, lane = threadIdx.x & ((1 << lane_bits) - 1);
#pragma unroll 1
    for (u64 segment = p.first_segment + (thread_number() >> lane_bits); segment < p.end_segment;
         segment += thread_count() >> lane_bits) {
        u64 row = p.segments == 1 ? segment : segment / p.segments;
        u64 column = ((segment - row * p.segments) * UNROLL << lane_bits) + lane;
        u64 position = row * p.row_units + column;
        u64 src = p.src + column * Step::BYTES, dst = p.dst + column * Step::BYTES;
#pragma unroll 1
        for (u32 level = 0; level < p.levels; level++) {
            u64 outer = level + 1 == p.levels ? 0 : row / p.level[level].count;
            u64 index = row - outer * p.level[level].count;
            src += index * p.level[level].src_stride;
            dst += index * p.level[level].dst_stride;
            row = outer;
        }
        typename Step::Value values[UNROLL];
        bool is_inside[UNROLL];
#pragma unroll
        for (u32 turn = 0; turn < UNROLL; turn++) {
            u32 ahead = turn << lane_bits, offset = ahead * Step::BYTES;
            is_inside[turn] = column + ahead < p.row_units && position + ahead - p.first < p.end - p.first;
            if (is_inside[turn]) values[turn] = Step::load(p.update, src + offset, dst + offset, column + ahead);
        }
#pragma unroll
        for (u32 turn = 0; turn < UNROLL; turn++)
            if (is_inside[turn]) Step::store(p.update, dst + (turn << lane_bits) * Step::BYTES, values[turn]);
    }
}

#define ROWS_KERNEL(number, ...) KERNEL(rows_##number, Rows) { move_rows<__VA_ARGS__>(p); }
STEPS(ROWS_KERNEL)

// Pieces at listed addresses. The list fills the 4 KiB that a kernel's parameters may have.
struct Pieces {
    Update update;
    u64 step, piece_units, count, in_order;
    struct {
        u64 src, dst;
    } piece[248];
};

template <class Step> __device__ void move_pieces(const Pieces &p) {
    // To keep the order, every thread visits every piece, and takes the addresses that are its own.
    u64 rounds = p.in_order ? p.count : 1, units = p.in_order ? p.piece_units : p.count * p.piece_units;
#pragma unroll 1
    for (u64 round = 0; round < rounds; round++) {
        u64 skew = p.in_order ? p.piece[round].dst / Step::BYTES : 0;
#pragma unroll 1
        for (u64 unit = (thread_number() - skew) & (thread_count() - 1); unit < units; unit += thread_count()) {
            u64 piece = unit / p.piece_units, column = unit - piece * p.piece_units;
            u64 src = p.piece[round + piece].src + column * Step::BYTES;
            u64 dst = p.piece[round + piece].dst + column * Step::BYTES;
            Step::store(p.update, dst, Step::load(p.update, src, dst, column));
        }
    }
}

// The number of threads is a power of two.
KERNEL(pieces, Pieces) {
#define PIECES_CASE(number, ...) case number: return move_pieces<__VA_ARGS__>(p);
    switch (p.step) { STEPS(PIECES_CASE) }
}

// `kind` is an `AtomicKind`. The word's previous value goes to `previous`, unless that is 0.
struct Atomic {
    u64 word, previous, kind, is_wide, operand, expected;
};

template <class T> __device__ T apply_atomic(const Atomic &p) {
    T *word = at<T>(p.word), operand = p.operand;
    switch (p.kind) {
    case 0: return *at<volatile T>(p.word);
    case 1:
        if (p.previous) return atomicExch_system(word, operand);
        // A plain store also works between GPUs that have no atomics on each other's memory.
        *at<volatile T>(p.word) = operand;
        return 0;
    case 2: return atomicCAS_system(word, T(p.expected), operand);
    case 3: return atomicAdd_system(word, operand);
    case 4: return atomicAnd_system(word, operand);
    case 5: return atomicOr_system(word, operand);
    default: return atomicXor_system(word, operand);
    }
}

// One thread.
KERNEL(atomic, Atomic) {
    __threadfence_system();
    u64 previous = p.is_wide ? apply_atomic<u64>(p) : apply_atomic<u32>(p);
    if (p.previous) *at<u64>(p.previous) = previous;
}

// For each of `entries`, combines blocks of `src` into one block of `dst`, in order. Entry `n` has
// the block `targets[n]`, and takes those from `sources[starts[n]]` up to `sources[starts[n + 1]]`.
// A list at address 0 counts up from 0.
struct Fold {
    u64 src, dst, entries, block, element, op, targets, starts, sources;
};

__device__ inline u64 listed(u64 list, u64 index) { return list ? *at<u64>(list + 8 * index) : index; }

template <class T> __device__ void fold_elements(const Fold &p) {
#pragma unroll 1
    for (u64 thread = thread_number(); thread < p.entries * p.block; thread += thread_count()) {
        u64 entry = thread / p.block, inside = thread - entry * p.block;
        T *dst = at<T>(p.dst + (listed(p.targets, entry) * p.block + inside) * sizeof(T));
        T value = *dst;
#pragma unroll 1
        for (u64 next = listed(p.starts, entry), end = listed(p.starts, entry + 1); next < end; next++) {
            T arriving = *at<T>(p.src + (listed(p.sources, next) * p.block + inside) * sizeof(T));
            value = p.op == REPLACE ? arriving : combine(p.op, value, arriving);
        }
        *dst = value;
    }
}

KERNEL(fold, Fold) {
    switch (p.element) {
    case I8: return fold_elements<signed char>(p);
    case I16: return fold_elements<short>(p);
    case I32: return fold_elements<int>(p);
    case I64: return fold_elements<i64>(p);
    case U8: return fold_elements<u8>(p);
    case U16: return fold_elements<u16>(p);
    case U32: return fold_elements<u32>(p);
    case U64: return fold_elements<u64>(p);
    case F16: return fold_elements<Half>(p);
    case BF16: return fold_elements<Bfloat>(p);
    case F32: return fold_elements<float>(p);
    case F64: return fold_elements<double>(p);
    case C32: return fold_elements<Complex<float>>(p);
    case C64: return fold_elements<Complex<double>>(p);
    }
}
