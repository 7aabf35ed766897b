//! The same-node route: the caller's own CPU does the work, before the call returns.

use super::transfer::check_word;
use super::{Action, Rmw, Transfer};
use crate::memory::{Arena, AtomicOp, RankBlock, Segment, Updater, ordering};

/// Carries out `transfer` if all of it is in this node's host memory, and says whether it is.
#[inline(always)]
pub(super) fn transfer(transfer: &Transfer) -> bool {
    let Transfer {
        action,
        remote,
        local,
        shape,
        signal,
        ..
    } = *transfer;
    let Some(owner) = remote.target.host_owner() else {
        return false;
    };
    if transfer.is_from_device() || signal.is_some_and(|signal| signal.word.target.is_on_device()) {
        return false;
    }
    // SAFETY: a `Transfer` has a valid local side, and its remote side and signal are aligned and
    // within allocations of one rank, which this process has mapped since that rank is on this node.
    unsafe {
        match action {
            _ if shape.bytes() == 0 => {}
            Action::Put => shape.copy(local, remote.address()),
            Action::Get => {
                ordering::before_read();
                shape.copy(remote.address(), local);
            }
            Action::Accumulate(update) => {
                let mut updater = Updater::new(&owner.stripes, remote.target.arena(), update);
                shape.accumulate(&mut updater, local, remote.address());
            }
        }
        ordering::after_operation();
        if let Some(signal) = signal {
            signal.op.apply(signal.word.address(), owner);
        }
    }
    true
}

/// Carries out `rmw` if its word is in this node's host memory, and says whether it is.
#[inline(always)]
pub(super) fn rmw(rmw: &Rmw) -> bool {
    let Some(owner) = rmw.word.target.host_owner() else {
        return false;
    };
    // SAFETY: the word of an `Rmw` is aligned and within an allocation, which this process has
    // mapped since its owner is on this node.
    rmw.deliver(unsafe { rmw.op.apply(rmw.word.address(), owner) });
    true
}

/// Applies what another node asks of the live allocation `segment`, if that is within it and
/// aligned. Returns the word's previous value.
pub(super) fn requested_atomic(
    arena: &Arena,
    (segment, owner): (&Segment, &RankBlock),
    offset: usize,
    op: &AtomicOp,
) -> Option<u64> {
    assert!(!segment.is_on_device());
    check_word(offset, op.bytes(), segment.bytes).ok()?;
    // SAFETY: the word is aligned and within a live allocation, which the table has mapped.
    Some(unsafe { op.apply(arena.base().add(segment.offset + offset), owner) })
}
