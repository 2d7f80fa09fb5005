//! The requester's side of TID READ, which docs/tid-read.md specifies. This file holds a flow and
//! asks for segments; its neighbours choose the READs, take the responses and recover from trouble.
//!
//! A flow and the RoCE port are two sockets, with no order between them. So the started requests
//! are either all TID READs or none, and a TID READ uses the PSNs of an ordinary one, which it can
//! become at any packet.

mod conversion;
mod receive;
mod recovery;

use std::collections::VecDeque;
use std::time::Instant;

use nicless_core::{Counter, Fault, Operation, Remote};

use super::{Requester, Started};
use crate::engine::budget::Budget;
use crate::engine::flows::FlowSocket;
use crate::engine::segment::Connection;
use crate::engine::{Context, PacketIo};
use crate::wire::tid::{Generation, Request, SEGMENT};
use crate::wire::{Body, Marks, Reth};
use conversion::Merging;

/// More in flight only pushes the data out of the caches before it is read.
const MOST_IN_FLIGHT: u32 = 6 * SEGMENT;
/// While others wait, a flow is given up at the end of a READ, or after this many bytes of one.
const LONGEST_TURN: u64 = 32 * SEGMENT as u64;
/// More than all that is in flight makes, in datagrams of the smallest size.
const MOST_LEFT_OVER: usize = 8192;

#[derive(Default)]
pub(super) struct Tid {
    agreement: Agreement,
    claim: Claim,
    /// Where each request in flight ends.
    asks: VecDeque<u64>,
    /// Data has come through a flow since the last fallback.
    is_proven: bool,
    /// Times that we have gone back since data last came.
    strikes: u8,
    /// The peer has acknowledged a probe, whose answer on the flow is still missing.
    is_echoed: bool,
    /// No READ is converted before this, and each fallback in a row doubles the pause.
    rests_until: Option<Instant>,
    fallbacks: u32,
    merging: Merging,
    /// The latest READ whose SGEs were looked at, and whether they are whole pages.
    judged: Option<(u64, bool)>,
    /// A NAK that has overtaken the data of earlier READs, and the request that it fails.
    rejected: Option<Box<(u64, Fault)>>,
}

#[derive(Clone, Copy, Default)]
enum Agreement {
    #[default]
    Unasked,
    Declined,
    /// The bytes in a full response: a multiple of the path MTU.
    Payload(u32),
}

#[derive(Clone, Copy, Default)]
enum Claim {
    #[default]
    None,
    Waiting,
    Held(Flow),
}

#[derive(Clone, Copy)]
struct Flow {
    index: u8,
    socket: FlowSocket,
    generation: Generation,
    payload: u32,
    /// The packet at which this turn began.
    first: u64,
}

/// Why a queue pair has no flow.
enum NoFlow {
    Waiting,
    NoSocket,
}

impl Tid {
    #[inline]
    pub(super) fn has_flow(&self) -> bool {
        matches!(self.claim, Claim::Held(_))
    }
}

impl Requester {
    fn take_flow(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
    ) -> Result<Flow, NoFlow> {
        let given = match self.tid.claim {
            Claim::Held(flow) => return Ok(flow),
            Claim::Waiting => budget.flows.of(at.id),
            Claim::None => budget.flows.claim(at.id).or_else(|| {
                cx.verbs.count(Counter::TidWaits);
                None
            }),
        };
        self.tid.claim = Claim::Waiting;
        let index = given.ok_or(NoFlow::Waiting)?;
        let (Some(socket), Agreement::Payload(payload)) = (cx.io.open_flow(index), self.tid.agreement) else {
            self.release_flow(at, budget);
            return Err(NoFlow::NoSocket);
        };
        // What the last owner left unread would take the room of our responses.
        for _ in (0..MOST_LEFT_OVER).map_while(|_| cx.io.receive_on_flow(index, &mut budget.buffer)) {
            cx.verbs.count(Counter::TidDroppedStale);
        }
        let flow = Flow { index, socket, generation: budget.flows.new_generation(), payload, first: self.next };
        self.tid.claim = Claim::Held(flow);
        self.window.open_to(2 * at.mtu.packets(SEGMENT));
        Ok(flow)
    }

