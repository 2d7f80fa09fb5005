//! What arriving segments mean: DDP's checks, and RDMAP's part as responder and as requester.

use nicless_core::{Data, Declined, Fault, MessageEnd, Origin, Remote, Tag, Verbs};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::tx::{Body, Message};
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

    /// The bytes in earlier segments of the message that `header` belongs to.
    #[inline]
    pub(super) fn so_far(&mut self, header: &Header) -> &mut u32 {
        match header.opcode {
            Opcode::Write => &mut self.written,
            Opcode::ReadResponse => &mut self.fetched,
            _ => &mut self.sent,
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

#[inline]
fn message_end(header: &Header, length: u32) -> MessageEnd {
    let tag = if header.opcode.invalidates() { Tag::Invalidate(header.stag) } else { Tag::None };
    MessageEnd { length, tag, solicited: header.opcode.solicits(), origin: Origin::default() }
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
                let end = message_end(header, std::mem::take(&mut self.sequence.last_write));
                let served =
                    verbs.serve_immediate(self.qp, MessageEnd { tag: Tag::Immediate(word.get() as u32), ..end });
                served.map_err(|declined| self.fail_placing(verbs, header, declined))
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

    /// Checks the header of a segment whose payload is to be placed.
    #[inline]
    pub(super) fn begin_segment(&mut self, verbs: &mut Verbs, header: &Header) -> Result<(), End> {
        self.greeted.get_or_insert(false);
        let admitted = if header.opcode == Opcode::ReadResponse {
            self.admit_response(header)
        } else {
            self.sequence.admit(header, verbs.profile().limits.max_message)
        };
        admitted.map_err(|cause| self.violation(verbs, cause, Some(header)))
    }

    fn admit_response(&self, header: &Header) -> Result<(), Cause> {
        let read = self.outstanding.front().filter(|oldest| oldest.response == header.opcode).ok_or(Cause::OPCODE)?;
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

    /// Places the bytes at `offset` in an admitted segment's payload. They may be its last, or none.
    #[inline]
    pub(super) fn place(
        &mut self,
        verbs: &mut Verbs,
        header: &Header,
        offset: u16,
        data: Data<'_>,
        ends_segment: bool,
    ) -> Result<(), End> {
        let length = self.sequence.so_far(header).saturating_add(header.payload.into());
        let end = (ends_segment && header.last).then(|| message_end(header, length));
        let in_message = || header.offset as u32 + u32::from(offset);
        let served = match header.opcode {
            Opcode::Write => {
                verbs.serve_write(self.qp, (tagged_place(header), header.payload.into()), offset.into(), data, end)
            }
            Opcode::ReadResponse if header.payload == 0 => Ok(()),
            Opcode::ReadResponse => self.place_response(verbs, in_message(), data).map_err(Declined::from),
            _ => verbs.serve_send(self.qp, in_message(), data, end),
        };
        served.map_err(|declined| self.fail_placing(verbs, header, declined))?;
        if ends_segment {
            *self.sequence.so_far(header) = if header.last { 0 } else { length };
        }
        match (end, header.opcode) {
            (None, _) => {}
            (_, Opcode::Write) => self.sequence.last_write = length,
            (_, Opcode::ReadResponse) => self.finish_fetch(verbs),
            _ => self.sequence.last_write = 0,
        }
        Ok(())
    }

    fn place_response(&self, verbs: &Verbs, offset: u32, data: Data<'_>) -> Result<(), Fault> {
        let Some(number) = self.oldest_fetch() else { return Ok(()) };
        match data {
            Data::Bytes(bytes) => verbs.place_result(self.qp, number, offset, bytes),
            Data::Pulled { length, fill } => {
                verbs.scatter_result(self.qp, number, offset, length, |sink| _ = fill(sink))
            }
        }
    }

    #[inline]
    pub(super) fn oldest_fetch(&self) -> Option<u64> {
        self.outstanding.front()?.number
    }

    fn finish_fetch(&mut self, verbs: &mut Verbs) {
        if let Some(number) = self.outstanding.pop_front().and_then(|oldest| oldest.number) {
            verbs.finish_send(self.qp, number);
        }
    }

    fn finish_atomic(&mut self, verbs: &mut Verbs, header: &Header, response: AtomicResponse) -> Result<(), End> {
        let oldest =
            self.outstanding.front().filter(|oldest| oldest.response == header.opcode && response.id == oldest.msn);
        let Some(number) = oldest.and_then(|oldest| oldest.number) else {
            return Err(self.violation(verbs, Cause::OPCODE, Some(header)));
        };
        let placed = verbs.place_result(self.qp, number, 0, response.original.get().to_ne_bytes()[..].into());
        placed.map_err(|fault| self.fail_placing(verbs, header, fault.into()))?;
        self.finish_fetch(verbs);
        Ok(())
    }

    /// A depth of 0 is the core's to refuse.
    fn check_depth(&self, verbs: &Verbs) -> Result<(), Fault> {
        let depth = verbs.qp(self.qp).attributes().responder_depth;
        if self.tx.responses < depth.max(1).into() { Ok(()) } else { Err(Fault::TooManyReads { depth }) }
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
            .and_then(|()| if is_free { Ok(()) } else { verbs.serve_read(self.qp, from, length) });
        if let Err(fault) = allowed {
            let mut end = self.deny(verbs, header, fault);
            end.0.iter_mut().for_each(|terminate| terminate.read = Some(request));
            return Err(end);
        }
        let (stag, offset) = (request.sink_stag.get(), request.sink_offset.get());
        let empty = Message::fixed(Header { stag, offset, ..Header::of(Opcode::ReadResponse) }, &[]);
        self.tx.push(if length == 0 { empty } else { Message { length, body: Body::Memory(from), ..empty } });
        Ok(())
    }

    fn serve_atomic(&mut self, verbs: &mut Verbs, header: &Header, request: &AtomicRequest) -> Result<(), End> {
        let original = self.check_depth(verbs).and_then(|()| {
            request.applied_to(0).ok_or_else(|| Fault::InvalidRequest("an unknown atomic".into()))?;
            verbs.serve_atomic_with(self.qp, request.target(), |old| request.applied_to(old).unwrap_or(old))
        });
        let original = original.map_err(|fault| self.deny(verbs, header, fault))?;
        let response = AtomicResponse { id: request.id, original: original.into() };
        self.tx.push(Message::fixed(Header::of(Opcode::AtomicResponse), response.as_bytes()));
        Ok(())
    }
}
