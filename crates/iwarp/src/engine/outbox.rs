//! Messages on their way out: cutting them into FPDUs, and keeping track of what the pipe took.

use std::collections::VecDeque;

use nicless_core::{Fault, Remote, Verbs};

use super::batch::Batch;
use super::{Broken, End, Pipe, Scratch, Stream};
use crate::wire::{AtomicRequest, Cause, Header, Opcode, QUEUES, ReadRequest};

/// Sends in one turn; then other streams and threads get theirs.
const SENDS_PER_TURN: usize = 2;
const MAX_FIXED: usize = size_of::<AtomicRequest>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sending {
    Done,
    /// More waits: transmit again when the pipe has room.
    Backlog,
}

#[derive(Clone, Copy)]
pub(super) enum Body {
    /// The payload of this request in the send queue.
    Request(u64),
    /// What the peer's READ asks for.
    Memory(Remote),
    Fixed([u8; MAX_FIXED]),
}

#[derive(Clone, Copy)]
pub(super) struct Message {
    /// That of its first segment, less the length and the last flag.
    pub(super) header: Header,
    pub(super) length: u32,
    pub(super) body: Body,
    /// The request that is done once the pipe has all of this.
    pub(super) finishes: Option<u64>,
}

impl Message {
    pub(super) fn fixed(header: Header, payload: &[u8]) -> Self {
        let mut bytes = [0; MAX_FIXED];
        bytes[..payload.len()].copy_from_slice(payload);
        Self { header, length: payload.len() as u32, body: Body::Fixed(bytes), finishes: None }
    }

    #[inline]
    fn segment(&self, offset: u32, max_payload: u16) -> Header {
        let left = self.length - offset;
        let payload = left.min(max_payload.into());
        let offset = self.header.offset.wrapping_add(offset.into());
        Header { offset, payload: payload as u16, last: payload == left, ..self.header }
    }

    #[inline]
    fn is_response(&self) -> bool {
        matches!(self.header.opcode, Opcode::ReadResponse | Opcode::AtomicResponse)
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    messages: VecDeque<Message>,
    /// Bytes of the first message that are framed and gone.
    offset: u32,
    /// A copy of the rest of a frame that the pipe took in part, so that no revoked key or flushed
    /// request can leave it unfinished; and the request that it finishes.
    unsent: Vec<u8>,
    unsent_finishes: Option<u64>,
    last_msn: [u32; QUEUES],
    /// How many of `messages` answer a READ or an atomic.
    pub(super) responses: usize,
    /// The peer takes no more. What it sent before may still be read.
    refused: bool,
}

impl Outbox {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    /// The number that the next READ or atomic request will have.
    pub(super) fn next_fetch(&self) -> u32 {
        self.last_msn[1].wrapping_add(1)
    }

    #[inline]
    pub(super) fn push(&mut self, mut message: Message) {
        if let Some(queue) = message.header.opcode.queue() {
            self.last_msn[queue] = self.last_msn[queue].wrapping_add(1);
            message.header.msn = self.last_msn[queue];
        }
        self.responses += usize::from(message.is_response());
        self.messages.push_back(message);
    }

    pub(super) fn take_unsent(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.unsent)
    }
}

impl Stream {
    /// Sends what can be sent now. A SEND or WRITE completes once the pipe has its last byte.
    pub fn transmit(&mut self, verbs: &mut Verbs, pipe: &mut impl Pipe, scratch: &mut Scratch) -> Result<Sending, End> {
        if !self.may_send() {
            return Ok(Sending::Done);
        }
        let (mut sends, mut full) = (0, false);
        loop {
            self.queue_requests(verbs)?;
            if self.outbox.refused || self.outbox.messages.is_empty() && self.outbox.unsent.is_empty() {
                return Ok(Sending::Done);
            }
            if full || sends == SENDS_PER_TURN {
                return Ok(Sending::Backlog);
            }
            full = !if self.outbox.unsent.is_empty() {
                sends += 1;
                self.send_batch(verbs, pipe, scratch)?
            } else {
                self.send_rest_of_frame(verbs, pipe)?
            };
        }
    }

    fn taken(&mut self, verbs: &mut Verbs, result: Result<usize, Broken>) -> Result<usize, End> {
        match result {
            Ok(taken) => Ok(taken),
            Err(Broken::Closed) => {
                self.outbox.refused = true;
                Ok(0)
            }
            Err(broken) => Err(self.lose(verbs, broken)),
        }
    }

