//! Times the kernels against plain loops, in alternating batches of one run.
//!
//! `cargo bench -p farspan-strided [-- PART_OF_A_NAME]`. A kernel's time includes making its plan.
//! A plain loop knows its row length when compiled, and uses AVX-512 where there is any.

use std::hint::black_box;
use std::time::{Duration, Instant};

use farspan_strided::{Layout, Level, Places, Plan, Vector, copy, copy_vector, pack};

const KIB: usize = 1024;
const MIB: usize = KIB * KIB;
const BUFFER_BYTES: usize = 64 * MIB;
const BATCHES: usize = 15;
const BATCH: Duration = Duration::from_micros(400);

fn time_batch(reps: u32, operation: &mut impl FnMut()) -> Duration {
    let start = Instant::now();
    (0..reps).for_each(|_| operation());
    start.elapsed()
}

/// A function that times a batch of `operation`, in nanoseconds for each call.
fn sampler(mut operation: impl FnMut()) -> impl FnMut() -> f64 {
    operation();
    let mut reps = 1;
    while time_batch(reps, &mut operation) < BATCH {
        reps *= 2;
    }
    move || time_batch(reps, &mut operation).as_secs_f64() * 1e9 / f64::from(reps)
}

fn median(mut samples: [f64; BATCHES]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[BATCHES / 2]
}

/// Compiles `plain` as a build for this processor would.
#[inline(always)]
fn natively(plain: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        #[target_feature(enable = "avx512f")]
        fn wide(plain: impl FnOnce()) {
            plain();
        }
        // SAFETY: the feature was detected.
        return unsafe { wide(plain) };
    }
    plain();
}

struct Bench {
    filter: String,
    near: *mut u8,
    far: *mut u8,
}

impl Bench {
    fn time(&self, name: &str, operation: impl FnMut()) {
        if name.contains(&self.filter) {
            let mut sample = sampler(operation);
            println!(
                "{name:40}{:12.1}",
                median(std::array::from_fn(|_| sample()))
            );
        }
    }

    fn compare(&self, name: &str, kernel: impl FnMut(), plain: impl FnMut()) {
        if name.contains(&self.filter) {
            let (mut kernel, mut plain) = (sampler(kernel), sampler(plain));
            let pairs: [_; BATCHES] = std::array::from_fn(|_| (kernel(), plain()));
            let (kernel, plain) = (median(pairs.map(|p| p.0)), median(pairs.map(|p| p.1)));
            println!("{name:40}{kernel:12.1}{plain:12.1}{:8.2}", kernel / plain);
        }
    }

    /// Rows of `ROW` bytes, packed on the near side and with these counts and strides on the far.
    fn shape<const ROW: usize>(&self, name: &str, dims: &[(usize, isize)]) {
        let mut packed = ROW;
        let puts: [Level; 3] = std::array::from_fn(|level| {
            let (count, dst_stride) = dims.get(level).copied().unwrap_or((1, 0));
            let src_stride = packed as isize;
            packed *= count;
            Level {
                count,
                src_stride,
                dst_stride,
            }
        });
        let gets = puts.map(|l| Level {
            src_stride: l.dst_stride,
            dst_stride: l.src_stride,
            ..l
        });
        let plan = |levels: &[Level; 3]| {
            Plan::new(
                black_box(ROW),
                black_box(&levels[..dims.len()]).iter().copied(),
            )
            .unwrap()
        };
        let Self { near, far, .. } = *self;
        // SAFETY: every shape fits in the buffers, which are distinct.
        unsafe {
            let plain_put = || plain::<ROW>(&puts, near, far);
            let plain_get = || plain::<ROW>(&gets, far, near);
            self.compare(
                &format!("put {name}"),
                || copy(&plan(&puts), near, far),
                plain_put,
            );
            self.compare(
                &format!("get {name}"),
                || copy(&plan(&gets), far, near),
                plain_get,
            );
            let in_chunks = || {
                let plan = plan(&gets);
                for start in (0..packed).step_by(20_000) {
                    pack(
                        &plan,
                        start..packed.min(start + 20_000),
                        far,
                        near.add(start),
                    );
                }
            };
            if !dims.is_empty() {
                self.compare(&format!("pack in chunks {name}"), in_chunks, plain_get);
            }
        }
    }

    fn scatter(&self) {
        let Self { near, far, .. } = *self;
        let indices: Vec<_> = (0..KIB).map(|i| i * 40503 % (64 * KIB)).collect();
        let listed = Places::Listed {
            indices: &indices,
            origin: 0,
            unit: 8,
        };
        let vector = Vector::new(8, KIB, Places::Packed, listed).unwrap();
        // SAFETY: the indices fit in the buffers, which are aligned.
        unsafe {
            let plain = || {
                for (piece, &index) in black_box(&indices).iter().enumerate() {
                    *far.cast::<u64>().add(index) = *near.cast::<u64>().add(piece);
                }
            };
            self.compare(
                "scatter 8 B x 1024",
                || copy_vector(&vector, near, far),
                plain,
            );
        }
        self.time("check 1024 places", || {
            drop(black_box(vector.check_dst(BUFFER_BYTES)))
        });
    }

