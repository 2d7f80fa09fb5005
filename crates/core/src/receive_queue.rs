//! Posted receives, of one queue pair or shared.

use std::collections::VecDeque;

use crate::events::Reporter;
use crate::refusal::Refusal;
use crate::refuse;
use crate::table::Id;
use crate::verbs::PdId;
use crate::work::Sge;

pub(crate) struct ReceiveQueue {
    /// The id and SGE count of each receive, oldest first.
    requests: VecDeque<(u64, u32)>,
    sges: VecDeque<Sge>,
    /// Slots in use: posted, being filled, or completed and not yet polled.
    occupied: u32,
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
}

impl ReceiveQueue {
    pub(crate) fn new(max_wr: u32, max_sge: u32) -> Self {
        let mut queue = Self { requests: VecDeque::new(), sges: VecDeque::new(), occupied: 0, max_wr, max_sge };
        queue.resize(max_wr);
        queue
    }

    pub(crate) fn resize(&mut self, max_wr: u32) {
        self.max_wr = max_wr;
        self.requests.reserve_exact(max_wr as usize - self.requests.len());
        self.sges.reserve_exact((max_wr * self.max_sge) as usize - self.sges.len());
    }

    #[inline]
    pub(crate) fn posted(&self) -> u32 {
        self.requests.len() as u32
    }

    pub(crate) fn occupied(&self) -> u32 {
        self.occupied
    }

    #[inline]
    pub(crate) fn post(&mut self, wr_id: u64, list: &[Sge]) -> Result<(), Refusal> {
        if self.occupied >= self.max_wr {
            refuse!(QueueFull, "all {} receive slots are in use; polling a completion frees its slot", self.max_wr);
        }
        if list.len() > self.max_sge as usize {
            refuse!(Invalid, "the receive has {} SGEs, but its queue was created for {}", list.len(), self.max_sge);
        }
        self.occupied += 1;
        self.requests.push_back((wr_id, list.len() as u32));
        list.iter().for_each(|&sge| self.sges.push_back(sge));
        Ok(())
    }

    /// Takes the oldest receive: returns its id, and leaves its buffers in `list`.
    #[inline]
    pub(crate) fn take(&mut self, list: &mut Vec<Sge>) -> Option<u64> {
        let (wr_id, count) = self.requests.pop_front()?;
        list.clear();
        for _ in 0..count {
            list.extend(self.sges.pop_front());
        }
        Some(wr_id)
    }

    #[inline]
    pub(crate) fn free_slot(&mut self) {
        self.occupied -= 1;
    }

    pub(crate) fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.occupied = 0;
    }
}

pub type SrqId = Id<Srq>;

/// `struct ibv_srq_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttributes {
    pub max_wr: u32,
    pub max_sge: u32,
    /// Fewer receives than this raise one event, which sets it back to 0.
    pub limit: u32,
}

pub struct Srq {
    pub(crate) pd: PdId,
    pub(crate) queue: ReceiveQueue,
    pub(crate) limit: u32,
    pub(crate) users: u32,
    pub(crate) reporter: Reporter,
}
