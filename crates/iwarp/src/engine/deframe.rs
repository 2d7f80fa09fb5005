//! Finding FPDUs in a stream that may be split at any byte, and steering their payload.
//!
//! Without a CRC, a large payload goes from TCP straight to its target. With one, a frame is
//! whole and checked before any of it is placed (RFC 5044, 4.4).

use nicless_core::{Data, Verbs};
use nicless_host::memory::bytes::Sink;
use rustix::io::Errno;

use super::{ByteStream, End, Scratch, Stream};
use crate::wire::{self, Cause, Header};

/// Receives in one turn; then other streams and threads get theirs.
const RECEIVES_PER_TURN: usize = 16;
/// Below this, copying a payload costs less than a receive of its own.
const DIRECT_FROM: u16 = 12 * 1024;
/// The end of a payload is always copied, so that it lands last and whole.
const LAST_WORD: u16 = 8;
/// Room for that, the trailer, and a next frame that is short or the header of one that is not.
const LOOK_AHEAD: usize = 128;

#[derive(Default)]
pub(super) struct Deframer {
    /// Bytes that can be acted on only with those that follow.
    carried: Vec<u8>,
    /// The segment whose payload is arriving, and how much of that is placed.
    placing: Option<(Header, u16)>,
    /// The last segment was large, so the next probably is.
    in_bulk: bool,
}

impl Stream {
    /// Takes and acts on what has arrived, and says whether there was any.
    pub fn receive(
        &mut self,
        verbs: &mut Verbs,
        tcp: &mut impl ByteStream,
        scratch: &mut Scratch,
    ) -> Result<bool, End> {
        for turn in 0..RECEIVES_PER_TURN {
            let carried = self.deframer.carried.len();
            let room = if self.deframer.in_bulk { LOOK_AHEAD } else { wire::MAX_FRAME };
            let (direct, received) = self.read(verbs, tcp, &mut scratch.0[carried..][..room])?;
            if received == Ok(0) {
                return Ok(turn > 0);
            }
            // A request completes before the answer to it, and before the end of the stream flushes it.
            self.complete_acknowledged(verbs, tcp);
            let received = match received {
                Ok(received) => received,
                // Copying the payload shows which buffer is at fault, and why.
                Err(Errno::FAULT) if direct > 0 => {
                    self.deframer.in_bulk = false;
                    continue;
                }
                Err(error) => return Err(self.lose(verbs, error)),
            };
            if let Some((_, placed)) = &mut self.deframer.placing {
                *placed += received.min(direct) as u16;
            }
            scratch.0[..carried].copy_from_slice(&self.deframer.carried);
            let rest = self.digest(verbs, &scratch.0[..carried + received.saturating_sub(direct)])?;
            self.deframer.carried.clear();
            self.deframer.carried.extend_from_slice(rest);
            if received < direct + room {
                break;
            }
        }
        Ok(true)
    }

    /// Returns how many bytes were aimed at their target, ahead of `room`, and how many came.
    #[inline]
    fn read(
        &mut self,
        verbs: &mut Verbs,
        tcp: &mut impl ByteStream,
        room: &mut [u8],
    ) -> Result<(usize, Result<usize, Errno>), End> {
        let room = Sink::from(room);
        Ok(match self.deframer.placing {
            Some((header, placed)) if self.deframer.in_bulk && header.payload - placed > LAST_WORD => {
                let length = header.payload - placed - LAST_WORD;
                // The kernel fills one buffer, while the core has it open. `room` follows only the last.
                let mut first = None;
                let fill = &mut |target: Sink<'_>| {
                    first.get_or_insert_with(|| {
                        let count = if target.len() == usize::from(length) { 2 } else { 1 };
                        (target.len(), tcp.receive(&[target, room][..count]))
                    });
                    true
                };
                self.place(verbs, &header, placed, Data::Pulled { length: length.into(), fill }, false)?;
                first.unwrap_or((0, Ok(0)))
            }
            _ => (0, tcp.receive(&[room])),
        })
    }

    /// Acts on as much of `bytes` as it can, and returns the rest.
    #[inline]
    fn digest<'a>(&mut self, verbs: &mut Verbs, mut bytes: &'a [u8]) -> Result<&'a [u8], End> {
        loop {
            let (header, placed) = match self.deframer.placing.take() {
                Some(placing) => placing,
                None => {
                    let Some(header) = self.next_header(verbs, bytes)? else { return Ok(bytes) };
                    if self.is_for_rdmap(&header) {
                        let Some((frame, rest)) = bytes.split_at_checked(header.frame_size()) else { return Ok(bytes) };
                        self.deframer.in_bulk = false;
                        self.act_on(verbs, &header, &frame[header.size()..][..header.payload.into()])?;
                        bytes = rest;
                        continue;
                    }
                    self.begin_segment(verbs, &header)?;
                    self.deframer.in_bulk = header.payload >= DIRECT_FROM && !self.terms.crc
                        || self.deframer.in_bulk && header.last && *self.sequence.so_far(&header) > 0;
                    bytes = &bytes[header.size()..];
                    (header, 0)
                }
            };
            let left = usize::from(header.payload - placed);
            let is_whole = bytes.len() >= left + header.trailer();
            let length = if is_whole { left } else { bytes.len().min(left.saturating_sub(LAST_WORD.into())) };
            self.place(verbs, &header, placed, Data::Bytes(bytes[..length].into()), is_whole)?;
            if !is_whole {
                self.deframer.placing = Some((header, placed + length as u16));
                return Ok(&bytes[length..]);
            }
            bytes = &bytes[left + header.trailer()..];
        }
    }

    #[inline]
    fn next_header(&self, verbs: &mut Verbs, bytes: &[u8]) -> Result<Option<Header>, End> {
        if self.terms.crc {
            let Some(frame) = bytes.first_chunk().and_then(|&field| bytes.get(..wire::frame_length(field))) else {
                return Ok(None);
            };
            if !wire::crc_holds(frame) {
                return Err(self.violation(verbs, Cause::CRC, None));
            }
        }
        Header::parse(bytes).map_err(|cause| self.violation(verbs, cause, None))
    }
}
