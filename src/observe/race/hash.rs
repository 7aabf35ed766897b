//! A quick hash of words. The checker's keys come from the job's own ranks, so it needs no secret.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// Adds `word` to a hash. Each step is a bijection, so a change of any one word always shows.
#[inline]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product.rotate_left(29)
}

pub(super) type WordMap<V> = HashMap<u64, V, BuildHasherDefault<WordHasher>>;

#[derive(Default)]
pub(super) struct WordHasher(u64);

impl Hasher for WordHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0 = mix(self.0, word);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
