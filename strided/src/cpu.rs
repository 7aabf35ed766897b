//! The CPU dispatcher: compiles a loop once for each instruction set, and picks one at run time.
//!
//! `farspan-accumulate` uses it too. It hands out plain function pointers, so that a caller can choose
//! once for many calls, and a test can run every version that its CPU has.

use std::sync::LazyLock;

/// A loop that gains from wide registers. Its arguments are separate so that they stay in registers.
pub trait Kernel {
    type First;
    type Last;
    type Output;

    /// It must be `#[inline(always)]`, because it takes on the instruction set of the function that
    /// it lands in. `F16C` says whether that set converts `f16`.
    ///
    /// # Safety
    /// The arguments meet the contract that the implementing type states.
    unsafe fn run<const F16C: bool>(
        first: Self::First,
        src: *const u8,
        dst: *mut u8,
        last: Self::Last,
    ) -> Self::Output;
}

/// [`Kernel::run`], compiled for an instruction set that the CPU must have.
pub type Compiled<First, Last, Output = ()> = unsafe fn(First, *const u8, *mut u8, Last) -> Output;

macro_rules! instruction_sets {
    ($($set:ident $name:literal $(needs [$($feature:tt),*])?;)*) => {
        /// From the least capable to the most.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum InstructionSet {
            $($set,)*
        }

        impl InstructionSet {
            /// Indexed by `set as usize`.
            pub const ALL: &[Self] = &[$(Self::$set),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$set => $name,)* }
            }

            fn is_available(self) -> bool {
                match self {
                    $(Self::$set => true $($(&& std::is_x86_feature_detected!($feature))*)?,)*
                }
            }

            /// The version of `K` for this set.
            #[inline(always)]
            pub const fn compile<K: Kernel>(self) -> Compiled<K::First, K::Last, K::Output> {
                match self {
                    $(Self::$set => {
                        $($(#[target_feature(enable = $feature)])*)?
                        #[inline(never)]
                        unsafe fn version<K: Kernel>(
                            first: K::First,
                            src: *const u8,
                            dst: *mut u8,
                            last: K::Last,
                        ) -> K::Output {
                            const F16C: bool = !matches!(InstructionSet::$set, InstructionSet::Portable);
                            // SAFETY: a `Compiled` has the kernel's contract, and every set but the
                            // portable one includes F16C.
                            unsafe { K::run::<F16C>(first, src, dst, last) }
                        }
                        version::<K>
                    })*
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
instruction_sets! {
    Portable "portable";
    Avx2 "avx2" needs ["avx2", "f16c"];
    Avx512 "avx512" needs ["avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl", "f16c"];
}

#[cfg(not(target_arch = "x86_64"))]
instruction_sets! {
    Portable "portable";
}

impl InstructionSet {
    /// The sets that this CPU has.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|set| set.is_available())
    }

    /// The most capable set that this CPU has.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            InstructionSet::available()
                .last()
                .unwrap_or(InstructionSet::Portable)
        });
        *BEST
    }

    /// The best set for floating-point loops that wait for memory, and not for arithmetic.
    ///
    /// Intel's processors from Skylake to Ice Lake slow down for 512-bit floating point, which such
    /// a loop does not make up for. Later ones, and AMD's, are told apart by having AVX-512 BF16.
    #[inline]
    pub fn best_for_light_floats() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| match InstructionSet::best() {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 if !std::is_x86_feature_detected!("avx512bf16") => {
                InstructionSet::Avx2
            }
            best => best,
        });
        *BEST
    }
}