    fn planning(&self) {
        let tile = Layout::new(0, [64, 64], [1024, 1]).unwrap();
        let level = Level {
            count: 64,
            src_stride: 512,
            dst_stride: 8192,
        };
        let levels = [level; 3];
        self.time("Layout::new, 2 dims", || {
            black_box(&Layout::new(0, black_box([64, 64]), black_box([1024, 1])).unwrap());
        });
        for depth in [0, 1, 3] {
            self.time(&format!("Plan::new, {depth} levels"), || {
                let levels = black_box(&levels[..depth]).iter().copied();
                black_box(&Plan::new(black_box(512), levels).unwrap());
            });
        }
        self.time("Plan::scattering, 2 dims", || {
            black_box(&Plan::scattering(black_box(&tile), 8).unwrap());
        });
        self.time("Plan::between, 2 dims", || {
            black_box(&Plan::between(black_box(&tile), black_box(&tile), 8).unwrap());
        });
    }
}

unsafe fn plain<const ROW: usize>(levels: &[Level; 3], src: *const u8, dst: *mut u8) {
    natively(
        #[inline(always)]
        || {
            let [inner, middle, outer] = *black_box(levels);
            for k in 0..outer.count as isize {
                for j in 0..middle.count as isize {
                    for i in 0..inner.count as isize {
                        let from = k * outer.src_stride + j * middle.src_stride;
                        let to = k * outer.dst_stride + j * middle.dst_stride;
                        let (from, to) = (from + i * inner.src_stride, to + i * inner.dst_stride);
                        // SAFETY: the caller passes distinct buffers that hold the levels.
                        unsafe {
                            dst.offset(to)
                                .copy_from_nonoverlapping(src.offset(from), ROW)
                        };
                    }
                }
            }
        },
    );
}

fn main() {
    let mut buffers = [1, 2].map(|fill| vec![fill; BUFFER_BYTES + 4 * KIB]);
    let [near, far] = buffers.each_mut().map(|buffer: &mut Vec<u8>| {
        let page_start = buffer.as_ptr().align_offset(4 * KIB);
        buffer[page_start..].as_mut_ptr()
    });
    let filter = std::env::args()
        .skip(1)
        .find(|arg| !arg.starts_with('-'))
        .unwrap_or_default();
    let bench = Bench { filter, near, far };

    println!("{:40}{:>12}{:>12}{:>8}", "case", "ns", "plain ns", "ratio");
    bench.shape::<{ 4 * KIB }>("4 KiB", &[]);
    bench.shape::<MIB>("1 MiB", &[]);
    bench.shape::<BUFFER_BYTES>("64 MiB", &[]);
    bench.shape::<8>("8 B x 4096", &[(4096, 64)]);
    bench.shape::<8>("8 B x 256", &[(256, 24)]);
    bench.shape::<24>("24 B x 1024", &[(1024, 64)]);
    bench.shape::<64>("64 B x 1024", &[(1024, 256)]);
    bench.shape::<64>("64 B x 64", &[(64, 192)]);
    bench.shape::<64>("64 B x 8^3", &[(8, 512), (8, 32 << 10), (8, 2 << 20)]);
    bench.shape::<64>("64 B x 65536", &[(65536, 1000)]);
    bench.shape::<200>("200 B x 25", &[(25, 8000)]);
    bench.shape::<320>("320 B x 40", &[(40, 8000)]);
    bench.shape::<512>("512 B x 64", &[(64, 8000)]);
    bench.shape::<1000>("1000 B x 125", &[(125, 8008)]);
    bench.shape::<KIB>("1 KiB x 128", &[(128, 2048)]);
    bench.shape::<{ 4 * KIB }>("4 KiB x 64", &[(64, 8192)]);
    bench.shape::<128>("128 B x 16^3", &[(16, 256), (16, 8 << 10), (16, 256 << 10)]);
    bench.shape::<8>("8 B x 512^2 transposed", &[(512, 4096), (512, 8)]);
    bench.shape::<8>("8 B x 500^2 transposed", &[(500, 4000), (500, 8)]);
    bench.shape::<8>("8 B x 40^2 transposed", &[(40, 320), (40, 8)]);
    bench.shape::<8>("8 B x 2000^2 transposed", &[(2000, 16000), (2000, 8)]);
    bench.shape::<8>(
        "8 B x 64^3 transposed",
        &[(64, 32 << 10), (64, 512), (64, 8)],
    );
    bench.scatter();
    bench.planning();
}
