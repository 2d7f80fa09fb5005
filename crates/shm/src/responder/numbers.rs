//! Our queue pairs by the low bits of their numbers, and what each expects next.

use std::time::Instant;

use nicless_core::{Mtu, Notice, Psn, QpId, QpState, Qpn, Verbs};

use crate::fabric::{QPS_PER_PROCESS, index_of};

pub(super) struct Expectation {
    pub(super) qp: QpId,
    pub(super) mtu: Mtu,
    /// The PSN of the next message, or of the one that has partly arrived.
    pub(super) psn: Psn,
    /// How much of that message has arrived.
    pub(super) offset: u32,
    /// A UC fragment has been asked for again, and nothing behind it may go first.
    pub(super) awaits_copy: bool,
    /// Since when its unreliable messages have found no receive.
    pub(super) short_of_receives: Option<Instant>,
    /// The sender and `path` of the last message, if it passed every check of the connection.
    pub(super) trusted: Option<(Qpn, u8)>,
}

impl Expectation {
    fn new(qp: QpId, psn: Psn, mtu: Mtu) -> Self {
        Self { qp, mtu, psn, offset: 0, awaits_copy: false, short_of_receives: None, trusted: None }
    }
}

/// The low bits of an index are its place in the table, which grows with the live queue pairs only.
#[derive(Default)]
pub(super) struct Numbers {
    places: Vec<Option<(u16, Expectation)>>,
    live: usize,
    next: u16,
}

impl Numbers {
    #[inline]
    fn place(&self, index: u16) -> usize {
        usize::from(index) & self.places.len().wrapping_sub(1)
    }

    /// Numbers rotate, so that a late request for a destroyed queue pair finds no other.
    /// The device's `max_qp` leaves one free.
    pub(super) fn assign(&mut self, qp: QpId) -> u16 {
        self.live += 1;
        let wanted = (2 * self.live).next_power_of_two().min(QPS_PER_PROCESS);
        if wanted > self.places.len() {
            let larger = std::iter::repeat_with(|| None).take(wanted).collect();
            for entry in std::mem::replace(&mut self.places, larger).into_iter().flatten() {
                let place = self.place(entry.0);
                self.places[place] = Some(entry);
            }
        }
        loop {
            let (index, place) = (self.next, self.place(self.next));
            self.next = (index + 1) % QPS_PER_PROCESS as u16;
            if self.places[place].is_none() {
                self.places[place] = Some((index, Expectation::new(qp, Psn::default(), Mtu::default())));
                return index;
            }
        }
    }

    #[inline]
    pub(super) fn get(&mut self, index: u16) -> Option<&mut Expectation> {
        let place = self.place(index);
        self.places.get_mut(place)?.as_mut().filter(|entry| entry.0 == index).map(|entry| &mut entry.1)
    }

    pub(super) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        match notice {
            Notice::Moved { qp: id, to, .. } => {
                let qp = verbs.qp(id);
                let Some(expected) = self.get(index_of(qp.number())) else { return };
                if to == QpState::Rtr {
                    *expected = Expectation::new(id, qp.attributes().receive_psn, qp.attributes().path_mtu);
                }
                expected.trusted = None;
            }
            Notice::Destroyed { number, .. } => {
                let place = self.place(index_of(number));
                self.places[place] = None;
                self.live -= 1;
            }
            _ => {}
        }
    }
}
