//! The requests on a link that have not been answered yet, oldest first.

use std::collections::VecDeque;

use nicless_core::{Psn, QpId};

/// The most that a link carries at once.
pub(super) const MOST_IN_FLIGHT: usize = 1024;

/// A fragment that has not been answered yet.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub(super) qp: QpId,
    pub(super) number: u64,
    pub(super) epoch: u32,
    pub(super) psn: Psn,
    pub(super) offset: u32,
    pub(super) length: u32,
    pub(super) kind: u8,
    pub(super) reliable: bool,
    pub(super) last: bool,
    /// It holds a stamp.
    pub(super) rendezvous: bool,
}

/// Whole messages in a row that differ only in their numbers and PSNs, or else one fragment.
#[derive(Clone, Copy)]
struct Run {
    first: Sent,
    count: u32,
    packets_each: u32,
}

impl Run {
    #[inline(always)]
    fn nth(&self, place: u32) -> Sent {
        let Sent { number, psn, .. } = self.first;
        Sent { number: number + u64::from(place), psn: psn + place * self.packets_each, ..self.first }
    }
}

pub(super) struct Flight {
    runs: VecDeque<Run>,
    len: usize,
}

impl Flight {
    pub(super) fn new() -> Self {
        Self { runs: VecDeque::with_capacity(MOST_IN_FLIGHT), len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Sent> {
        self.runs.front().map(|run| &run.first)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Sent> {
        self.runs.iter().flat_map(|run| (0..run.count).map(|place| run.nth(place)))
    }

    #[inline]
    pub(super) fn push(&mut self, sent: Sent) {
        self.push_run(sent, 1, 0);
    }

    #[inline(always)]
    pub(super) fn push_run(&mut self, first: Sent, count: u32, packets_each: u32) {
        self.runs.push_back(Run { first, count, packets_each });
        self.len += count as usize;
    }

    /// Removes from 1 to `most` like requests. Returns the last of them, and how many they were.
    #[inline(always)]
    pub(super) fn pop_alike(&mut self, most: u32) -> Option<(Sent, u32)> {
        let run = self.runs.front_mut()?;
        let count = run.count.min(most);
        let last = run.nth(count - 1);
        if count == run.count {
            self.runs.pop_front();
        } else {
            (run.first, run.count) = (run.nth(count), run.count - count);
        }
        self.len -= count as usize;
        Some((last, count))
    }
}
