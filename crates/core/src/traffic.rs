//! How much each queue pair has carried.

use std::ops::AddAssign;

/// Only what succeeded counts. A READ or an atomic is sent by its requester, and received by its
/// responder, whichever way its data goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)] // Neighbours would be added as a vector, in three times the instructions.
pub struct Traffic {
    pub sent_messages: u64,
    pub received_messages: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub retransmits: u64,
    pub rnr_stalls: u64,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn note_sent(&mut self, length: u32) {
        self.sent_messages += 1;
        self.sent_bytes += u64::from(length);
    }

    #[inline(always)]
    pub(crate) fn note_received(&mut self, length: u32) {
        self.received_messages += 1;
        self.received_bytes += u64::from(length);
    }

    pub fn by_name(&self) -> [(&'static str, u64); 6] {
        [
            ("sent_messages", self.sent_messages),
            ("sent_bytes", self.sent_bytes),
            ("received_messages", self.received_messages),
            ("received_bytes", self.received_bytes),
            ("retransmits", self.retransmits),
            ("rnr_stalls", self.rnr_stalls),
        ]
    }
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.sent_messages += more.sent_messages;
        self.sent_bytes += more.sent_bytes;
        self.received_messages += more.received_messages;
        self.received_bytes += more.received_bytes;
        self.retransmits += more.retransmits;
        self.rnr_stalls += more.rnr_stalls;
    }
}
