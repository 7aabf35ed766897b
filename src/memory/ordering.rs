//! The fences that make operations on a node's memory take effect in the order of their calls.
//!
//! A put or a get is a plain copy, which a CPU may reorder with its neighbours. x86 only lets a
//! load overtake an earlier store. AArch64 also reorders loads with loads and stores with stores.
//! `tests/loom/litmus.rs` checks this file as it is compiled for a CPU of the second kind.

use std::sync::atomic::Ordering::{AcqRel, SeqCst};

use super::doorbell::Doorbell;
use super::primitives::{HAS_TOTAL_STORE_ORDER, fence};

/// Starts a get or an atomic fetch, which must not overtake an earlier store.
#[inline(always)]
pub(crate) fn before_read() {
    fence(SeqCst);
}

/// Ends a put, a get or an accumulate, and keeps it ahead of the operations that follow.
///
/// On x86 this emits nothing, and an atomic update is a full fence itself. Elsewhere an update is
/// not: a compare-and-swap that fails is only a load, which a weaker fence would let overtake a put.
#[inline(always)]
pub(crate) fn after_operation() {
    fence(if HAS_TOTAL_STORE_ORDER {
        AcqRel
    } else {
        SeqCst
    });
}

/// Ends a sequentially consistent update of a word, and wakes the word's owner.
#[inline(always)]
pub(crate) fn after_update(owner: &Doorbell) {
    // The update releases what came before it, but does not hold back a later put.
    after_operation();
    owner.ring_after_seq_cst();
}
