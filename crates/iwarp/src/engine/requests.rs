//! Turning the send queue's requests into RDMAP messages.

use nicless_core::{Fault, Operation, Remote, SendFlags, Tag, Verbs, Wqe};
use zerocopy::IntoBytes;

use super::tx::{Body, Message};
use super::{End, GREETING, Stream};
use crate::wire::{AtomicRequest, Cause, Header, Opcode, ReadRequest};

/// Requests are started this far ahead of TCP: enough to fill a send with small ones.
const MOST_QUEUED: usize = 256;

/// A READ or atomic that is not yet answered in full.
#[derive(Clone, Copy)]
pub(super) struct Outstanding {
    /// `None` for a READ of our own making.
    pub(super) number: Option<u64>,
    /// Also its sink's STag, or its request identifier: responses come in order, so no real key
    /// needs to be shown to the peer.
    pub(super) msn: u32,
    pub(super) length: u32,
    pub(super) response: Opcode,
}

fn write_header(to: Remote) -> Header {
    Header { stag: to.key, offset: to.address, ..Header::of(Opcode::Write) }
}

impl Stream {
    pub(super) fn greet(&mut self) {
        self.tx.push(Message::fixed(write_header(GREETING), &[]));
    }

    /// Sends an empty READ, which any peer answers.
    pub(super) fn probe(&mut self) {
        self.queue_read(None, GREETING, 0);
    }

    /// Queues a TCP segment's worth of empty WRITEs, which any peer ignores, unless more is to be sent anyway.
    /// TCP delays no ACK for more than one segment (RFC 5681, 4.2). An empty READ would need a read depth.
    pub fn solicit_ack(&mut self) {
        let header = Header::of(Opcode::Write);
        if self.tx.len() == 0 {
            let bytes = usize::from(self.terms.max_payload) + 2 * Header::MAX;
            (0..bytes.div_ceil(header.frame_size())).for_each(|_| self.tx.push(Message::fixed(header, &[])));
        }
    }

    #[inline]
    pub(super) fn queue_requests(&mut self, verbs: &mut Verbs) -> Result<(), End> {
        while self.tx.len() < MOST_QUEUED
            && let Some(number) = self.held.take().or_else(|| verbs.start_send(self.qp))
        {
            let wqe = verbs.qp(self.qp).sends().wqe(number);
            match self.may_queue(wqe) {
                Ok(true) => self.queue(number, wqe),
                // In its turn, so that the requests before it still succeed.
                Err(fault) if number == verbs.qp(self.qp).sends().head() => verbs.fail_send(self.qp, number, fault),
                Ok(false) | Err(_) => {
                    self.held = Some(number);
                    break;
                }
            }
        }
        if verbs.qp(self.qp).state().sends() { Ok(()) } else { Err(End(Some(Cause::LOCAL.into()))) }
    }

    #[inline]
    fn may_queue(&mut self, wqe: &Wqe) -> Result<bool, Fault> {
        if matches!(wqe.operation, Operation::Atomic { .. } | Operation::Write { immediate: Some(_), .. }) {
            let Some(greeted) = self.greeted else {
                // A greeting would come before any response.
                if self.outstanding.is_empty() {
                    self.probe();
                }
                return Ok(false);
            };
            if !greeted {
                return Err(Fault::PeerLacks(
                    "atomics and immediate data (RFC 7306), which on iWARP only another nicless is known to have",
                ));
            }
        }
        if wqe.operation.fetches() && self.terms.peer_depth == 0 {
            return Err(Fault::PeerLacks("room for a READ or an atomic: it connected with responder_resources 0"));
        }
        Ok(!wqe.operation.fetches() || self.outstanding.len() < self.terms.peer_depth.into())
    }

    #[inline]
    fn queue(&mut self, number: u64, wqe: &Wqe) {
        let solicited = wqe.flags.contains(SendFlags::SOLICITED);
        let carrying = |header| Message { header, length: wqe.length, body: Body::Request(number), finishes: None };
        let last = match wqe.operation {
            Operation::Send { tag: Tag::Invalidate(stag) } => {
                let opcode = if solicited { Opcode::SendSolicitedInvalidate } else { Opcode::SendInvalidate };
                carrying(Header { stag, ..Header::of(opcode) })
            }
            Operation::Send { .. } => {
                carrying(Header::of(if solicited { Opcode::SendSolicited } else { Opcode::Send }))
            }
            Operation::Write { to, immediate: None } => carrying(write_header(to)),
            Operation::Write { to, immediate: Some(word) } => {
                self.tx.push(carrying(write_header(to)));
                let opcode = if solicited { Opcode::ImmediateSolicited } else { Opcode::Immediate };
                Message::fixed(Header::of(opcode), &u64::from(word).to_be_bytes())
            }
            Operation::Read { from } => return self.queue_read(Some(number), from, wqe.length),
            Operation::Atomic { at, atomic } => {
                let request = AtomicRequest::new(self.expect(Some(number), Opcode::AtomicResponse, 8), at, atomic);
                return self.tx.push(Message::fixed(Header::of(Opcode::AtomicRequest), request.as_bytes()));
            }
            _ => unreachable!("the core starts no local request, and none that the device lacks"),
        };
        self.tx.push(Message { finishes: Some(number), ..last });
    }

    fn queue_read(&mut self, number: Option<u64>, from: Remote, length: u32) {
        let request = ReadRequest {
            sink_stag: self.expect(number, Opcode::ReadResponse, length).into(),
            sink_offset: 0.into(),
            length: length.into(),
            source_stag: from.key.into(),
            source_offset: from.address.into(),
        };
        self.tx.push(Message::fixed(Header::of(Opcode::ReadRequest), request.as_bytes()));
    }

    /// Notes the request that is queued next, and returns its message number.
    fn expect(&mut self, number: Option<u64>, response: Opcode, length: u32) -> u32 {
        let msn = self.tx.next_fetch();
        self.outstanding.push_back(Outstanding { number, msn, length, response });
        msn
    }
}
