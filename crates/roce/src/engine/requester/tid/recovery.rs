//! What becomes of TID READs when packets are lost, or a flow brings nothing at all.
//!
//! After a loss everything missing is asked for again, in a new generation. If that keeps failing,
//! the READs go on as ordinary ones, so no fault of a flow ever fails a queue pair.

use std::time::Duration;

use nicless_core::Counter;
use nicless_core::Fault;
use nicless_host::log;

use super::{Agreement, Claim};
use crate::engine::budget::Budget;
use crate::engine::requester::answers::rejected;
use crate::engine::requester::{Kind, Requester};
use crate::engine::segment::Connection;
use crate::engine::{Context, PacketIo};
use crate::wire::{Aeth, Body, Header, Reth, Syndrome};

/// Tries in a row that bring nothing, before smaller packets or the ordinary path are tried.
const MOST_STRIKES: u8 = 4;
/// How long a peer may say nothing at all and keep a flow: if others or a NAK wait, and if not.
const LONGEST_CONTESTED_SILENCE: Duration = Duration::from_millis(100);
const LONGEST_SILENCE: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 8;

impl Requester {
    /// Takes a packet that came to the RoCE port while TID READs are in flight.
    pub(in crate::engine::requester) fn hear_beside_flow(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        header: &Header,
    ) {
        let packet = self.acked.wrapping_add_signed(header.psn.ahead_of(self.psn(self.acked)).into());
        match header.body {
            Body::Acknowledge(Aeth { syndrome: Syndrome::Rejected(rejection), .. })
                if (self.started[0].first..self.frontier).contains(&packet) =>
            {
                let number = self.request_with(packet).number;
                self.tid.rejected = Some(Box::new((number, rejected(rejection))));
                if number == self.started[0].number {
                    self.fail_if_rejected(cx, at);
                }
            }
            Body::Acknowledge(_) if self.timer.take_probe() => self.tid.is_echoed = true,
            _ => cx.verbs.count(Counter::DroppedStaleResponse),
        }
    }

    pub(super) fn fail_if_rejected(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection) -> bool {
        let rejected: Option<(u64, Fault)> = self.tid.rejected.take().map(|rejected| *rejected);
        rejected.map(|(number, fault)| cx.verbs.fail_send(at.id, number, fault)).is_some()
    }

    /// Acts on a silence of the flow, and returns whether that has ended the wait. `is_final` says
    /// that the queue pair would now fail.
    pub(in crate::engine::requester) fn review_flow(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        silent_for: Duration,
        is_final: bool,
    ) -> bool {
        let is_pressing = budget.flows.has_waiters() || self.tid.rejected.is_some();
        let longest = if is_pressing { LONGEST_CONTESTED_SILENCE } else { LONGEST_SILENCE };
        if self.tid.is_echoed {
            self.ask_again(cx, at, budget, Counter::SequenceErrors);
        } else if is_final || silent_for >= longest.max(2 * self.window.probe_delay()) {
            self.fall_back(cx, at, budget, "the peer is silent");
        } else {
            return false;
        }
        true
    }

    /// An empty request is answered on the flow behind all the data, and acknowledged on the RoCE port.
    pub(in crate::engine::requester) fn probe_flow(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection) {
        if let Claim::Held(flow) = self.tid.claim {
            cx.verbs.count(Counter::Probes);
            self.send_request(cx, at, &flow, Reth::default());
        }
    }

    /// The packet `acked` will not come, for the reason that `counter` names.
    pub(super) fn ask_again(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        counter: Counter,
    ) {
        cx.verbs.count(counter);
        if self.fail_if_rejected(cx, at) {
            return;
        }
        let Claim::Held(flow) = &mut self.tid.claim else { return };
        self.timer.end();
        self.tid.strikes += 1;
        if self.tid.strikes == MOST_STRIKES {
            if self.tid.is_proven || flow.payload == at.mtu.bytes() {
                return self.fall_back(cx, at, budget, "the peer answers, but nothing whole reaches the flow");
            }
            // The route may have a smaller MTU than the links at its ends.
            (flow.payload, self.tid.strikes) = (at.mtu.bytes(), 0);
            self.tid.agreement = Agreement::Payload(flow.payload);
        }
        self.window.shrink(self.acked..self.frontier);
        self.go_back(budget);
    }

    /// Disowns all that is in flight on the flow.
    pub(in crate::engine::requester) fn renew_flow(&mut self, budget: &mut Budget) {
        if let Claim::Held(flow) = &mut self.tid.claim {
            flow.generation = budget.flows.new_generation();
            self.tid.asks.clear();
            self.tid.is_echoed = false;
        }
    }

    /// What is missing of the started READs comes by the ordinary path, as do new ones for a while.
    pub(super) fn fall_back(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        why: &str,
    ) {
        if self.fail_if_rejected(cx, at) {
            return;
        }
        let rest = SHORTEST_REST * (1 << self.tid.fallbacks.min(MOST_DOUBLINGS));
        log!(Info, "queue pair {} does without TID READ for {rest:?}: {why} ({})", at.number, at.path.destination);
        cx.verbs.count_by(Counter::TidFallbacks, self.started.len() as u64);
        (self.tid.rests_until, self.tid.fallbacks) = (Some(cx.now + rest), self.tid.fallbacks + 1);
        (self.tid.is_proven, self.tid.is_echoed, self.tid.strikes) = (false, false, 0);
        self.release_flow(at, budget);
        self.started.iter_mut().for_each(|read| read.kind = Kind::Plain);
        self.timer.begin_anew();
        self.window.collapse();
        self.go_back(budget);
    }
}
