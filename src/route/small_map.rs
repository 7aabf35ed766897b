//! A map that usually has one entry at most, and then needs neither the heap nor a search.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub(super) struct SmallMap<K, V> {
    /// The entry that was added while there was no other.
    first: Option<(K, V)>,
    /// Dropping even an empty tree takes a call.
    others: Option<BTreeMap<K, V>>,
}

impl<K, V> Default for SmallMap<K, V> {
    #[inline(always)]
    fn default() -> Self {
        let (first, others) = Default::default();
        Self { first, others }
    }
}

impl<K: Ord + Copy, V> SmallMap<K, V> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.as_ref().map_or(0, BTreeMap::len)
    }

    #[inline]
    pub(super) fn get(&self, key: K) -> Option<&V> {
        match &self.first {
            Some((first, value)) if *first == key => Some(value),
            _ => self.others.as_ref()?.get(&key),
        }
    }

    #[inline]
    pub(super) fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        if self.len() == 0 {
            self.first = Some((key, V::default()));
        }
        match &mut self.first {
            Some((first, value)) if *first == key => value,
            _ => self.others.get_or_insert_default().entry(key).or_default(),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: K) {
        if self.first.take_if(|(first, _)| *first == key).is_none() {
            self.others.as_mut().and_then(|others| others.remove(&key));
        }
    }

    /// Its value, if it has just the first.
    #[inline(always)]
    pub(super) fn only(&self) -> Option<&V> {
        let first = self.first.as_ref().filter(|_| self.len() == 1);
        first.map(|(_, value)| value)
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        let first = self.first.iter().map(|(key, value)| (*key, value));
        let others = self.others.iter().flatten();
        first.chain(others.map(|(key, value)| (*key, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_a_tree_does() {
        let mut rng = fastrand::Rng::with_seed(16);
        let (mut small, mut tree) = (SmallMap::<u8, u32>::default(), BTreeMap::<u8, u32>::new());
        for _ in 0..2000 {
            let key = rng.u8(..3);
            if rng.bool() {
                *small.get_or_default(key) += 1;
                *tree.entry(key).or_default() += 1;
            } else {
                small.remove(key);
                tree.remove(&key);
            }
            assert!((0..3).all(|key| small.get(key) == tree.get(&key)));
            assert_eq!([small.len(), small.iter().count()], [tree.len(); 2]);
            assert!(small.iter().all(|(key, value)| tree[&key] == *value));
        }
    }
}
