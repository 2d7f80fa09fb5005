//! The requests on a link that have not been answered yet, oldest first.

use std::collections::TryReserveError;

use nicless_core::{Fifo, QpId};

/// The most that a link carries at once.
pub(super) const MOST_IN_FLIGHT: usize = 1024;

/// A fragment that has not been answered yet, or a run of whole SENDs and WRITEs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Sent {
    pub(super) qp: QpId,
    /// Of the first request.
    pub(super) number: u64,
    pub(super) count: u32,
    pub(super) epoch: u32,
    pub(super) offset: u32,
    /// In a run these two are only hints: the size of one of its blocks, and the kind of one of its requests.
    pub(super) length: u32,
    pub(super) kind: u8,
    pub(super) reliable: bool,
    pub(super) last: bool,
    /// It holds a stamp.
    pub(super) rendezvous: bool,
    /// It began as a request that was posted alone, and more such may join it.
    pub(super) is_run: bool,
}

impl Sent {
    #[inline(always)]
    pub(super) fn whole(qp: QpId, number: u64, epoch: u32, kind: u8, length: u32, reliable: bool) -> Self {
        Self {
            qp,
            number,
            count: 1,
            epoch,
            offset: 0,
            length,
            kind,
            reliable,
            last: true,
            rendezvous: false,
            is_run: false,
        }
    }

    /// The number of its last request.
    #[inline(always)]
    pub(super) fn last_number(&self) -> u64 {
        self.number + u64::from(self.count) - 1
    }
}

pub(super) struct Flight {
    entries: Fifo<Sent>,
    /// How many records they stand for.
    len: usize,
}

impl Flight {
    pub(super) fn new() -> Result<Self, TryReserveError> {
        Ok(Self { entries: Fifo::new(MOST_IN_FLIGHT)?, len: 0 })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(super) fn front(&self) -> Option<&Sent> {
        self.entries.get(0)
    }

    #[inline(always)]
    pub(super) fn second(&self) -> Option<&Sent> {
        self.entries.get(1)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Sent> {
        self.entries.iter().copied()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, sent: Sent) {
        self.len += sent.count as usize;
        self.entries.push_back(sent);
    }

    /// Adds request `number` to the newest entry, if that is a run which it continues.
    #[inline(always)]
    pub(super) fn extend_run(&mut self, qp: QpId, number: u64, epoch: u32) -> bool {
        let continues =
            |run: &&mut Sent| run.is_run && (run.qp, run.epoch) == (qp, epoch) && run.last_number() + 1 == number;
        let Some(run) = self.entries.back_mut().filter(continues) else { return false };
        run.count += 1;
        self.len += 1;
        true
    }

    /// Removes the first `count` requests of the oldest entry, which has as many.
    #[inline(always)]
    pub(super) fn remove(&mut self, count: u32) {
        let Some(front) = self.entries.front_mut() else { return };
        if front.count > count {
            std::hint::cold_path();
            (front.number, front.count) = (front.number + u64::from(count), front.count - count);
        } else {
            self.entries.drop_front();
        }
        self.len -= count as usize;
    }
}
