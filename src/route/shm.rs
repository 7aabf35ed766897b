//! The same-node route: the caller's own CPU does the work, before the call returns.

use std::sync::atomic::{Ordering, fence};

use super::{Action, Transfer};
use crate::memory::{AtomicKind, AtomicOp, RankBlock, Updater, deliver};

/// # Safety
/// `transfer` has been checked, its local side is valid, and `owner` is its target's block.
#[inline(always)]
pub(super) unsafe fn transfer(transfer: &Transfer, owner: &RankBlock) {
    let Transfer {
        action,
        remote,
        local,
        shape,
        notice,
    } = *transfer;
    // SAFETY: the caller's promise.
    unsafe {
        match action {
            _ if shape.bytes() == 0 => {}
            Action::Put => shape.copy(local, remote.address()),
            Action::Get => {
                // Even x86 lets a load overtake an earlier store.
                fence(Ordering::SeqCst);
                shape.copy(remote.address(), local);
            }
            Action::Accumulate(update) => {
                let updater = Updater::new(&owner.stripes, remote.target.arena, update);
                shape.accumulate(updater, local, remote.address());
            }
        }
        // Orders this operation before later writes. It costs nothing on x86.
        fence(Ordering::AcqRel);
        if let Some(notice) = notice {
            atomic(&notice.op, notice.word.address(), owner);
        }
    }
}

/// The word's previous value goes to `previous` unless that is null.
///
/// # Safety
/// As for `atomic`, and `previous` is null or writable.
#[inline(always)]
pub(super) unsafe fn fetch_atomic(
    op: &AtomicOp,
    word: *mut u8,
    owner: &RankBlock,
    previous: *mut u8,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let value = atomic(op, word, owner);
        if !previous.is_null() {
            deliver(value, previous, op.bytes());
        }
    }
}

/// Returns the word's previous value.
///
/// # Safety
/// `word` has been checked, and belongs to `owner`.
#[inline(always)]
pub(super) unsafe fn atomic(op: &AtomicOp, word: *mut u8, owner: &RankBlock) -> u64 {
    if op.kind == AtomicKind::Fetch {
        // As for a get. The other kinds are fences themselves.
        fence(Ordering::SeqCst);
    }
    // SAFETY: the caller's promise.
    let previous = unsafe { op.apply(word) };
    if op.kind != AtomicKind::Fetch {
        owner.doorbell.ring_after_seq_cst();
    }
    previous
}
