//! The responder's end of a link: how many requests to serve at a time, and reporting them.

use std::sync::atomic::{Ordering, fence};

use nicless_blockq::Consumer;
use nicless_core::{Caller, Gid, Verbs};

use super::qp_table::QpTable;
use super::serve::{Served, Server, Session};
use crate::engine::Port;
use crate::engine::link::Link;
use crate::engine::requester::{OutboundId, Requester};
use crate::engine::tap::CaptureTap;
use crate::wire::records::Malformed;

/// The most requests, and about the most bytes, served in one round. The count is reported after
/// each round, and other links and threads get their turn.
const ROUND_REQUESTS: u32 = 64;
const ROUND_BYTES: u32 = 64 << 10;

pub(crate) struct Inbound {
    pub(super) link: Link,
    /// The multicast group whose datagrams it carries, if that is what it is for.
    pub(super) group: Option<Gid>,
    pub(super) corrupt: bool,
    requests: Consumer,
    session: Session,
    /// The last round found work, so the next block is probably there too.
    streaming: bool,
    starved: bool,
    /// The last round had a WRITE, whose sender may be waiting for a note.
    wrote: bool,
    opposite: Option<OutboundId>,
    /// The link that the latest block's note reports on.
    note_is_for: u64,
}

impl Inbound {
    pub(super) fn new(port: &Port, link: Link, group: Option<Gid>) -> Self {
        let tap = CaptureTap::of_responder(port, link.peer, group.is_some());
        Self {
            link,
            group,
            corrupt: false,
            note_is_for: 0,
            requests: Consumer::default(),
            session: Session { tap, ..Session::default() },
            streaming: false,
            starved: false,
            wrote: false,
            opposite: None,
        }
    }

    /// A cheap look at whether there may be anything to serve.
    #[inline(always)]
    pub(super) fn has_news(&mut self) -> bool {
        let news = self.requests.has_news(self.link.memory.layout().requests());
        self.streaming &= news;
        news
    }

    /// Serves a round of requests, and returns whether there was anything to do.
    #[inline(never)]
    pub(super) fn serve(
        &mut self,
        port: &Port,
        verbs: &mut Verbs,
        qps: &mut QpTable,
        caller: Caller,
    ) -> Result<bool, Malformed> {
        if !self.requests.open(self.link.memory.layout().requests())? {
            return Ok(false);
        }
        // Looking for a second block costs a cache miss, which a lone message should not wait for.
        let several_blocks = std::mem::replace(&mut self.streaming, true) || caller == Caller::Thread;
        verbs.hold_cq_events();
        let served = self.serve_round(port, verbs, qps, several_blocks);
        verbs.release_cq_events();
        served
    }

    #[inline(always)]
    fn serve_round(
        &mut self,
        port: &Port,
        verbs: &mut Verbs,
        qps: &mut QpTable,
        several_blocks: bool,
    ) -> Result<bool, Malformed> {
        let layout = self.link.memory.layout();
        let ring = layout.requests();

        let first = self.session.handled;
        // Read while a request is in flight, which is when it cannot change.
        self.note_is_for = layout.reports_on().load(Ordering::Relaxed);
        let mut server = Server {
            port,
            layout,
            control: &mut self.link.control,
            peer: self.link.peer,
            group: self.group,
            session: &mut self.session,
            bytes: 0,
            wrote: false,
        };
        let served = loop {
            let record = self.requests.peek(ring)?;
            if let Some(tap) = &mut server.session.tap {
                tap.request(server.session.handled, record);
            }
            let served = server.serve_short(verbs, qps, record).map_or_else(|| server.serve(verbs, qps, record), Ok)?;
            if served != Served::Done {
                break served;
            }
            self.requests.pop(ring, record);
            server.session.handled = server.session.handled.wrapping_add(1);
            let round_over =
                server.session.handled.wrapping_sub(first) == ROUND_REQUESTS || server.bytes >= ROUND_BYTES;
            if round_over || !(self.requests.is_open() || several_blocks && self.requests.open(ring)?) {
                break served;
            }
        };
        self.wrote = server.wrote;
        let worked = server.bytes > 0 || self.session.handled != first;
        if worked {
            self.session.tap.iter_mut().for_each(|tap| tap.handled_before(self.session.handled));
            self.session.responses.publish(layout.responses());
            layout.handled().store(self.session.handled.into(), Ordering::Release);
            // A fence would hold up the program's reply until the count's cache line is ours. The
            // requester makes up for it: see `Requester::set_asleep`.
            self.link.control.wake_peer_unfenced(layout);
        }
        let starved = served == Served::NoRoom;
        if starved == std::mem::replace(&mut self.starved, starved) {
            return Ok(worked);
        }
        // The requester may have made room just before it could see the flag, so look again.
        layout.starved().store(starved.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
        Ok(true)
    }

    /// Serves what a closed link still holds. A ring's worth is the most that it can.
    pub(super) fn serve_the_rest(&mut self, port: &Port, verbs: &mut Verbs, qps: &mut QpTable) {
        for _ in 0..1024 {
            if !self.serve(port, verbs, qps, Caller::Thread).unwrap_or(false) {
                return;
            }
        }
    }

    #[inline]
    pub(super) fn trade_notes(&mut self, requester: &mut Requester) {
        if self.wrote
            && let Some(outbound) = requester.link_to(self.link.peer, &mut self.opposite)
        {
            outbound.trade_notes((self.note_is_for, self.requests.note()), (self.link.identity, self.session.handled));
        }
    }
}
