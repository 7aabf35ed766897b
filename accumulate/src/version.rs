//! Compiles the loops for each instruction set, and picks one at run time.

use std::sync::LazyLock;

use farspan_strided::Block;

use crate::loops;
use crate::rule::{Operands, Rule, Scale};

pub(crate) type UpdateRow = unsafe fn(Scale, *const u8, *mut u8, usize);
pub(crate) type UpdateBlock = unsafe fn(Scale, &Block, *const u8, *mut u8);
pub(crate) type CombineRow = unsafe fn(*const u8, *const u8, *mut u8, usize);

/// The entry points of one instruction set. Each requires a CPU that has it, and valid operands.
pub(crate) trait Version {
    unsafe fn update_row<R: Rule>(scale: Scale, src: *const u8, dst: *mut u8, bytes: usize);
    unsafe fn update_block<R: Rule>(scale: Scale, block: &Block, src: *const u8, dst: *mut u8);
    unsafe fn combine_row<R: Rule>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);
}

macro_rules! version {
    ($name:ident, f16c = $f16c:literal $(, $features:literal)?) => {
        pub(crate) struct $name;

        impl Version for $name {
            $(#[target_feature(enable = $features)])?
            unsafe fn update_row<R: Rule>(scale: Scale, src: *const u8, dst: *mut u8, bytes: usize) {
                let at = Operands::update(src, dst);
                // SAFETY: the caller's contract.
                unsafe { loops::row_or_element::<R, $f16c>(R::new(scale), at, bytes) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn update_block<R: Rule>(scale: Scale, block: &Block, src: *const u8, dst: *mut u8) {
                // SAFETY: the caller's contract.
                unsafe { loops::block::<R, $f16c>(R::new(scale), block, src, dst) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn combine_row<R: Rule>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
                let at = Operands { left, right, out };
                // SAFETY: the caller's contract.
                unsafe { loops::row::<R, $f16c>(R::new(Scale::default()), at, bytes) }
            }
        }
    };
}

version!(Portable, f16c = false);
#[cfg(target_arch = "x86_64")]
version!(Avx2, f16c = true, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
version!(Avx512, f16c = true, "avx512f,avx512bw,avx512dq,avx512vl");

/// An array of `$value` for every [`Version`], to be indexed by [`InstructionSet::index`].
macro_rules! for_each_version {
    ($version:ident => $value:expr) => {
        [
            {
                type $version = $crate::version::Portable;
                $value
            },
            #[cfg(target_arch = "x86_64")]
            {
                type $version = $crate::version::Avx2;
                $value
            },
            #[cfg(target_arch = "x86_64")]
            {
                type $version = $crate::version::Avx512;
                $value
            },
        ]
    };
}
pub(crate) use for_each_version;

pub(crate) const VERSIONS: usize = if cfg!(target_arch = "x86_64") { 3 } else { 1 };

/// From the least capable to the most. A CPU that has one has those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum InstructionSet {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl InstructionSet {
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(InstructionSet::detect);
        *BEST
    }

    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("f16c") {
                let avx512 =
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                return if avx512 { Self::Avx512 } else { Self::Avx2 };
            }
        }
        Self::Portable
    }

    #[inline]
    pub fn index(self) -> usize {
        self as usize
    }
}

/// The version of the kernels that this CPU runs: `"avx512"`, `"avx2"` or `"portable"`.
pub fn instruction_set() -> &'static str {
    ["portable", "avx2", "avx512"][InstructionSet::best().index()]
}
