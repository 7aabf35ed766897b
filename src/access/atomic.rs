//! Blocking atomics on single words.

use farspan_accumulate::Integer;

use super::{Context, Remote};
use crate::Result;
use crate::memory::{AtomicKind, AtomicOp};
use crate::route::{Mode, Rmw};

mod sealed {
    pub trait Bits {
        fn bits(self) -> u64;
    }
}

/// An integer of 32 or 64 bits, on which atomics work.
pub trait Word: Integer + sealed::Bits {}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {}

        impl sealed::Bits for $word {
            #[inline(always)]
            fn bits(self) -> u64 {
                self as u64
            }
        }
    )*};
}

words!(i32, u32, i64, u64, isize, usize);

/// An operation on one word. It is atomic against other atomics and signals on that word, but not
/// against accumulates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<T> {
    /// Leaves the word as it is.
    Fetch,
    /// Stores the value. Fetching, this is a swap.
    Set(T),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// What the word must be.
        expected: T,
        /// What it then becomes.
        new: T,
    },
    /// Adds, wrapping.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
}

impl<T: Word> From<Atomic<T>> for AtomicOp {
    #[inline(always)]
    fn from(atomic: Atomic<T>) -> Self {
        let zero = T::default();
        let (kind, operand, expected) = match atomic {
            Atomic::Fetch => (AtomicKind::Fetch, zero, zero),
            Atomic::Set(value) => (AtomicKind::Swap, value, zero),
            Atomic::CompareSwap { expected, new } => (AtomicKind::CompareSwap, new, expected),
            Atomic::Add(value) => (AtomicKind::Add, value, zero),
            Atomic::And(value) => (AtomicKind::And, value, zero),
            Atomic::Or(value) => (AtomicKind::Or, value, zero),
            Atomic::Xor(value) => (AtomicKind::Xor, value, zero),
        };
        Self {
            kind,
            wide: size_of::<T>() == 8,
            operand: operand.bits(),
            expected: expected.bits(),
        }
    }
}

impl Context {
    /// Applies `atomic` to `word` without fetching.
    ///
    /// Not collective. It arrives without further calls, and every rank sees it after a
    /// [`fence`](Self::fence) or a barrier.
    #[inline(always)]
    pub fn atomic<T: Word>(&self, word: Remote<T>, atomic: Atomic<T>) -> Result<()> {
        let rmw = Rmw::new(word.single()?, atomic.into())?;
        self.router.run_rmw(rmw, Mode::Blocking)
    }

    /// Applies `atomic` to `word`, and returns what the word was before.
    ///
    /// Not collective. Every rank sees the change on return.
    #[inline(always)]
    pub fn fetch_atomic<T: Word>(&self, word: Remote<T>, atomic: Atomic<T>) -> Result<T> {
        let mut previous = T::default();
        let rmw = Rmw::new(word.single()?, atomic.into())?.fetching(&mut previous);
        self.router.run_rmw(rmw, Mode::Blocking)?;
        Ok(previous)
    }

    /// [`fetch_atomic`](Self::fetch_atomic) with [`Atomic::Add`]: a shared counter.
    #[inline(always)]
    pub fn fetch_add<T: Word>(&self, word: Remote<T>, value: T) -> Result<T> {
        self.fetch_atomic(word, Atomic::Add(value))
    }
}
