//! For each word, the one context that has made short accesses to it, if there is just one.
//!
//! Ranks that share an allocation mostly use different words of it. One look here then spares a
//! search of each bucket. Words that share a slot can only cause a needless search.

use super::access::{RemoteAccess, is_blocking};
use super::clock::Series;
use super::hash::mix;

/// The longest span that counts as short. It is a power of two, as the cells of buckets are.
pub(super) const SHORT_BYTES: usize = 32;
const WORD_BYTES: usize = 8;
const SLOTS: usize = 1 << 16;

// A slot is a context's series, whose class stands for one of these.
const UNUSED: u32 = 0;
/// That context's blocking calls alone have used it.
const ONE_CONTEXT: u32 = 1;
const OTHERS_TOO: u32 = 2;

#[derive(Default)]
pub(super) struct WordUsers {
    /// Empty until it is first needed.
    slots: Vec<Series>,
    used: Vec<u16>,
}

impl WordUsers {
    /// Notes the short `access`, and returns whether all those noted before that may overlap it are
    /// in program order with it.
    #[inline]
    pub(super) fn note(&mut self, access: &RemoteAccess) -> bool {
        if self.slots.is_empty() {
            self.slots = vec![bytemuck::Zeroable::zeroed(); SLOTS];
        }
        let (span, own) = (access.region.span(), access.series.with_class(ONE_CONTEXT));
        let (first, mut is_alone) = (mix(0, access.allocation) as usize, true);
        for word in span.start / WORD_BYTES..span.end.div_ceil(WORD_BYTES) {
            let index = first.wrapping_add(word) % SLOTS;
            let slot = &mut self.slots[index];
            if slot.class() == UNUSED {
                self.used.push(index as u16);
                *slot = own;
            }
            is_alone &= *slot == own;
            if *slot != own || !is_blocking(access.series.class()) {
                *slot = own.with_class(OTHERS_TOO);
            }
        }
        is_alone
    }

    pub(super) fn clear(&mut self) {
        for index in self.used.drain(..) {
            self.slots[usize::from(index)] = bytemuck::Zeroable::zeroed();
        }
    }
}
