//! What MPA's request and reply say, and what follows from them (RFC 5044, 7.1; RFC 6581, 9).

use nicless_core::{CmParams, Mtu, limits};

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
pub fn params(theirs: &Setup, request: Option<&CmParams>) -> CmParams {
    let most = limits::MAX_READ_DEPTH;
    let (served, issued) = request.map_or((most, most), |ours| (ours.requester_depth, ours.responder_depth));
    CmParams {
        private_data: theirs.private_data.clone(),
        responder_depth: depth(theirs.enhanced.map(|enhanced| enhanced.ird), served),
        requester_depth: depth(theirs.enhanced.map(|enhanced| enhanced.ord), issued),
        mtu: Mtu::B4096,
        ..CmParams::default()
    }
}

pub fn request(ours: &CmParams, path: Path) -> Setup {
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
pub fn request_in_revision_1(ours: &CmParams, path: Path) -> Setup {
    Setup { revision: 1, enhanced: None, ..request(ours, path) }
}

/// The ready-to-receive messages that a responder which serves `depth` READs takes, of those `offered`.
fn granted(offered: ReadyKinds, depth: u8) -> ReadyKinds {
    if offered.is_empty() {
        // With no kind in common we still name one, and the initiator decides.
        ReadyKinds::WRITE
    } else if depth == 0 && offered.contains(OFFERED) {
        // Intel's irdma picks READ if it may, and then gives up on a depth of 0.
        ReadyKinds::WRITE | ReadyKinds::SEND
    } else {
        offered
    }
}

/// Our half of the enhanced handshake, for a responder that serves and issues these many READs at once.
fn answer(theirs: Enhanced, served: u8, issued: u8) -> Enhanced {
    let ready = theirs.ready.map(|offered| granted(offered, served));
    // The empty READ counts. Chelsio's cxgb4 offers nothing else, and issues no more READs than we serve.
    let served = served.max(ready.is_some_and(|kinds| kinds.contains(ReadyKinds::READ)).into());
    let echo = |theirs: u16, depth: u8| if theirs == Enhanced::UNSTATED { theirs } else { depth.into() };
    Enhanced { ird: echo(theirs.ord, served), ord: echo(theirs.ird, issued), ready }
}

/// The reply that accepts `request`, in its own revision.
pub fn accept(request: &Setup, ours: CmParams, path: Path) -> (Setup, Terms) {
    let peer_depth = params(request, None).responder_depth;
    let enhanced =
        request.enhanced.map(|theirs| answer(theirs, ours.responder_depth, ours.requester_depth.min(peer_depth)));
    let (crc, ready) = (request.crc || path.needs_crc, enhanced.and_then(|ours| ours.ready));
    (
        Setup { markers: false, crc, rejected: false, enhanced, private_data: ours.private_data, ..*request },
        Terms { role: Role::Responder, crc, max_payload: path.max_payload, ready, peer_depth },
    )
}

/// Intel's irdma checks a rejection's terms as it does any reply's, and reports a reset if they fail.
pub fn reject(request: &Setup, private_data: Vec<u8>) -> Setup {
    let enhanced = request.enhanced.map(|theirs| answer(theirs, 0, 0));
    Setup { markers: false, rejected: true, enhanced, private_data, ..*request }
}

/// Whether the responder may be siw, which grants one kind of ready-to-receive where we grant two.
pub fn grants_one_kind(reply: &Setup) -> bool {
    reply.enhanced.and_then(|theirs| theirs.ready).is_some_and(|kinds| kinds.iter().count() == 1)
}

/// The initiator's terms after a `reply` that accepts, or why it cannot go on.
pub fn conclude(reply: &Setup, ours: &CmParams, path: Path) -> Result<Terms, &'static str> {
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
        peer_depth: params(reply, Some(ours)).responder_depth,
    })
}
