//! What a responder owes its peer's flow: the responses to TID READ requests, in the order asked.

use std::collections::VecDeque;

use nicless_core::{Fault, Psn};

use super::queue_pair::Quota;
use super::segment::Connection;
use super::{Context, PacketIo};
use crate::wire::tid::Request;
use crate::wire::{Body, Marks};

/// Well above what a requester keeps in flight. A request past it is lost, and so asked again.
const MOST_STREAMS: usize = 64;

struct Stream {
    psn: Psn,
    request: Request,
    sent: u32,
    /// Its READ may have completed since, so its key may be gone in good faith.
    is_repeat: bool,
}

#[derive(Default)]
pub(super) struct Streams {
    queue: VecDeque<Stream>,
}

impl Streams {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.queue.clear();
    }

    /// Returns false if the request is not taken. A new generation ends those before it.
    pub(super) fn queue(&mut self, psn: Psn, request: Request, is_repeat: bool) -> bool {
        match self.queue.back().map(|newest| newest.request.generation) {
            Some(newest) if request.generation.is_before(newest) => return false,
            // One that has begun still needs its short last packet.
            Some(newest) if request.generation != newest => self.queue.retain(|stream| stream.sent > 0),
            _ => {}
        }
        let has_room = self.queue.len() < MOST_STREAMS;
        if has_room {
            self.queue.push_back(Stream { psn, request, sent: 0, is_repeat });
        }
        has_room
    }

    /// An error names the request whose memory has gone.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_, impl PacketIo>,
        at: &Connection,
        quota: &mut Quota,
    ) -> Result<(), (Psn, Fault)> {
        while let Some(stream) = self.queue.front_mut()
            && quota.may_send(cx.io)
        {
            let Request { source, generation, port, payload } = stream.request;
            let psn = stream.psn + stream.sent / at.mtu.bytes();
            let length = (source.length - stream.sent).min(payload.into());
            let last = stream.sent + length == source.length;
            let header = at.header(psn, Marks::PLAIN, Body::TidResponse { generation, last });
            let sent = cx.verbs.read_part(at.id, source.at, source.length, stream.sent, length, |part| {
                cx.io.send_to_flow(&at.path, port, &header, part.source());
            });
            match sent {
                Ok(()) => {}
                Err(fault) if !stream.is_repeat => return Err((psn, fault)),
                Err(_) => {
                    self.queue.pop_front();
                    continue;
                }
            }
            quota.count_many(length.div_ceil(4096).max(1));
            stream.sent += length;
            if last {
                self.queue.pop_front();
            }
        }
        Ok(())
    }
}
