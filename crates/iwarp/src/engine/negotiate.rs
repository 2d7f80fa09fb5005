//! What MPA's request and reply say, and what follows from them (RFC 5044, 7.1; RFC 6581, 9).

use nicless_core::{Mtu, Offer, limits};

use crate::wire::{Enhanced, ReadyKinds, Role, Setup};

/// What the way to the peer asks of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Bytes can be damaged on it, so we ask for CRCs.
    pub needs_crc: bool,
    pub max_payload: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub role: Role,
    pub crc: bool,
    pub max_payload: u16,
    /// The messages that free the responder to send: all that it takes, or the initiator's choice.
    pub ready: Option<ReadyKinds>,
    /// The READs and atomics that the peer serves at once.
    pub peer_depth: u8,
}

/// Not SEND: some adapters spend a posted receive on it.
const OFFERED: ReadyKinds = ReadyKinds::WRITE.union(ReadyKinds::READ);

fn preferred(kinds: ReadyKinds) -> Option<ReadyKinds> {
    kinds.iter().next()
}

fn depth(stated: Option<u16>, otherwise: u8) -> u8 {
    let stated = stated.filter(|&depth| depth != Enhanced::UNSTATED);
    stated.map_or(otherwise, |depth| depth.min(limits::MAX_READ_DEPTH.into()) as u8)
}

/// The peer's half of the handshake. Depths that it leaves unsaid match those of our `request`.
pub fn offer(theirs: &Setup, request: Option<&Offer>) -> Offer {
    let most = limits::MAX_READ_DEPTH;
    let (served, issued) = request.map_or((most, most), |ours| (ours.requester_depth, ours.responder_depth));
    Offer {
        private_data: theirs.private_data.clone(),
        responder_depth: depth(theirs.enhanced.map(|enhanced| enhanced.ird), served),
        requester_depth: depth(theirs.enhanced.map(|enhanced| enhanced.ord), issued),
        mtu: Mtu::B4096,
        ..Offer::default()
    }
}

pub fn request(ours: &Offer, path: Path) -> Setup {
    let enhanced =
        Enhanced { ird: ours.responder_depth.into(), ord: ours.requester_depth.into(), ready: Some(OFFERED) };
    Setup {
        revision: 2,
        markers: false,
        crc: path.needs_crc,
        rejected: false,
        enhanced: Some(enhanced),
        private_data: ours.private_data.clone(),
    }
}

/// For a peer that closes on revision 2, as RFC 5044 tells it to. It states no depths.
pub fn request_in_revision_1(ours: &Offer, path: Path) -> Setup {
    Setup { revision: 1, enhanced: None, ..request(ours, path) }
}

/// The reply that accepts `request`, in its own revision.
pub fn accept(request: &Setup, ours: Offer, path: Path) -> (Setup, Terms) {
    let peer_depth = offer(request, None).responder_depth;
    // With no kind in common we still name one, and the initiator decides.
    let ready = request.enhanced.and_then(|theirs| theirs.ready);
    let ready = ready.map(|kinds| if kinds.is_empty() { ReadyKinds::WRITE } else { kinds });
    let echo = |theirs: u16, depth: u8| if theirs == Enhanced::UNSTATED { theirs } else { depth.into() };
    let enhanced = request.enhanced.map(|theirs| Enhanced {
        ird: echo(theirs.ord, ours.responder_depth),
        ord: echo(theirs.ird, ours.requester_depth.min(peer_depth)),
        ready,
    });
    let crc = request.crc || path.needs_crc;
    (
        Setup { markers: false, crc, rejected: false, enhanced, private_data: ours.private_data, ..*request },
        Terms { role: Role::Responder, crc, max_payload: path.max_payload, ready, peer_depth },
    )
}

pub fn reject(request: &Setup, private_data: Vec<u8>) -> Setup {
    let enhanced = request.enhanced.map(|_| Enhanced { ird: 0, ord: 0, ready: None });
    Setup { markers: false, rejected: true, enhanced, private_data, ..*request }
}

/// Whether the responder may be siw, which grants one kind of ready-to-receive where we grant all.
pub fn grants_one_kind(reply: &Setup) -> bool {
    reply.enhanced.and_then(|theirs| theirs.ready).is_some_and(|kinds| kinds != OFFERED)
}

/// The initiator's terms after a `reply` that accepts, or why it cannot go on.
pub fn conclude(reply: &Setup, ours: &Offer, path: Path) -> Result<Terms, &'static str> {
    if reply.markers {
        return Err("the peer needs MPA markers, which nicless does not send; turn them off on its adapter");
    }
    let ready = reply.enhanced.and_then(|theirs| theirs.ready).map(|kinds| {
        preferred(kinds & OFFERED).ok_or("the peer takes neither an empty WRITE nor an empty READ as ready-to-receive")
    });
    Ok(Terms {
        role: Role::Initiator,
        crc: reply.crc || path.needs_crc,
        max_payload: path.max_payload,
        ready: ready.transpose()?,
        peer_depth: offer(reply, Some(ours)).responder_depth,
    })
}
