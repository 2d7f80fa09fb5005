//! Which READs are converted, and the negotiation that comes before the first.

use std::time::{Duration, Instant};

use nicless_core::{Counter, Fault, Operation, Remote, Verbs};

use super::{Agreement, NoFlow};
use crate::engine::budget::Budget;
use crate::engine::requester::{Kind, Requester};
use crate::engine::segment::{Connection, Peer};
use crate::engine::{Context, PacketIo};
use crate::wire::tid::{SEGMENT, Terms};
use crate::wire::{Body, Reth};

const PAGE: usize = 4096;
/// Not zero, on which some versions of rxe crash.
const GREETING: u32 = 4;

/// Whether small packets reach the flow merged. If each takes a system call of its own, with a vector
/// for 64, the ordinary path is half as fast again.
#[derive(Default)]
pub(super) struct Merging {
    datagrams: u32,
    packets: u32,
    lacking_until: Option<Instant>,
}

impl Merging {
    const SAMPLE: u32 = 2048;
    /// How long a verdict against it stands.
    const PAUSE: Duration = Duration::from_secs(30);

    /// A datagram has brought `bytes`, in packets of `payload`.
    #[inline]
    pub(super) fn note(&mut self, bytes: usize, payload: u32, now: Instant) {
        if payload as usize <= PAGE {
            self.datagrams += 1;
            self.packets += (bytes as u32).div_ceil(payload);
        }
        if self.datagrams == Self::SAMPLE {
            let lacking_until = (self.packets < 2 * self.datagrams).then(|| now + Self::PAUSE);
            *self = Self { lacking_until, ..Self::default() };
        }
    }
}

impl Requester {
    /// A READ that waits is asked about at every ACK, and a visit pages in a sink that is paged on demand.
    fn is_in_whole_pages(&mut self, verbs: &Verbs, at: &Connection, number: u64, length: u32) -> bool {
        self.tid.judged.take_if(|(judged, _)| *judged != number);
        let judge = || {
            let mut odd = 0;
            let visited = verbs.scatter_result(at.id, number, 0, length, |sge| odd |= sge.as_ptr().addr() | sge.len());
            // A key that has gone is reported by the ordinary path.
            (number, visited.is_ok() && odd.is_multiple_of(PAGE))
        };
        self.tid.judged.get_or_insert_with(judge).1
    }

    /// What goes out next on behalf of request `number`, or `None` if it must wait.
    #[inline]
    pub(in crate::engine::requester) fn choose(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        number: u64,
    ) -> Option<Kind> {
        let follows_tid = self.started.back().is_some_and(|request| request.kind == Kind::Tid);
        let wqe = cx.verbs.qp(at.id).sends().wqe(number);
        let length = wqe.length;
        if !matches!(wqe.operation, Operation::Read { .. }) {
            return (!follows_tid).then_some(Kind::Plain);
        }
        let reason = match (at.heard, self.tid.agreement) {
            _ if length <= SEGMENT => Counter::TidUnconvertedShort,
            _ if !(length as usize).is_multiple_of(PAGE) => Counter::TidUnconvertedLength,
            _ if at.terms().is_none() => Counter::TidUnconvertedOff,
            (Peer::Standard, _) | (_, Agreement::Declined) => Counter::TidUnconvertedPeer,
            _ if !self.is_in_whole_pages(cx.verbs, at, number, length) => Counter::TidUnconvertedAlignment,
            _ if self.tid.rests_until.is_some_and(|end| cx.now < end) => Counter::TidUnconvertedUnreachable,
            _ if self.tid.merging.lacking_until.is_some_and(|end| cx.now < end) => Counter::TidUnconvertedUnmerged,
            _ if !follows_tid && !self.started.is_empty() => return None,
            (Peer::Unheard, _) => return Some(Kind::Greeting),
            (_, Agreement::Unasked) => return Some(Kind::Offer),
            _ => match self.take_flow(cx, at, budget) {
                Ok(flow) if follows_tid && self.is_turn_over(&flow, at, budget) => return None,
                Ok(_) => {
                    cx.verbs.count(Counter::TidReads);
                    return Some(Kind::Tid);
                }
                Err(NoFlow::Waiting) => return None,
                Err(NoFlow::NoSocket) => Counter::TidUnconvertedNoSocket,
            },
        };
        if follows_tid {
            return None;
        }
        // It may have been given a flow before the verdict changed.
        self.release_flow(at, budget);
        cx.verbs.count(reason);
        Some(Kind::Plain)
    }

    /// The request of our own that goes ahead of a READ of `from`.
    pub(in crate::engine::requester) fn preamble(kind: Kind, at: &Connection, from: Remote) -> Body {
        match at.terms() {
            Some(terms) if kind == Kind::Offer => terms.offer(),
            _ => Body::ReadRequest(Reth { at: from, length: GREETING }),
        }
    }

    /// Takes the answer to it. A greeting has done its work by drawing one.
    pub(in crate::engine::requester) fn conclude(
        &mut self,
        kind: Kind,
        at: &Connection,
        body: Body,
    ) -> Result<(), Fault> {
        match (kind, body) {
            (Kind::Greeting, Body::ReadResponse { .. }) => {}
            (Kind::Offer, Body::AtomicAcknowledge { original, .. }) => {
                // Path MTUs that differ are left for the ordinary path to explain.
                let theirs = Terms::from_word(original).filter(|theirs| theirs.path_mtu == at.mtu);
                self.tid.agreement = theirs.zip(at.terms()).map_or(Agreement::Declined, |(theirs, ours)| {
                    let longest = ours.longest_payload.min(theirs.longest_payload);
                    Agreement::Payload(longest - longest % at.mtu.bytes())
                });
            }
            _ => return Err(Fault::BadResponse("it answers another kind of request".into())),
        }
        Ok(())
    }
}
