//! Times each kernel beside a plain loop that does the same work, and prints the ratio.
//!
//! The plain loops are given what the kernels are denied: a row length known when compiling,
//! and operands that cannot alias. They use the CPU's most capable instruction set.
//! `cargo bench -p farspan-accumulate -- WORD` runs the cases whose names contain `WORD`.

use std::hint::black_box;
use std::slice;
use std::sync::atomic::{Ordering, compiler_fence};
use std::time::{Duration, Instant};

use farspan_accumulate::{
    Complex32, Complex64, Element, Op, Reduction, Update, bf16, f16, instruction_set,
};
use farspan_strided::{Block, Places, Vector};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const BUFFER_BYTES: usize = 65 * MIB;

/// Nanoseconds a call, over `calls` calls of `work` compiled for the kernels' instruction set.
fn time(calls: u32, work: &impl Fn()) -> f64 {
    macro_rules! timer {
        ($name:ident $(, $features:literal)?) => {
            $(#[target_feature(enable = $features)])?
            fn $name(calls: u32, work: &impl Fn()) -> f64 {
                let start = Instant::now();
                for _ in 0..calls {
                    work();
                    black_box(());
                }
                start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
            }
        };
    }
    timer!(portable);
    #[cfg(target_arch = "x86_64")]
    {
        timer!(avx2, "avx2,f16c");
        timer!(avx512, "avx512f,avx512bw,avx512dq,avx512vl");
        match instruction_set() {
            // SAFETY: the crate found these AVX-512 features.
            "avx512" => return unsafe { avx512(calls, work) },
            // SAFETY: the crate found AVX2 and F16C.
            "avx2" => return unsafe { avx2(calls, work) },
            _ => {}
        }
    }
    portable(calls, work)
}

/// Prints the best of several alternating batches of each side.
fn compare(name: &str, kernel: impl Fn(), plain: impl Fn()) {
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    if filter.is_some_and(|word| !name.contains(&word)) {
        return;
    }
    let mut calls = 1;
    while time(calls, &kernel) * f64::from(calls) < Duration::from_millis(1).as_nanos() as f64 {
        calls *= 2;
    }
    let (mut ours, mut theirs) = (f64::MAX, f64::MAX);
    for _ in 0..11 {
        ours = ours.min(time(calls, &kernel));
        theirs = theirs.min(time(calls, &plain));
    }
    println!("{name:<34}{ours:>12.1}{theirs:>12.1}{:>8.2}", ours / theirs);
}

#[inline(always)]
fn plain_row<T: Copy>(src: &[T], dst: &mut [T], rule: impl Fn(T, T) -> T) {
    for (dst, &src) in dst.iter_mut().zip(src) {
        *dst = rule(*dst, src);
    }
}

/// Two distinct zeroed buffers that hold every case, so that all values stay zero.
#[derive(Clone, Copy)]
struct Buffers {
    src: *const u8,
    dst: *mut u8,
}

impl Buffers {
    /// Each side starts the given number of bytes into a page.
    fn new(src_offset: usize, dst_offset: usize) -> Self {
        let buffer = |offset| {
            let bytes = black_box(vec![1_u8; BUFFER_BYTES]).leak();
            bytes.fill(0);
            let page = bytes.as_ptr().align_offset(4 * KIB);
            bytes[page + offset..].as_mut_ptr()
        };
        Self {
            src: buffer(src_offset),
            dst: buffer(dst_offset),
        }
    }

    #[inline(always)]
    fn plain<T: Element>(self, from: usize, to: usize, bytes: usize, rule: impl Fn(T, T) -> T) {
        let count = bytes / size_of::<T>();
        // SAFETY: every case is aligned and fits in the buffers, which nothing else borrows.
        unsafe {
            let src = slice::from_raw_parts(self.src.add(from).cast(), count);
            plain_row(
                src,
                slice::from_raw_parts_mut(self.dst.add(to).cast(), count),
                rule,
            );
        }
    }

    /// Loading each line before storing it stands in for C's `restrict`, which inlining loses.
    #[inline(always)]
    fn plain_fixed<const N: usize>(self, from: usize, to: usize, scale: f64) {
        // SAFETY: as in `plain`.
        let (src, dst): (&[f64; N], &mut [f64; N]) =
            unsafe { (&*self.src.add(from).cast(), &mut *self.dst.add(to).cast()) };
        for first in (0..N).step_by(8) {
            let count = (N - first).min(8);
            let mut line = [0.0; 8];
            for lane in 0..count {
                line[lane] = dst[first + lane] + scale * src[first + lane];
            }
            dst[first..first + count].copy_from_slice(&line[..count]);
            // Or the compiler vectorizes across lines with gathers, and flatters the kernels.
            compiler_fence(Ordering::Release);
        }
    }

    /// A new update and one call for each element, as a stream of small accumulates makes.
    fn singles(self) {
        let scale = black_box(0.5);
        let each = |work: &dyn Fn(usize)| (0..1000).for_each(|index| work(index * 8));
        compare(
            "add f64 1000 calls of 8 B",
            || {
                // SAFETY: every case fits in the buffers.
                each(black_box(&|at| unsafe {
                    Update::add(scale).apply(self.src.add(at), self.dst.add(at), 8);
                }));
            },
            || each(black_box(&|at| self.plain_fixed::<1>(at, at, scale))),
        );
    }

    fn contiguous<T: Element>(
        self,
        name: &str,
        bytes: usize,
        scale: T,
        axpy: impl Fn(T, T, T) -> T,
    ) {
        let (bytes, scale) = black_box((bytes, scale));
        compare(
            &format!("add {} {name}", T::TYPE),
            // SAFETY: every case fits in the buffers.
            || unsafe { Update::add(scale).apply(self.src, self.dst, bytes) },
            #[inline(always)]
            || self.plain(0, 0, bytes, |dst, src| axpy(dst, scale, src)),
        );
    }

    /// Packed source rows of `N` doubles go to a block of strided rows at each of `starts`.
    fn strided<const N: usize>(self, name: &str, rows: usize, stride: usize, starts: &[usize]) {
        let (rows, stride, scale) = black_box((rows, stride, 0.5));
        let kernel = || {
            let update = Update::add(scale);
            for (index, &start) in starts.iter().enumerate() {
                let block = Block {
                    src_offset: (index * rows * N * 8) as isize,
                    dst_offset: start as isize,
                    row_bytes: N * 8,
                    rows,
                    src_stride: (N * 8) as isize,
                    dst_stride: stride as isize,
                };
                // SAFETY: every case fits in the buffers.
                unsafe { update.apply_block(&block, self.src, self.dst) };
            }
        };
        compare(
            &format!("add f64 {name}"),
            kernel,
            #[inline(always)]
            || {
                // Copies stay in registers across the fences.
                let (buffers, rows, stride, scale) = (self, rows, stride, scale);
                for (index, &start) in starts.iter().enumerate() {
                    for row in 0..rows {
                        let (from, to) = ((index * rows + row) * N * 8, start + row * stride);
                        buffers.plain_fixed::<N>(from, to, scale);
                    }
                }
            },
        );
    }

    fn scattered(self) {
        let scale = black_box(0.5);
        let indices: Vec<usize> = (0..1024).map(|piece| piece * 40503 % (MIB / 8)).collect();
        let places = Places::Listed {
            indices: &indices,
            origin: 0,
            unit: 8,
        };
        let vector = Vector::new(8, indices.len(), Places::Packed, places).unwrap();
        compare(
            "add f64 1024 scattered",
            // SAFETY: every case fits in the buffers.
            || unsafe { Update::add(scale).apply_vector(&vector, self.src, self.dst) },
            #[inline(always)]
            || {
                let (buffers, scale) = (self, scale);
                for (piece, index) in indices.iter().enumerate() {
                    buffers.plain(piece * 8, index * 8, 8, |dst: f64, src| dst + scale * src);
                }
            },
        );
    }

    fn reduce<T: Element>(self, op: Op, rule: impl Fn(T, T) -> T + Copy) {
        let (reduction, bytes) = (Reduction::new(op, T::TYPE).unwrap(), black_box(32 * KIB));
        compare(
            &format!("{op} {} 32 KiB", T::TYPE),
            // SAFETY: every case fits in the buffers.
            || unsafe { reduction.combine(self.dst, self.src, self.dst, bytes) },
            #[inline(always)]
            || self.plain(0, 0, bytes, rule),
        );
    }

    fn shapes(self) {
        let sizes = [
            ("8 B", 8),
            ("4 KiB", 4 * KIB),
            ("64 KiB", 64 * KIB),
            ("1 MiB", MIB),
            ("64 MiB", 64 * MIB),
        ];
        for (name, bytes) in sizes {
            self.contiguous(name, bytes, 0.5_f64, axpy);
        }
        self.contiguous("64 KiB", 64 * KIB, Complex64::new(0.5, 2.0), axpy);
        self.strided::<1>("4096 rows of 8 B", 4096, 64, &[0]);
        self.strided::<3>("1024 rows of 24 B", 1024, 256, &[0]);
        self.strided::<8>("1024 rows of 64 B", 1024, 256, &[0]);
        self.strided::<25>("128 rows of 200 B", 128, 400, &[0]);
        self.strided::<64>("64 rows of 512 B", 64, 8 * KIB + 64, &[0]);
        self.strided::<128>("128 rows of 1 KiB", 128, 2 * KIB, &[0]);
        let tile: Vec<_> = (0..256)
            .map(|block| (block / 16 * 256 + block % 16 * 8) * KIB)
            .collect();
        self.strided::<16>("16^4 tile of 32^4", 16, 256, &tile);
        self.scattered();
        self.singles();
    }

    fn types(self) {
        let (name, bytes) = ("16 KiB", 16 * KIB);
        self.contiguous(name, bytes, 3_i8, axpy);
        self.contiguous(name, bytes, 3_i16, axpy);
        self.contiguous(name, bytes, 3_i32, axpy);
        self.contiguous(name, bytes, 3_i64, axpy);
        self.contiguous(name, bytes, f16::ONE, axpy);
        self.contiguous(name, bytes, bf16::ONE, axpy);
        self.contiguous(name, bytes, 0.5_f32, axpy);
        self.contiguous(name, bytes, Complex32::new(0.5, 2.0), axpy);
        self.contiguous(name, bytes, Complex64::new(0.5, 2.0), axpy);
        self.reduce(Op::Sum, |left: f64, right| left + right);
        self.reduce(Op::Sum, |left: f16, right| left + right);
        self.reduce(Op::Product, |left: Complex64, right| left * right);
        self.reduce(Op::Max, f64::max);
        self.reduce(Op::Min, f32::min);
        self.reduce(Op::Min, i32::min);
        self.reduce(Op::Xor, |left: u64, right| left ^ right);
    }
}

#[inline(always)]
fn axpy<T: std::ops::Add<Output = T> + std::ops::Mul<Output = T>>(dst: T, scale: T, src: T) -> T {
    dst + scale * src
}

fn main() {
    println!(
        "{:<34}{:>12}{:>12}{:>8}",
        instruction_set(),
        "kernel ns",
        "plain ns",
        "ratio"
    );
    println!("-- both sides start on a cache line");
    let aligned = Buffers::new(0, 0);
    aligned.shapes();
    aligned.types();
    println!("-- both sides start 16 bytes into one, as large blocks from malloc do");
    Buffers::new(16, 16).shapes();
}
