//! Our queue pairs by the low bits of their numbers, and what each expects next.

use std::time::Instant;

use nicless_core::{Mtu, Notice, Places, Psn, QpId, QpState, Qpn, Verbs};

use crate::wire::fabric::{QPS_PER_PROCESS, index_of};

pub(super) struct ResponderQp {
    pub(super) qp: QpId,
    pub(super) mtu: Mtu,
    /// The PSN of the next message, or of the one that has partly arrived.
    pub(super) psn: Psn,
    /// How much of that message has arrived.
    pub(super) offset: u32,
    /// A UC fragment has been asked for again, and nothing behind it may go first.
    pub(super) awaits_eager: bool,
    /// Since when its unreliable messages have found no receive.
    pub(super) short_of_receives: Option<Instant>,
    /// The sender and `path` of the last message, if it passed every check of the connection.
    pub(super) trusted: Option<(Qpn, u8)>,
}

impl ResponderQp {
    fn new(qp: QpId, psn: Psn, mtu: Mtu) -> Self {
        Self { qp, mtu, psn, offset: 0, awaits_eager: false, short_of_receives: None, trusted: None }
    }
}

#[derive(Default)]
pub(super) struct QpTable {
    entries: Places<ResponderQp>,
    next: u32,
}

impl QpTable {
    /// QpTable rotate, so that a late request for a destroyed queue pair finds no other.
    /// The device's `max_qp` leaves one free.
    pub(super) fn assign(&mut self, qp: QpId) -> u16 {
        let rotate = || {
            let after = (self.next + 1) % QPS_PER_PROCESS as u32;
            std::mem::replace(&mut self.next, after)
        };
        self.entries.insert(ResponderQp::new(qp, Psn::default(), Mtu::default()), rotate) as u16
    }

    #[inline]
    pub(super) fn get(&mut self, index: u16) -> Option<&mut ResponderQp> {
        self.entries.get_mut(index.into())
    }

    pub(super) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        match notice {
            Notice::Moved { qp: id, to, .. } => {
                let qp = verbs.qp(id);
                let Some(expected) = self.get(index_of(qp.number())) else { return };
                if to == QpState::Rtr {
                    *expected = ResponderQp::new(id, qp.attributes().receive_psn, qp.attributes().path_mtu);
                }
                expected.trusted = None;
            }
            Notice::Destroyed { number, .. } => _ = self.entries.remove(index_of(number).into()),
            _ => {}
        }
    }
}
