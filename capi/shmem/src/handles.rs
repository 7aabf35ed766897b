//! The numbers that stand for teams and contexts in C.
//!
//! None is ever used twice, so a destroyed or made-up handle is noticed. They are kept as addresses
//! in a map, which makes a look-up a few loads without a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farspan::raw::{AddressMap, HINT_BYTES, Mapping};

pub struct Handles<T>(pub AddressMap<T, 256>);

impl<T> Handles<T> {
    /// The new handle is larger than any predefined one.
    pub fn insert(&self, value: T) -> usize {
        static LATEST: AtomicUsize = AtomicUsize::new(HINT_BYTES);
        let handle = LATEST.fetch_add(HINT_BYTES, Relaxed);
        self.0.insert(Mapping {
            start: handle,
            bytes: 1,
            member: 0,
            value: Arc::new(value),
        });
        handle
    }

    #[inline(always)]
    pub fn get(&self, handle: usize) -> Option<&T> {
        Some(self.0.find(handle)?.value)
    }

    /// Drops what `handle` stands for, and says whether there was anything.
    pub fn remove(&self, handle: usize) -> bool {
        self.0.remove(handle).is_some()
    }

    pub fn remove_where(&self, unwanted: impl Fn(&T) -> bool) {
        for handle in self.0.starts_where(unwanted).into_iter().rev() {
            self.remove(handle);
        }
    }
}
