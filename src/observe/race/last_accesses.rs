//! For each word, its last short access, as long as each has been ordered after the one before.
//!
//! An access that is ordered after that one is ordered after them all, so one look here spares it a
//! search of each bucket. Words that share a slot can only cause a needless search.

use super::access::{RemoteAccess, is_in_program_order};
use super::clock::Entry;
use super::hash::mix;

/// The longest span that counts as short. It is a power of two, as the cells of buckets are.
pub(super) const SHORT_BYTES: usize = 32;
const WORD_BYTES: usize = 8;
const SLOTS: usize = 1 << 16;

/// In place of an operation's number: the word has had no access, or two that nothing orders.
const UNUSED: u64 = 0;
const UNORDERED: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct LastAccesses {
    /// Empty until it is first needed.
    slots: Vec<Entry>,
    used: Vec<u16>,
}

impl LastAccesses {
    /// Notes the short `access`, and returns whether it is ordered after all those noted before that
    /// may overlap it. `knows` says whether its origin knew that an operation had taken effect, and
    /// with it all that the operation was ordered after.
    #[inline]
    pub(super) fn note(&mut self, access: &RemoteAccess, knows: impl Fn(Entry) -> bool) -> bool {
        if self.slots.is_empty() {
            self.slots = vec![bytemuck::Zeroable::zeroed(); SLOTS];
        }
        let &RemoteAccess { series, number, .. } = access;
        let (span, first) = (access.region.span(), mix(0, access.allocation) as usize);
        let mut follows_all = true;
        for word in span.start / WORD_BYTES..span.end.div_ceil(WORD_BYTES) {
            let index = first.wrapping_add(word) % SLOTS;
            let last = &mut self.slots[index];
            let follows = match last.number {
                UNORDERED => false,
                UNUSED => {
                    self.used.push(index as u16);
                    true
                }
                _ => {
                    is_in_program_order(last.series, series) && last.number < number || knows(*last)
                }
            };
            // Only a malformed access has the number of an unused slot.
            let number = if follows && number != UNUSED {
                number
            } else {
                UNORDERED
            };
            *last = Entry { series, number };
            follows_all &= follows;
        }
        follows_all
    }

    pub(super) fn clear(&mut self) {
        for index in self.used.drain(..) {
            self.slots[usize::from(index)].number = UNUSED;
        }
    }
}
