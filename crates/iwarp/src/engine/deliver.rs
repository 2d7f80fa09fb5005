//! What arriving segments mean: DDP's checks, and RDMAP's part as responder and as requester.

use nicless_core::{Arrival, Atomic, Fault, Origin, Remote, Tag, Verbs};
use nicless_host::memory::bytes::Sink;
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::outbox::{Body, Message};
use super::{End, GREETING, Stream};
use crate::wire::{AtomicRequest, AtomicResponse, Cause, Header, Opcode, QUEUES, ReadRequest, ReadyKinds, Role};

/// How far the peer's messages have come. TCP keeps their order, so any gap is the peer's fault.
#[derive(Default)]
pub(super) struct Sequence {
    last_msn: [u32; QUEUES],
    /// The bytes so far of the SEND, the READ response and the WRITE that are under way.
    sent: u32,
    fetched: u32,
    written: u32,
    /// The length of the WRITE to which immediate data would belong.
    last_write: u32,
}

impl Sequence {
    /// The number of the peer's latest READ or atomic request.
    pub(super) fn last_fetch(&self) -> u32 {
        self.last_msn[1]
    }

    /// Whether segments of the same message came before this one.
    #[inline]
    pub(super) fn is_mid_message(&self, header: &Header) -> bool {
        0 < match header.opcode {
            Opcode::Write => self.written,
            Opcode::ReadResponse => self.fetched,
            _ => self.sent,
        }
    }

    #[inline]
    fn admit(&mut self, header: &Header, max_message: u32) -> Result<(), Cause> {
        let Some(queue) = header.opcode.queue() else { return Ok(()) };
        if header.msn != self.last_msn[queue].wrapping_add(1) {
            return Err(Cause::MSN);
        }
        let so_far = if queue == 0 { self.sent } else { 0 };
        if header.offset != so_far.into() || !header.opcode.is_send() && (so_far > 0 || !header.last) {
            return Err(Cause::OFFSET);
        }
        if so_far + u32::from(header.payload) > max_message {
            return Err(Cause::TOO_LONG);
        }
        if header.last {
            self.last_msn[queue] = header.msn;
        }
        Ok(())
    }
}

fn tagged_place(header: &Header) -> Remote {
    Remote { address: header.offset, key: header.stag }
}

impl Stream {
    /// Whether a frame is for RDMAP itself, and not bound for the program's memory.
    #[inline]
    pub(super) fn is_for_rdmap(&self, header: &Header) -> bool {
        match header.opcode {
            Opcode::ReadResponse => false,
            Opcode::Write => self.opens_stream(header, ReadyKinds::WRITE) || self.is_greeting(header),
            opcode if opcode.is_send() => self.opens_stream(header, ReadyKinds::SEND),
            _ => true,
        }
    }

    /// Whether it is the initiator's ready-to-receive, which needs neither a right nor a receive.
    #[inline]
    fn opens_stream(&self, header: &Header, kind: ReadyKinds) -> bool {
        !self.may_send() && self.takes_as_ready(kind) && header.payload == 0 && header.last
    }

    fn takes_as_ready(&self, kind: ReadyKinds) -> bool {
        self.terms.ready.is_some_and(|kinds| kinds.contains(kind))
    }

    #[inline]
    fn is_greeting(&self, header: &Header) -> bool {
        self.greeted.is_none()
            && header.opcode == Opcode::Write
            && header.payload == 0
            && tagged_place(header) == GREETING
    }

    /// Acts on a whole frame for which [`Self::is_for_rdmap`] holds.
    pub(super) fn act_on(&mut self, verbs: &mut Verbs, header: &Header, payload: &[u8]) -> Result<(), End> {
        if header.opcode == Opcode::Terminate {
            return Err(self.terminated(verbs, payload));
        }
        let (is_first, is_greeting) = (!self.may_send(), self.is_greeting(header));
        self.greeted.get_or_insert(is_greeting);
        self.sequence
            .admit(header, verbs.profile().limits.max_message)
            .map_err(|cause| self.violation(verbs, cause, Some(header)))?;
        match header.opcode {
            Opcode::ReadRequest => {
                let request: ReadRequest = self.exactly(verbs, header, payload)?;
                // Intel's and Chelsio's adapters open with an empty READ in revision 1 too, unannounced.
                let is_free = request.length == 0 && (is_first || request.source() == GREETING);
                self.serve_read(verbs, header, request, is_free)
            }
            Opcode::AtomicRequest => {
                let request = self.exactly(verbs, header, payload)?;
                self.serve_atomic(verbs, header, &request)
            }
            Opcode::AtomicResponse => {
                let response = self.exactly(verbs, header, payload)?;
                self.finish_atomic(verbs, header, response)
            }
            Opcode::Immediate | Opcode::ImmediateSolicited => {
                let word: U64 = self.exactly(verbs, header, payload)?;
                self.claim_receive(verbs, header)?;
                self.finish_receive(verbs, header, self.sequence.last_write, Tag::Immediate(word.get() as u32))
            }
            _ => {
                if is_greeting && self.terms.role == Role::Responder {
                    self.greet();
                }
                Ok(())
            }
        }
    }

