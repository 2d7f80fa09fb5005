//! Messages on their way out: cutting them into FPDUs, and keeping track of what TCP took and
//! of what the peer has acknowledged.

use std::collections::VecDeque;

use nicless_core::{Fault, Remote, Verbs};
use rustix::io::Errno;

use super::batch::Batch;
use super::{ByteStream, End, Scratch, Stream};
use crate::wire::{AtomicRequest, Cause, Header, Opcode, QUEUES, ReadRequest};

/// Sends in one turn; then other streams and threads get theirs.
const SENDS_PER_TURN: usize = 2;
const MAX_FIXED: usize = size_of::<AtomicRequest>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sending {
    Done,
    /// More waits: transmit again when TCP has room.
    Blocked,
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
    /// The request that is done once the peer has acknowledged all of this.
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
pub(super) struct TxQueue {
    messages: VecDeque<Message>,
    /// Bytes of the first message that are framed and gone.
    offset: u32,
    /// A copy of the rest of a frame that TCP took in part, so that no revoked key or flushed
    /// request can leave it unfinished.
    unsent: Vec<u8>,
    /// The bytes of all frames that TCP has, or that end in `unsent`.
    framed: u64,
    /// Requests that have been framed, each behind the value of `framed` at its end.
    unacknowledged: VecDeque<(u64, u64)>,
    last_msn: [u32; QUEUES],
    /// How many of `messages` answer a READ or an atomic.
    pub(super) responses: usize,
    /// Why TCP takes no more. What the peer sent before must still be read.
    pub(super) refused: Option<Errno>,
    /// TCP could not read a zero-copy payload. Copying the next batch shows which, and why.
    must_copy: bool,
    /// The first message has failed, and waits for the requests before it to complete.
    failed: Option<Box<Failure>>,
}

struct Failure {
    fault: Fault,
    /// TCP has a part of a frame, so not even a Terminate can follow.
    in_mid_frame: bool,
}

impl TxQueue {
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
    /// Sends what can be sent now.
    pub fn transmit(
        &mut self,
        verbs: &mut Verbs,
        tcp: &mut impl ByteStream,
        scratch: &mut Scratch,
    ) -> Result<Sending, End> {
        if !self.may_send() {
            return Ok(Sending::Done);
        }
        let (mut sends, mut full) = (0, false);
        loop {
            self.queue_requests(verbs)?;
            let tx = &mut self.tx;
            if let Some(failure) = tx.failed.take_if(|_| tx.unacknowledged.is_empty()) {
                return Err(self.fail_first_message(verbs, *failure));
            }
            if tx.refused.is_some() || tx.failed.is_some() || tx.messages.is_empty() && tx.unsent.is_empty() {
                return Ok(Sending::Done);
            }
            if full || sends == SENDS_PER_TURN {
                return Ok(Sending::Blocked);
            }
            full = !if tx.unsent.is_empty() {
                sends += 1;
                self.send_batch(verbs, tcp, scratch)
            } else {
                self.send_rest_of_frame(tcp)
            };
        }
    }

    #[inline]
    pub fn awaits_ack(&self) -> bool {
        !self.tx.unacknowledged.is_empty()
    }

    /// Completes the SENDs and WRITEs whose last byte the peer has acknowledged, and says whether there
    /// were any. Any sooner would be untrue: a closed socket drops what it holds when it is sent a byte.
    #[inline]
    pub fn complete_acknowledged(&mut self, verbs: &mut Verbs, tcp: &mut impl ByteStream) -> bool {
        if !self.awaits_ack() {
            return false;
        }
        let tx = &mut self.tx;
        let in_doubt = tx.unsent.len().saturating_add(tcp.unacknowledged());
        let (arrived, before) = (tx.framed.saturating_sub(in_doubt as u64), tx.unacknowledged.len());
        while let Some((_, number)) = tx.unacknowledged.pop_front_if(|(end, _)| *end <= arrived) {
            verbs.finish_send(self.qp, number);
        }
        tx.unacknowledged.len() < before
    }

    /// Returns whether TCP took it all.
    fn send_rest_of_frame(&mut self, tcp: &mut impl ByteStream) -> bool {
        match tcp.send(&[self.tx.unsent[..].into()]) {
            Ok(taken) => _ = self.tx.unsent.drain(..taken),
            Err(error) => self.tx.refused = Some(error),
        }
        self.tx.unsent.is_empty()
    }

    /// Returns false if TCP is full.
    #[inline]
    fn send_batch(&mut self, verbs: &Verbs, tcp: &mut impl ByteStream, scratch: &mut Scratch) -> bool {
        let allows_zero_copy = !std::mem::take(&mut self.tx.must_copy);
        let mut batch = Batch::new(&mut scratch.0, self.terms.crc, allows_zero_copy);
        // A fault behind the first frame is met again when its turn comes.
        if let (Err(fault), 0) = (self.fill(verbs, &mut batch, usize::MAX), batch.size()) {
            self.tx.failed = Some(Box::new(Failure { fault, in_mid_frame: false }));
            return true;
        }
        let taken = match batch.with_parts(|parts| tcp.send(parts)) {
            Ok(taken) => taken,
            Err(Errno::FAULT) if batch.as_copied().is_none() => {
                self.tx.must_copy = true;
                return true;
            }
            Err(error) => {
                self.tx.refused = Some(error);
                return false;
            }
        };
        let (is_all, begun) = (taken == batch.size(), self.advance(taken));
        match (begun, batch.as_copied()) {
            (0, _) => {}
            (_, Some(bytes)) => self.keep_rest_of_frame(&bytes[taken - begun..], begun),
            (_, None) => self.copy_rest_of_frame(verbs, scratch, begun),
        }
        is_all
    }

    /// TCP has `begun` bytes of the next frame, with which `frames` starts.
    fn keep_rest_of_frame(&mut self, frames: &[u8], begun: usize) {
        let size = self.segments().next().map_or(begun, |(_, _, header)| header.frame_size());
        self.tx.unsent.extend_from_slice(&frames[begun..size]);
        self.advance(size);
    }

    /// The same for a zero-copy frame. TCP may have stopped because it could not read on.
    #[inline(never)]
    fn copy_rest_of_frame(&mut self, verbs: &Verbs, scratch: &mut Scratch, begun: usize) {
        let mut batch = Batch::new(&mut scratch.0, self.terms.crc, false);
        match self.fill(verbs, &mut batch, 1) {
            Ok(()) => self.keep_rest_of_frame(batch.as_copied().expect("all was copied"), begun),
            Err(fault) => self.tx.failed = Some(Box::new(Failure { fault, in_mid_frame: true })),
        }
    }

    /// Every segment still to be framed, with its message and its offset in that.
    #[inline]
    fn segments(&self) -> impl Iterator<Item = (&Message, u32, Header)> {
        let (mut index, mut offset) = (0, self.tx.offset);
        std::iter::from_fn(move || {
            let message = self.tx.messages.get(index)?;
            let segment @ (_, _, header) = (message, offset, message.segment(offset, self.terms.max_payload));
            (index, offset) = if header.last { (index + 1, 0) } else { (index, offset + u32::from(header.payload)) };
            Some(segment)
        })
    }

    #[inline]
    fn fill<'a>(&self, verbs: &'a Verbs, batch: &mut Batch<'a>, most_frames: usize) -> Result<(), Fault> {
        for (message, offset, header) in self.segments().take(most_frames) {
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

    /// Moves past the whole frames in `taken` bytes, and returns how many bytes are left over.
    #[inline]
    fn advance(&mut self, mut taken: usize) -> usize {
        let tx = &mut self.tx;
        while let Some(message) = tx.messages.front()
            && let header = message.segment(tx.offset, self.terms.max_payload)
            && let Some(left) = taken.checked_sub(header.frame_size())
        {
            taken = left;
            tx.framed += header.frame_size() as u64;
            tx.offset += u32::from(header.payload);
            if header.last {
                if let Some(number) = message.finishes {
                    tx.unacknowledged.push_back((tx.framed, number));
                }
                tx.responses -= usize::from(message.is_response());
                tx.offset = 0;
                tx.messages.pop_front();
            }
        }
        taken
    }

    /// Its memory was deregistered or taken away while it waited.
    #[cold]
    fn fail_first_message(&self, verbs: &mut Verbs, Failure { fault, in_mid_frame }: Failure) -> End {
        let End(terminate) = self.blame_first_message(verbs, fault);
        End(terminate.filter(|_| !in_mid_frame))
    }

    fn blame_first_message(&self, verbs: &mut Verbs, fault: Fault) -> End {
        let Some(Body::Request(number)) = self.tx.messages.front().map(|message| message.body) else {
            // Responses leave in order, so this one answers the oldest request not yet answered.
            let msn = self.sequence.last_fetch().wrapping_sub(self.tx.responses as u32 - 1);
            let request = Header { msn, payload: size_of::<ReadRequest>() as u16, ..Header::of(Opcode::ReadRequest) };
            return self.deny(verbs, &request, fault);
        };
        verbs.fail_send(self.qp, number, fault);
        End(Some(Cause::LOCAL.into()))
    }
}