    /// Returns whether the pipe took it all.
    fn send_rest_of_frame(&mut self, verbs: &mut Verbs, pipe: &mut impl Pipe) -> Result<bool, End> {
        let result = pipe.send(&[self.outbox.unsent[..].into()]);
        let taken = self.taken(verbs, result)?;
        self.outbox.unsent.drain(..taken);
        let whole = self.outbox.unsent.is_empty();
        if let Some(number) = self.outbox.unsent_finishes.take_if(|_| whole) {
            verbs.finish_send(self.qp, number);
        }
        Ok(whole)
    }

    /// Returns whether the pipe took it all.
    #[inline]
    fn send_batch(&mut self, verbs: &mut Verbs, pipe: &mut impl Pipe, scratch: &mut Scratch) -> Result<bool, End> {
        let mut batch = Batch::new(&mut scratch.0, self.terms.crc);
        // A fault behind the first frame is met again when its turn comes.
        if let (Err(fault), 0) = (self.fill(verbs, &mut batch), batch.size()) {
            return Err(self.fail_first_message(verbs, fault));
        }
        let (size, result) = (batch.size(), batch.with_parts(|parts| pipe.send(parts)));
        if let Ok(taken) = result
            && taken < size
        {
            let mut end = 0;
            let _ = self.segments().take_while(|_| taken > 0).find(|(_, _, header)| {
                end += header.frame_size();
                end >= taken
            });
            self.outbox.unsent.resize(end - taken, 0);
            batch.copy_out(taken, &mut self.outbox.unsent);
        }
        let taken = self.taken(verbs, result)?;
        self.advance(verbs, taken);
        Ok(taken == size)
    }

    /// Every segment still to be framed, with its message and its offset in that.
    #[inline]
    fn segments(&self) -> impl Iterator<Item = (&Message, u32, Header)> {
        let (mut index, mut offset) = (0, self.outbox.offset);
        std::iter::from_fn(move || {
            let message = self.outbox.messages.get(index)?;
            let segment @ (_, _, header) = (message, offset, message.segment(offset, self.terms.max_payload));
            (index, offset) = if header.last { (index + 1, 0) } else { (index, offset + u32::from(header.payload)) };
            Some(segment)
        })
    }

    #[inline]
    fn fill<'a>(&self, verbs: &'a Verbs, batch: &mut Batch<'a>) -> Result<(), Fault> {
        for (message, offset, header) in self.segments() {
            if !batch.has_room_for(&header) {
                break;
            }
            let length = u32::from(header.payload);
            batch.frame(&header, |batch| match &message.body {
                Body::Request(number) => verbs.gather(self.qp, *number, offset, length, |bytes| batch.payload(bytes)),
                Body::Memory(from) => {
                    verbs.read_part(self.qp, *from, message.length, offset, length, |part| batch.payload(part.source()))
                }
                Body::Fixed(bytes) => {
                    batch.copy(bytes[..length as usize].into());
                    Ok(())
                }
            })?;
        }
        Ok(())
    }

    /// Moves past every frame of which the pipe has taken a byte.
    #[inline]
    fn advance(&mut self, verbs: &mut Verbs, mut taken: usize) {
        let outbox = &mut self.outbox;
        while taken > 0
            && let Some(message) = outbox.messages.front()
        {
            let header = message.segment(outbox.offset, self.terms.max_payload);
            let whole = taken >= header.frame_size();
            taken = taken.saturating_sub(header.frame_size());
            outbox.offset += u32::from(header.payload);
            if header.last {
                match message.finishes {
                    Some(number) if whole => verbs.finish_send(self.qp, number),
                    later => outbox.unsent_finishes = later,
                }
                outbox.responses -= usize::from(message.is_response());
                outbox.offset = 0;
                outbox.messages.pop_front();
            }
        }
    }

    /// Its memory was deregistered while it waited.
    #[cold]
    fn fail_first_message(&self, verbs: &mut Verbs, fault: Fault) -> End {
        let Some(Body::Request(number)) = self.outbox.messages.front().map(|message| message.body) else {
            // Responses leave in order, so this one answers the oldest request not yet answered.
            let msn = self.sequence.last_fetch().wrapping_sub(self.outbox.responses as u32 - 1);
            let request = Header { msn, payload: size_of::<ReadRequest>() as u16, ..Header::of(Opcode::ReadRequest) };
            return self.deny(verbs, &request, fault);
        };
        verbs.fail_send(self.qp, number, fault);
        End(Some(Cause::LOCAL.into()))
    }
}