    fn exactly<T: FromBytes>(&self, verbs: &mut Verbs, header: &Header, payload: &[u8]) -> Result<T, End> {
        T::read_from_bytes(payload).map_err(|_| self.violation(verbs, Cause::STREAM, Some(header)))
    }

    /// The short way for a SEND in one frame. If it returns false, nothing has changed.
    #[inline]
    pub(super) fn take_whole_send(&mut self, verbs: &mut Verbs, header: &Header, payload: &[u8]) -> bool {
        let sequence = &mut self.sequence;
        let is_next = header.msn == sequence.last_msn[0].wrapping_add(1) && header.offset == 0 && sequence.sent == 0;
        let is_plain = header.opcode.is_send() && !header.opcode.invalidates() && header.last;
        let (length, solicited) = (header.payload.into(), header.opcode.solicits());
        let arrival = Arrival { written: false, length, tag: Tag::None, solicited, origin: Origin::default() };
        let is_taken =
            is_next && is_plain && self.greeted.is_some() && verbs.receive_short_send(self.qp, payload.into(), arrival);
        if is_taken {
            (sequence.last_msn[0], sequence.last_write) = (header.msn, 0);
        }
        is_taken
    }

    /// Checks the header of a segment whose payload is to be placed.
    #[inline]
    pub(super) fn begin_segment(&mut self, verbs: &mut Verbs, header: &Header) -> Result<(), End> {
        self.greeted.get_or_insert(false);
        let admitted = if header.opcode == Opcode::ReadResponse {
            self.admit_response(header)
        } else {
            self.sequence.admit(header, verbs.profile().limits.max_message)
        };
        admitted.map_err(|cause| self.violation(verbs, cause, Some(header)))?;
        verbs.note_request(self.qp);
        if header.opcode.is_send() { self.claim_receive(verbs, header) } else { Ok(()) }
    }

    fn admit_response(&self, header: &Header) -> Result<(), Cause> {
        let read = self.awaited.front().filter(|oldest| oldest.response == header.opcode).ok_or(Cause::OPCODE)?;
        let end = self.sequence.fetched + u32::from(header.payload);
        let is_in_place = header.payload == 0 || header.offset == self.sequence.fetched.into();
        if header.payload > 0 && header.stag != read.msn {
            Err(Cause::TAGGED_STAG)
        } else if !is_in_place || end > read.length || header.last && end < read.length {
            Err(Cause::TAGGED_BOUNDS)
        } else {
            Ok(())
        }
    }

