//! Which of the process's pages are pinned, for a question that must take no lock.
//!
//! It is asked in every `munmap` and `madvise`: in signal handlers, and under allocators' locks.
//! The answer comes from a radix tree of counts over page numbers, whose nodes are never freed.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

const BITS: u32 = 6;
const SMALLEST_PAGE: u32 = 12;
/// Addresses have at most 60 bits.
const ROOT_SHIFT: u32 = SMALLEST_PAGE + 7 * BITS;

struct Entry {
    /// The ranges that cover all of its span.
    whole: AtomicU32,
    /// Those that cover a part, and so are counted below it too.
    partial: AtomicU32,
    below: AtomicPtr<Node>,
}

struct Node([Entry; 1 << BITS]);

static ROOT: Node = Node::new();

impl Entry {
    fn below(&self) -> Option<&'static Node> {
        // SAFETY: the pointer is null or a leaked node.
        unsafe { self.below.load(Ordering::Acquire).as_ref() }
    }

    fn grow(&self) -> &'static Node {
        self.below().unwrap_or_else(|| {
            let new = Box::into_raw(Box::new(Node::new()));
            if self.below.compare_exchange(ptr::null_mut(), new, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: another thread was first, so nobody has seen this one.
                drop(unsafe { Box::from_raw(new) });
            }
            self.grow()
        })
    }
}

impl Node {
    const fn new() -> Self {
        Self(
            [const { Entry { whole: AtomicU32::new(0), partial: AtomicU32::new(0), below: AtomicPtr::new(ptr::null_mut()) } };
                _],
        )
    }

    /// The entries, of `1 << shift` bytes each, that `range` meets, with its part of any that it does not cover.
    fn meeting(&self, shift: u32, range: Range<usize>) -> impl Iterator<Item = (&Entry, Option<Range<usize>>)> {
        (range.start >> shift..=(range.end - 1) >> shift).map(move |index| {
            let span = index << shift..(index + 1) << shift;
            let part = span.start.max(range.start)..span.end.min(range.end);
            (&self.0[index % self.0.len()], (part != span && shift > SMALLEST_PAGE).then_some(part))
        })
    }

    fn add(&self, shift: u32, range: Range<usize>, change: i32) {
        for (entry, part) in self.meeting(shift, range) {
            let count = if part.is_some() { &entry.partial } else { &entry.whole };
            count.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
            if let Some(part) = part {
                entry.grow().add(shift - BITS, part, change);
            }
        }
    }

    fn any(&self, shift: u32, range: Range<usize>) -> bool {
        self.meeting(shift, range).any(|(entry, part)| {
            entry.whole.load(Ordering::Relaxed) > 0
                || entry.partial.load(Ordering::Relaxed) > 0
                    && part.is_none_or(|part| entry.below().is_some_and(|node| node.any(shift - BITS, part)))
        })
    }
}

/// Whether any page that `range` touches is pinned at its address.
pub fn is_pinned(range: Range<usize>) -> bool {
    let range = range.start..range.end.min(1 << (ROOT_SHIFT + BITS));
    !range.is_empty() && ROOT.any(ROOT_SHIFT, range)
}

/// Counts pages as pinned until it is dropped.
#[derive(Debug)]
pub(super) struct Counted(Range<usize>);

impl Counted {
    /// `range` is mapped and not empty.
    pub(super) fn new(range: Range<usize>) -> Self {
        ROOT.add(ROOT_SHIFT, range.clone(), 1);
        Self(range)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        ROOT.add(ROOT_SHIFT, self.0.clone(), -1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_list_of_ranges() {
        // No real mapping lies this high.
        const BASE: usize = 1 << 58;
        let mut seed = 1u64;
        let mut pages = || {
            let mut next = |below: u64| {
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                ((seed >> 33) % below) as usize
            };
            let (start, scale) = (BASE + (next(20_000) << 12), next(13));
            start..start + ((1 + next(1 << scale)) << 12)
        };
        let mut counted = std::collections::VecDeque::new();
        for _ in 0..2000 {
            counted.push_back(Counted::new(pages()));
            counted.drain(..counted.len().saturating_sub(6));
            for asked in [pages(), pages(), pages()] {
                let expected = counted.iter().any(|other| other.0.start < asked.end && asked.start < other.0.end);
                assert_eq!(is_pinned(asked), expected);
            }
        }
        counted.clear();
        assert!(!is_pinned(BASE..usize::MAX));
    }
}
