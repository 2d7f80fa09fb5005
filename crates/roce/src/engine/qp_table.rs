//! A port's queue pairs, by id and by number.

use nicless_core::{QpId, Qpn};

use super::queue_pair::QueuePair;

/// Half of the numbers behind one prefix, so that a free one is soon drawn.
pub const MAX_QP: usize = 1 << 15;

pub(super) struct QpTable {
    prefix: u8,
    /// By [`QpId::index`], which is below [`MAX_QP`]. Other workers' queue pairs leave gaps.
    queue_pairs: Vec<Option<Box<QueuePair>>>,
    /// By the low half of a number: one more than the index, or 0.
    places: Vec<u16>,
    count: usize,
}

impl QpTable {
    pub(super) fn new(prefix: u8) -> Self {
        Self { prefix, queue_pairs: Vec::new(), places: vec![0; 1 << 16], count: 0 }
    }

    /// Numbers are random, so that neither a stranger nor a late packet finds a queue pair.
    pub(super) fn add(&mut self, make: impl FnOnce(Qpn) -> QueuePair, mut random: impl FnMut() -> u16) -> Qpn {
        let low = loop {
            let low = random();
            if self.places[usize::from(low)] == 0 {
                break low;
            }
        };
        let number = Qpn::new(u32::from(self.prefix) << 16 | u32::from(low));
        let qp = make(number);
        let index = qp.id().index() as usize;
        if index >= self.queue_pairs.len() {
            self.queue_pairs.resize_with(index + 1, || None);
        }
        self.queue_pairs[index] = Some(Box::new(qp));
        self.places[usize::from(low)] = index as u16 + 1;
        self.count += 1;
        number
    }

    pub(super) fn remove(&mut self, id: QpId, number: Qpn) {
        if self.get(id).is_some() {
            self.queue_pairs[id.index() as usize] = None;
            self.places[usize::from(number.get() as u16)] = 0;
            self.count -= 1;
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    fn at(&mut self, index: u32) -> Option<&mut QueuePair> {
        self.queue_pairs.get_mut(index as usize)?.as_deref_mut()
    }

    #[inline]
    pub(super) fn get(&mut self, id: QpId) -> Option<&mut QueuePair> {
        self.at(id.index()).filter(|qp| qp.id() == id)
    }

    #[inline]
    pub(super) fn find(&mut self, number: Qpn) -> Option<&mut QueuePair> {
        if number.get() >> 16 != self.prefix.into() {
            return None;
        }
        self.at(self.places[usize::from(number.get() as u16)].checked_sub(1)?.into())
    }
}