    /// Visits where `length` bytes at `offset` in an admitted segment's payload belong.
    #[inline]
    pub(super) fn targets(
        &self,
        verbs: &Verbs,
        header: &Header,
        offset: u16,
        length: u16,
        visit: impl FnMut(Sink<'_>),
    ) -> Result<(), Fault> {
        let in_message = header.offset as u32;
        match header.opcode {
            Opcode::Write => verbs.write_part(
                self.qp,
                tagged_place(header),
                header.payload.into(),
                offset.into(),
                length.into(),
                visit,
            ),
            Opcode::ReadResponse => self.oldest_fetch().filter(|_| length > 0).map_or(Ok(()), |number| {
                verbs.scatter_result(self.qp, number, in_message + u32::from(offset), length.into(), visit)
            }),
            _ => verbs.scatter_receive(self.qp, in_message + u32::from(offset), length.into(), visit),
        }
    }

    #[inline]
    pub(super) fn oldest_fetch(&self) -> Option<u64> {
        self.awaited.front()?.number
    }

    /// All of a segment's payload is placed.
    #[inline]
    pub(super) fn end_segment(&mut self, verbs: &mut Verbs, header: &Header) -> Result<(), End> {
        let so_far = match header.opcode {
            Opcode::Write => &mut self.sequence.written,
            Opcode::ReadResponse => &mut self.sequence.fetched,
            _ => &mut self.sequence.sent,
        };
        *so_far = so_far.saturating_add(header.payload.into());
        if !header.last {
            return Ok(());
        }
        let length = std::mem::take(so_far);
        match header.opcode {
            Opcode::Write => {
                self.sequence.last_write = length;
                verbs.note_served(self.qp, length);
            }
            Opcode::ReadResponse => self.finish_fetch(verbs),
            opcode => {
                let tag = if opcode.invalidates() { Tag::Invalidate(header.stag) } else { Tag::None };
                return self.finish_receive(verbs, header, length, tag);
            }
        }
        Ok(())
    }

    #[inline]
    fn claim_receive(&self, verbs: &mut Verbs, header: &Header) -> Result<(), End> {
        if verbs.claim_receive(self.qp) { Ok(()) } else { Err(self.deny(verbs, header, Fault::NoReceive)) }
    }

    #[inline]
    fn finish_receive(&mut self, verbs: &mut Verbs, header: &Header, length: u32, tag: Tag) -> Result<(), End> {
        self.sequence.last_write = 0;
        let (written, solicited) = (!header.opcode.is_send(), header.opcode.solicits());
        let arrival = Arrival { written, length, tag, solicited, origin: Origin::default() };
        verbs.finish_receive(self.qp, arrival).map_err(|fault| self.deny(verbs, header, fault))
    }

    fn finish_fetch(&mut self, verbs: &mut Verbs) {
        if let Some(number) = self.awaited.pop_front().and_then(|oldest| oldest.number) {
            verbs.finish_send(self.qp, number);
        }
    }

    fn finish_atomic(&mut self, verbs: &mut Verbs, header: &Header, response: AtomicResponse) -> Result<(), End> {
        let oldest =
            self.awaited.front().filter(|oldest| oldest.response == header.opcode && response.id == oldest.msn);
        let Some(number) = oldest.and_then(|oldest| oldest.number) else {
            return Err(self.violation(verbs, Cause::OPCODE, Some(header)));
        };
        let placed = verbs.place_result(self.qp, number, 0, response.original.get().to_ne_bytes()[..].into());
        placed.map_err(|fault| self.fail_placing(verbs, header, fault))?;
        self.finish_fetch(verbs);
        Ok(())
    }

    /// A depth of 0 is the core's to refuse.
    fn check_depth(&self, verbs: &Verbs) -> Result<(), Fault> {
        let depth = verbs.qp(self.qp).attributes().responder_depth;
        if self.outbox.responses < depth.max(1).into() { Ok(()) } else { Err(Fault::TooManyReads { depth }) }
    }

    /// A READ that `is_free` belongs to the handshake, and needs no right.
    fn serve_read(
        &mut self,
        verbs: &mut Verbs,
        header: &Header,
        request: ReadRequest,
        is_free: bool,
    ) -> Result<(), End> {
        let (from, length) = (request.source(), request.length.get());
        let allowed = self
            .check_depth(verbs)
            .and_then(|()| if is_free { Ok(()) } else { verbs.read_part(self.qp, from, length, 0, 0, drop) });
        if let Err(fault) = allowed {
            let mut end = self.deny(verbs, header, fault);
            end.0.iter_mut().for_each(|terminate| terminate.read = Some(request));
            return Err(end);
        }
        if !is_free {
            verbs.note_served(self.qp, length);
        }
        let (stag, offset) = (request.sink_stag.get(), request.sink_offset.get());
        let empty = Message::fixed(Header { stag, offset, ..Header::of(Opcode::ReadResponse) }, &[]);
        self.outbox.push(if length == 0 { empty } else { Message { length, body: Body::Memory(from), ..empty } });
        Ok(())
    }

    fn serve_atomic(&mut self, verbs: &mut Verbs, header: &Header, request: &AtomicRequest) -> Result<(), End> {
        let original = self.check_depth(verbs).and_then(|()| self.perform(verbs, request));
        let original = original.map_err(|fault| self.deny(verbs, header, fault))?;
        verbs.note_served(self.qp, 8);
        let response = AtomicResponse { id: request.id, original: original.into() };
        self.outbox.push(Message::fixed(Header::of(Opcode::AtomicResponse), response.as_bytes()));
        Ok(())
    }

    /// By compare-and-swap, since RFC 7306's masks are beyond the verbs' own two operations.
    fn perform(&self, verbs: &Verbs, request: &AtomicRequest) -> Result<u64, Fault> {
        let mut compare = 0;
        loop {
            let swap = request.applied_to(compare).ok_or_else(|| Fault::InvalidRequest("an unknown atomic".into()))?;
            let found = verbs.perform_atomic(self.qp, request.target(), Atomic::CompareSwap { compare, swap })?;
            if std::mem::replace(&mut compare, found) == found {
                return Ok(found);
            }
        }
    }
}
