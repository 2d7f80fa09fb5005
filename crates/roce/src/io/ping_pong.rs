//! Staying in a poll for the WRITE that answers ours.
//!
//! A program that takes turns at WRITEs leaves its poll with the ACK, and spins on memory. The answer
//! would then have to wake the progress thread, which competes with the spinner for a processor.

use std::time::Duration;

use nicless_core::{QpId, Verbs};
use nicless_host::wait::backoff::Backoff;

/// A few hops on loopback, and less than waking the thread costs.
pub(super) const LONGEST_STAY: Duration = Duration::from_micros(40);

#[derive(Default)]
pub(super) struct PingPong {
    /// The queue pair that was last posted to, with the one-sided requests that it had served by then.
    last_post: Option<(QpId, u64)>,
    /// It had served exactly one since the post before.
    takes_turns: bool,
    pub(super) backoff: Backoff,
}

impl PingPong {
    #[inline]
    pub(super) fn note_post(&mut self, verbs: &Verbs, qp: QpId) {
        let served = verbs.qp(qp).served_one_sided();
        self.takes_turns = self.last_post.replace((qp, served)) == Some((qp, served.wrapping_sub(1)));
    }

    /// Whether our turn is over, and the peer's has yet to arrive.
    pub(super) fn awaits_answer(&self, verbs: &Verbs) -> bool {
        let Some((id, served)) = self.last_post.filter(|_| self.takes_turns) else { return false };
        verbs.find_qp(id).is_some_and(|qp| qp.served_one_sided() == served && qp.sends().head() == qp.sends().tail())
    }
}