    pub(in crate::engine) fn release_flow(&mut self, at: &Connection, budget: &mut Budget) {
        if !matches!(std::mem::take(&mut self.tid.claim), Claim::None) {
            budget.flows.release(at.id);
        }
        self.tid.asks.clear();
    }

    /// Whether `flow` is to be passed on once all that was asked for has come.
    fn is_turn_over(&self, flow: &Flow, at: &Connection, budget: &Budget) -> bool {
        let asked = (self.next - flow.first) * u64::from(at.mtu.bytes());
        let is_between_reads = self.started.get(self.cursor).is_none_or(|read| read.first == self.next);
        budget.flows.has_waiters() && asked > 0 && (is_between_reads || asked >= LONGEST_TURN)
    }

    /// Asks for the next part of the TID READ `read`, and returns false if that must wait.
    pub(super) fn ask(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        budget: &mut Budget,
        read: &Started,
    ) -> bool {
        if self.next == self.acked && self.fail_if_rejected(cx, at) {
            return false;
        }
        let flow = match self.take_flow(cx, at, budget) {
            Ok(flow) => flow,
            Err(NoFlow::Waiting) => return false,
            Err(NoFlow::NoSocket) => {
                self.fall_back(cx, at, budget, "no socket could be opened for a flow");
                return true;
            }
        };
        // Nothing slows a responder down, so all that is asked for must fit the flow's socket. If
        // that is small, or the window is, two requests share it, and each is for whole responses.
        let room = Budget::payload_within(flow.socket.capacity, flow.payload).min(MOST_IN_FLIGHT);
        let window = self.window.packets().max(2 * flow.payload / at.mtu.bytes());
        let limit = (room / at.mtu.bytes()).min(window);
        let (segment, response) = (at.mtu.packets(SEGMENT), flow.payload / at.mtu.bytes());
        let size = match (limit / 2).max(1) {
            half if half >= segment => segment,
            half if half > response => half - half % response,
            half => half,
        };
        let (index, flight) = ((self.next - read.first) as u32, (self.next - self.acked) as u32);
        let packets = (size - index % size).min(read.packets - index);
        // A lone packet could be merged into the last datagram of the READ before.
        let may_follow = self.tid.is_proven && packets * at.mtu.bytes() > flow.payload;
        let is_full = flight + packets > limit || self.cursor > 0 && index == 0 && !may_follow;
        if flight > 0 && (is_full || self.is_turn_over(&flow, at, budget)) {
            return false;
        }
        let Operation::Read { from } = cx.verbs.qp(at.id).sends().wqe(read.number).operation else {
            unreachable!("only a READ is converted")
        };
        let address = from.address.wrapping_add((index * at.mtu.bytes()).into());
        self.send_request(cx, at, &flow, Reth { at: Remote { address, ..from }, length: packets * at.mtu.bytes() });
        if self.next < self.frontier {
            cx.verbs.count(Counter::RetransmittedPackets);
            cx.verbs.note_retransmit(at.id);
        } else {
            cx.verbs.count(Counter::TidRequests);
        }
        self.window.time(self.next, cx.now);
        self.next += u64::from(packets);
        self.tid.asks.push_back(self.next);
        self.frontier = self.frontier.max(self.next);
        self.cursor += usize::from(self.next == read.end());
        self.timer.begin(cx.now);
        true
    }

    fn send_request(&self, cx: &mut Context<'_, impl PacketIo>, at: &Connection, flow: &Flow, source: Reth) {
        let request =
            Request { source, generation: flow.generation, port: flow.socket.port, payload: flow.payload as u16 };
        at.send_bare(cx.io, self.psn(self.next), Marks::PLAIN, Body::TidRequest(request));
    }
}
