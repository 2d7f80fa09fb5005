//! `--pcap`: a connection's bytes as TCP segments, one for each MPA frame, as an adapter sends them.

use std::net::SocketAddr;
use std::sync::Arc;

use nicless_host::memory::bytes::{Sink, Source};
use nicless_pcap::{Capture, Frames, Route, Segment};
use rustix::io::Result;

/// MPA's request or reply, up to the length of its private data.
const SETUP: usize = 20;
const REQUEST_KEY: &[u8] = b"MPA ID Req";

/// One direction of the stream.
#[derive(Default)]
struct Half {
    /// The bytes in whole frames so far. Both ends count alike, so their records fit together.
    position: u32,
    framed: bool,
    unfinished: Vec<u8>,
}

impl Half {
    fn take_frame(&mut self) -> Option<Vec<u8>> {
        let length_at = |at| Some(usize::from(u16::from_be_bytes(*self.unfinished.get(at..)?.first_chunk()?)));
        let length =
            if self.framed { (2 + length_at(0)?).next_multiple_of(4) + 4 } else { SETUP + length_at(SETUP - 2)? };
        let frame = self.unfinished.get(..length)?.to_vec();
        self.unfinished.drain(..length);
        self.framed = true;
        Some(frame)
    }
}

pub(super) struct Tap {
    capture: Arc<Capture>,
    /// Our address and the peer's, once the connection is up.
    ends: Option<[SocketAddr; 2]>,
    sent: Half,
    received: Half,
    /// Whether the peer writes to the same capture, once it has spoken.
    peer_records: Option<bool>,
}

impl Tap {
    pub(super) fn new(capture: Arc<Capture>) -> Self {
        Self { capture, ends: None, sent: Half::default(), received: Half::default(), peer_records: None }
    }

    fn ends(&mut self, ask: impl FnOnce() -> Option<[SocketAddr; 2]>) -> Option<[SocketAddr; 2]> {
        if self.ends.is_none() {
            self.ends = ask().map(|ends| ends.map(|end| SocketAddr::new(end.ip().to_canonical(), end.port())));
            self.ends.inspect(|ends| self.capture.announce(ends));
        }
        self.ends
    }

    /// Records as much of `parts` as `send` takes.
    #[cold]
    pub(super) fn sending(
        &mut self,
        ends: impl Fn() -> Option<[SocketAddr; 2]>,
        parts: &[Source<'_>],
        send: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        // Announced before the peer can hear from us. It may connect only in between.
        let known = self.ends(&ends);
        self.capture.clone().record(|frames| {
            let length = send()?;
            if let Some([local, peer]) = known.or_else(ends) {
                let (route, parts) = (Route::between(local, peer), parts.iter().copied());
                advance(&mut self.sent, self.received.position, route, Some(frames), parts, length);
            }
            Ok(length)
        })
    }

    #[cold]
    pub(super) fn received(
        &mut self,
        ends: impl FnOnce() -> Option<[SocketAddr; 2]>,
        parts: &[Sink<'_>],
        length: usize,
    ) {
        let Some([local, peer]) = self.ends(ends) else { return };
        let (route, acknowledged) = (Route::between(peer, local), self.sent.position);
        let parts = parts.iter().map(|part| part.as_source());
        if *self.peer_records.get_or_insert_with(|| self.capture.covers([peer, local])) {
            advance(&mut self.received, acknowledged, route, None, parts, length);
        } else {
            self.capture.record(|frames| advance(&mut self.received, acknowledged, route, Some(frames), parts, length));
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let Some([local, peer]) = self.ends else { return };
        if self.sent.framed {
            let last = segment(self.sent.position, self.received.position, Segment::FIN);
            self.capture.record(|frames| frames.tcp(&Route::between(local, peer), last, &[]));
        }
        self.capture.withdraw([local, peer]);
    }
}

/// Each SYN has the number 0.
fn segment(position: u32, acknowledged: u32, flags: u8) -> Segment {
    Segment {
        sequence: position.wrapping_add(1),
        acknowledged: acknowledged.wrapping_add(1),
        flags: flags | Segment::ACK,
    }
}

fn advance<'a>(
    half: &mut Half,
    acknowledged: u32,
    route: Route,
    mut frames: Option<&mut Frames>,
    parts: impl Iterator<Item = Source<'a>>,
    mut length: usize,
) {
    for part in parts {
        let part = part.split_at(length).0;
        half.unfinished.extend(part.to_vec());
        length -= part.len();
    }
    while let (opens, Some(frame)) = (!half.framed, half.take_frame()) {
        if let Some(frames) = frames.as_deref_mut() {
            if opens && frame.starts_with(REQUEST_KEY) {
                shake_hands(frames, route);
            }
            for (index, piece) in frame.chunks(Segment::LONGEST).enumerate() {
                let position = half.position.wrapping_add((index * Segment::LONGEST) as u32);
                frames.tcp(&route, segment(position, acknowledged, Segment::PUSH), piece);
            }
        }
        half.position = half.position.wrapping_add(frame.len() as u32);
    }
}

fn shake_hands(frames: &mut Frames, route: Route) {
    frames.tcp(&route, Segment { sequence: 0, acknowledged: 0, flags: Segment::SYN }, &[]);
    let back = Route::between(route.to, route.from);
    frames.tcp(&back, Segment { sequence: 0, acknowledged: 1, flags: Segment::SYN | Segment::ACK }, &[]);
    frames.tcp(&route, segment(0, 0, 0), &[]);
}
