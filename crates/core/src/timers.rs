//! Deadlines by key. Each engine keeps its own in one of these, and is told the time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// A key has at most one deadline. Keys that are due together come in their own order, so runs replay.
#[derive(Debug)]
pub struct Timers<K> {
    by_time: BTreeSet<(Instant, K)>,
    by_key: BTreeMap<K, Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Copy + Ord> Timers<K> {
    /// Replaces the key's deadline. `None` cancels it.
    pub fn set(&mut self, key: K, due: Option<Instant>) {
        let old = match due {
            Some(due) => self.by_key.insert(key, due),
            None => self.by_key.remove(&key),
        };
        old.inspect(|&old| _ = self.by_time.remove(&(old, key)));
        self.by_time.extend(due.map(|due| (due, key)));
    }

    pub fn get(&self, key: K) -> Option<Instant> {
        self.by_key.get(&key).copied()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// The earliest deadline.
    #[inline]
    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(due, _)| due)
    }

    /// Removes and returns a key whose deadline has come.
    #[inline]
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(due, _)| due <= now)?;
        self.set(key, None);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn keys_come_due_once_in_order_of_their_latest_deadline() {
        let (mut timers, start) = (Timers::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        for (key, due) in [('a', Some(1)), ('b', Some(2)), ('c', Some(2)), ('a', Some(3)), ('d', Some(1)), ('d', None)]
        {
            timers.set(key, due.map(after));
        }
        assert_eq!((timers.next(), timers.pop_due(after(1))), (Some(after(2)), None));
        assert_eq!(std::iter::from_fn(|| timers.pop_due(after(3))).collect::<String>(), "bca");
    }
}
