//! Atomic operations on words, done the same way for owner, neighbour and server.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use super::{RankBlock, ordering};

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum AtomicKind {
    Fetch,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
}

impl AtomicKind {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        use AtomicKind::*;
        [Fetch, Swap, CompareSwap, Add, And, Or, Xor]
            .into_iter()
            .find(|&kind| kind as u8 == code)
    }
}

/// An atomic operation with its type erased. A 32-bit word uses the operands' low halves.
#[derive(Clone, Copy, Debug)]
pub struct AtomicOp {
    /// What it does.
    pub kind: AtomicKind,
    /// Whether the word has 64 bits rather than 32.
    pub wide: bool,
    /// The value to store or to combine with.
    pub operand: u64,
    /// What a compare-and-swap expects.
    pub expected: u64,
}

impl AtomicOp {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Also wakes `owner` if that waits for a change. Returns the word's previous value.
    ///
    /// # Safety
    /// `word` is aligned and mapped for `self.bytes()`.
    #[inline(always)]
    pub(crate) unsafe fn apply(&self, word: *mut u8, owner: &RankBlock) -> u64 {
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the word is aligned and mapped, and other ranks update it atomically too.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let (operand, expected) = (self.operand as _, self.expected as _);
                u64::from(match self.kind {
                    AtomicKind::Fetch => word.load(SeqCst),
                    AtomicKind::Swap => word.swap(operand, SeqCst),
                    AtomicKind::CompareSwap => word
                        .compare_exchange(expected, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                    AtomicKind::Add => word.fetch_add(operand, SeqCst),
                    AtomicKind::And => word.fetch_and(operand, SeqCst),
                    AtomicKind::Or => word.fetch_or(operand, SeqCst),
                    AtomicKind::Xor => word.fetch_xor(operand, SeqCst),
                })
            }};
        }
        if self.kind == AtomicKind::Fetch {
            ordering::before_read();
        }
        let previous = if self.wide {
            on!(AtomicU64)
        } else {
            on!(AtomicU32)
        };
        if self.kind != AtomicKind::Fetch {
            ordering::after_update(&owner.doorbell);
        }
        previous
    }
}

/// Stores a fetched `value` as a word of 4 or 8 `bytes`.
///
/// # Safety
/// `into` is writable for `bytes`.
#[inline(always)]
pub(crate) unsafe fn deliver(value: u64, into: *mut u8, bytes: usize) {
    // SAFETY: `into` is writable for `bytes`, which is the width of the store.
    unsafe {
        if bytes == 8 {
            into.cast::<u64>().write_unaligned(value);
        } else {
            into.cast::<u32>().write_unaligned(value as u32);
        }
    }
}
