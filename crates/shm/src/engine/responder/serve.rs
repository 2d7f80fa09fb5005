//! Serving one request: the checks that a wire would make, then the core's rules.

use nicless_blockq::Producer;
use nicless_core::{
    Arrival, Atomic, Fault, Gid, Grh, Mtu, Origin, Piece, Psn, Qp, QpId, Remote, Service, Tag, Verbs, XrcRole, limits,
};
use nicless_host::memory::bytes::Source;
use zerocopy::IntoBytes;

use super::decline::{Decline, is_reliable};
use super::qp_table::{QpTable, ResponderQp};
use crate::engine::Port;
use crate::engine::link::LinkControl;
use crate::engine::tap::CaptureTap;
use crate::wire::fabric::{self, Slot};
use crate::wire::layout::Layout;
use crate::wire::records::{
    Advertisement, DropReason, EAGER_FRAGMENT, Fetch, LARGEST_FRAGMENT, LONGEST_REASON, Malformed, Request, Response,
    Target, take,
};

/// Room for any response but a READ's data.
const SHORT_RESPONSE: usize = size_of::<Response>() + LONGEST_REASON;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Served {
    Done,
    /// The request stays in the ring until there is room for its response.
    NoRoom,
    /// The request stays in the ring for a moment.
    Later,
}

/// What the responder keeps for a link between requests.
#[derive(Default)]
pub(super) struct Session {
    pub(super) responses: Producer,
    /// The number of the request being served.
    pub(super) handled: u32,
    /// How much of that request's result has been sent.
    pub(super) result_bytes: u32,

    pub(super) carries_reliable: bool,
    pub(super) tap: Option<Box<CaptureTap>>,
}

pub(super) struct Server<'a> {
    pub(super) port: &'a Port,
    pub(super) layout: Layout<'a>,
    pub(super) control: &'a mut LinkControl,
    pub(super) peer: Slot,
    pub(super) group: Option<Gid>,
    pub(super) session: &'a mut Session,
    /// Payload moved so far.
    pub(super) bytes: u32,
    /// One of the requests was a WRITE.
    pub(super) wrote: bool,
}

impl Server<'_> {
    /// Serves a whole SEND or WRITE that is next on a connection that has just worked, or else
    /// changes nothing and returns `None`.
    #[inline(always)]
    pub(super) fn serve_short(&mut self, verbs: &mut Verbs, qps: &mut QpTable, mut body: Source<'_>) -> Option<Served> {
        let request: Request = take(&mut body).ok()?;
        let expected = self.trusting(verbs, qps, &request)?;
        let served = match request.kind {
            Request::SEND => {
                body.len() == request.length as usize
                    && verbs.receive_short_send(expected.qp, body, self.arrival(&request))
            }
            Request::WRITE if request.tag() == Tag::None => {
                let to = take_remote(&mut body).ok()?;
                self.wrote = true;
                body.len() == request.length as usize && verbs.place_short_write(expected.qp, to, body)
            }
            _ => false,
        };
        if served {
            (expected.psn, expected.short_of_receives) = (expected.psn + expected.mtu.packets(request.length), None);
            self.bytes += request.length;
        }
        served.then_some(Served::Done)
    }

    /// What the queue pair expects, if that is this very request and its last one passed every check.
    #[inline(always)]
    fn trusting<'n>(&self, verbs: &Verbs, qps: &'n mut QpTable, request: &Request) -> Option<&'n mut ResponderQp> {
        qps.get(request.to).filter(|expected| {
            expected.trusted == Some((self.peer.qp(request.from), request.path))
                && request.psn == expected.psn.get()
                && request.offset | expected.offset == 0
                && !request.has(Request::RENDEZVOUS | Request::LOST)
                && verbs.profile().port_active
        })
    }

    #[inline(never)]
    pub(super) fn serve(
        &mut self,
        verbs: &mut Verbs,
        qps: &mut QpTable,
        mut record: Source<'_>,
    ) -> Result<Served, Malformed> {
        if !self.session.responses.has_room(self.layout.responses(), SHORT_RESPONSE) {
            return Ok(Served::NoRoom);
        }
        let request: Request = take(&mut record)?;
        if request.has(Request::LOST) || !verbs.profile().port_active {
            self.discard(verbs, &request, DropReason::PortDown, 0);
            return Ok(Served::Done);
        }
        if let Some(group) = self.group {
            let (qkey, Some(grh)) = take_datagram(verbs, &request, &mut record)? else {
                return Err(Malformed("a multicast datagram has no GRH"));
            };
            verbs.receive_multicast(group, qkey, &grh, record, self.arrival(&request));
            return Ok(Served::Done);
        }
        let Some(expected) = qps.get(request.to) else {
            self.discard(verbs, &request, DropReason::NoSuchQp, 0);
            return Ok(Served::Done);
        };
        self.carry_out(verbs, expected, &request, record)
            .inspect(|_| expected.short_of_receives = None)
            .or_else(|decline| self.decline(verbs, expected, &request, decline))
    }

    #[inline]
    fn carry_out(
        &mut self,
        verbs: &mut Verbs,
        expected: &mut ResponderQp,
        request: &Request,
        mut body: Source<'_>,
    ) -> Result<Served, Decline> {
        let id = expected.qp;
        let qp = verbs.qp(id);
        let xrc = qp.xrc().is_some();
        if request.path >> 4 != if xrc { Request::XRC } else { qp.service() as u8 }
            || qp.xrc() == Some(XrcRole::Initiator)
        {
            return Err(Decline::Dropped(DropReason::OtherService, 0));
        }
        if !qp.state().receives() {
            return Err(Decline::Dropped(DropReason::NotReceiving, qp.state() as u32));
        }
        if qp.service() == Service::Ud {
            return self.receive_datagram(verbs, id, request, body);
        }
        let repeated = self.check_connection(qp, expected, request)?;
        let (packets, reliable) = (qp.attributes().path_mtu.packets(request.length), qp.service() == Service::Rc);
        let same_mtu = request.path & 15 == qp.attributes().path_mtu as u8;
        expected.trusted = None;
        verbs.note_request(id);
        if xrc {
            verbs.select_srq(id, take(&mut body)?)?;
        }
        let length = match request.kind {
            Request::SEND => self.receive_send(verbs, id, request, body)?,
            Request::WRITE => self.receive_write(verbs, id, request, body).inspect(|_| self.wrote = true)?,
            Request::READ if reliable => {
                let (source, fetch) = (take_remote(&mut body)?, take(&mut body)?);
                if !self.answer_read(verbs, id, request, source, fetch)? {
                    return Ok(Served::NoRoom);
                }
                fetch.length
            }
            Request::FETCH_ADD | Request::COMPARE_SWAP if reliable => self.answer_atomic(verbs, id, request, body)?,
            Request::ATOMIC_WRITE if reliable => {
                check_fragment(request, 8)?;
                verbs.perform_atomic_write(id, take_remote(&mut body)?, take(&mut body)?)?;
                8
            }
            _ => return Err(Malformed("a request is of no known kind").into()),
        };
        let end = request.offset + length;
        if !repeated {
            if end == request.length && request.kind != Request::SEND {
                verbs.note_served(id, request.length);
            }
            let psn = Psn::new(request.psn);
            (expected.psn, expected.offset) = if end == request.length { (psn + packets, 0) } else { (psn, end) };
            expected.awaits_eager = false;
            expected.trusted = (same_mtu && !xrc).then_some((self.peer.qp(request.from), request.path));
        }
        Ok(Served::Done)
    }

    /// Checks who sent a request, its PSN and its MTU. Returns whether it repeats an earlier READ.
    #[inline]
    fn check_connection(&mut self, qp: &Qp, expected: &ResponderQp, request: &Request) -> Result<bool, Decline> {
        let attributes = qp.attributes();
        let reliable = qp.service() == Service::Rc;
        if reliable {
            self.session.carries_reliable = true;
            if attributes.peer_qp != self.peer.qp(request.from) {
                return Err(Decline::Dropped(DropReason::OtherPeer, attributes.peer_qp.get()));
            }
            if !fabric::leads_here(&attributes.address) {
                return Err(Decline::Dropped(DropReason::NoWayBack, 0));
            }
        }
        let lead = Psn::new(request.psn).ahead_of(expected.psn);
        let in_sequence = lead == 0 && request.offset == expected.offset;
        let repeated = !in_sequence && request.kind == Request::READ && request.has(Request::REPEATED);
        let acceptable = match reliable {
            _ if in_sequence => true,
            true => repeated && (lead < 0 || lead == 0 && request.offset < expected.offset),
            // UC takes up the PSN of any first packet, but not past one that is coming again.
            false => request.offset == 0 && (!expected.awaits_eager || request.has(Request::FRESH_START)),
        };
        if !acceptable {
            return Err(Decline::Dropped(DropReason::OutOfSequence, expected.psn.get()));
        }
        if request.path & 15 != attributes.path_mtu as u8 {
            check_mtus(request, attributes.path_mtu)?;
        }
        Ok(repeated)
    }

    /// The payload of a SEND or WRITE fragment: its length, and its advertisement if it is not in `body`.
    #[inline]
    fn payload(&mut self, request: &Request, mut body: Source<'_>) -> Result<(u32, Option<Advertisement>), Malformed> {
        let advertisement: Option<Advertisement> =
            if request.has(Request::RENDEZVOUS) { Some(take(&mut body)?) } else { None };
        let length = advertisement.map_or(body.len() as u32, |advertisement| advertisement.length);
        check_fragment(request, length)?;
        self.bytes += length;
        Ok((length, advertisement))
    }

    #[inline(always)]
    fn arrival(&self, request: &Request) -> Arrival {
        Arrival {
            written: request.kind == Request::WRITE,
            length: request.length,
            tag: request.tag(),
            solicited: request.has(Request::SOLICITED),
            origin: Origin {
                qp: self.peer.qp(request.from),
                lid: fabric::LID,
                service_level: request.service_level,
                has_grh: false,
            },
        }
    }

    #[inline]
    fn receive_send(
        &mut self,
        verbs: &mut Verbs,
        id: QpId,
        request: &Request,
        body: Source<'_>,
    ) -> Result<u32, Decline> {
        claim_receive(verbs, id)?;
        let (length, advertisement) = self.payload(request, body)?;
        match advertisement {
            None => verbs.place_receive(id, request.offset, body)?,
            Some(advertisement) => {
                let mut puller = self.control.puller(self.layout, &advertisement);
                verbs.scatter_receive(id, request.offset, length, |sink| puller.fill(sink))?;
                if puller.has_failed() {
                    return Err(Decline::UseEager);
                }
            }
        }
        if request.offset + length == request.length {
            verbs.finish_receive(id, self.arrival(request))?;
        }
        Ok(length)
    }

    fn receive_write(
        &mut self,
        verbs: &mut Verbs,
        id: QpId,
        request: &Request,
        mut body: Source<'_>,
    ) -> Result<u32, Decline> {
        let to = take_remote(&mut body)?;
        let (length, advertisement) = self.payload(request, body)?;
        let announced = request.offset + length == request.length && request.tag() != Tag::None;
        if announced && !verbs.claim_receive_for_write(id, to, request.length)? {
            self.bytes -= length;
            return Err(Decline::NoReceive);
        }
        let is_placed = verbs.write_part(id, to, request.length, request.offset, length, |sink| {
            let Some(advertisement) = advertisement else { return sink.try_copy_in_order_from(body) };
            let mut puller = self.control.puller(self.layout, &advertisement);
            puller.fill(sink);
            !puller.has_failed()
        })?;
        if !is_placed {
            return Err(Decline::UseEager);
        }
        if announced {
            verbs.finish_receive(id, self.arrival(request))?;
        }
        Ok(length)
    }

    fn receive_datagram(
        &mut self,
        verbs: &mut Verbs,
        id: QpId,
        request: &Request,
        mut body: Source<'_>,
    ) -> Result<Served, Decline> {
        let (qkey, grh) = take_datagram(verbs, request, &mut body)?;
        if verbs.admits_qkey(id, qkey) {
            claim_receive(verbs, id)?;
            self.bytes += body.len() as u32;
            verbs.receive_datagram(id, grh.as_ref(), body, self.arrival(request));
        }
        Ok(Served::Done)
    }

    /// Advertises the result, or copies as much as fits. Returns whether all of it has gone.
    fn answer_read(
        &mut self,
        verbs: &Verbs,
        id: QpId,
        request: &Request,
        source: Remote,
        fetch: Fetch,
    ) -> Result<bool, Decline> {
        check_fragment(request, fetch.length)?;
        Ok(verbs
            .read_part(id, source, request.length, request.offset, fetch.length, |piece| self.give(id, piece, fetch))?)
    }

    fn give(&mut self, id: QpId, piece: Piece<'_>, fetch: Fetch) -> bool {
        if piece.source().is_empty() {
            return self.respond(Response::DATA, 0, 0, piece.source());
        }
        if self.session.result_bytes == 0
            && let Some(advertisement) =
                self.control.advertise(self.layout, fetch.stamp_index, id, piece, fetch.pull_methods)
        {
            return self.respond(Response::RENDEZVOUS, 0, 0, advertisement.as_bytes().into());
        }
        while self.session.result_bytes < fetch.length {
            let part = piece.part(self.session.result_bytes, EAGER_FRAGMENT).source();
            if !self.respond(Response::DATA, 0, 0, part) {
                return false;
            }
            self.session.result_bytes += part.len() as u32;
            self.bytes += part.len() as u32;
            if self.session.responses.unpublished() >= 4096 {
                self.session.responses.publish(self.layout.responses());
            }
        }
        self.session.result_bytes = 0;
        true
    }

    fn answer_atomic(
        &mut self,
        verbs: &Verbs,
        id: QpId,
        request: &Request,
        mut body: Source<'_>,
    ) -> Result<u32, Decline> {
        let (at, [first, second]) = (take_remote(&mut body)?, take::<[u64; 2]>(&mut body)?);
        check_fragment(request, 8)?;
        let atomic = match request.kind {
            Request::FETCH_ADD => Atomic::FetchAdd { add: first },
            _ => Atomic::CompareSwap { compare: first, swap: second },
        };
        let found = verbs.perform_atomic(id, at, atomic)?;
        self.respond(Response::DATA, 0, 0, found.as_bytes().into());
        Ok(8)
    }
}

fn claim_receive(verbs: &mut Verbs, id: QpId) -> Result<(), Decline> {
    if verbs.claim_receive(id) { Ok(()) } else { Err(Decline::NoReceive) }
}

/// Takes a datagram's Q_Key and GRH, and leaves its payload.
fn take_datagram(verbs: &Verbs, request: &Request, body: &mut Source<'_>) -> Result<(u32, Option<Grh>), Malformed> {
    let qkey = take(body)?;
    let grh = if request.has(Request::HAS_GRH) { Some(take(body)?) } else { None };
    let fits = request.kind == Request::DATAGRAM && body.len() <= verbs.profile().active_mtu.bytes() as usize;
    if fits { Ok((qkey, grh)) } else { Err(Malformed("a datagram is malformed")) }
}

#[inline]
fn take_remote(body: &mut Source<'_>) -> Result<Remote, Malformed> {
    take(body).map(|Target { address, key }| Remote { address, key })
}

#[inline]
fn check_fragment(request: &Request, length: u32) -> Result<(), Malformed> {
    let within_message = request.length <= limits::MAX_MESSAGE
        && request.offset <= request.length
        && length <= request.length - request.offset;
    if within_message && length <= LARGEST_FRAGMENT && (length > 0 || request.length == 0) {
        Ok(())
    } else {
        Err(Malformed("a fragment lies outside its message"))
    }
}

/// With unequal MTUs a message passes only if both would make it one packet. Otherwise the end
/// that receives the data finds packets of the wrong size.
#[cold]
fn check_mtus(request: &Request, responder: Mtu) -> Result<(), Decline> {
    let requester = Mtu::from_code((request.path & 15).into()).ok_or(Malformed("a request has no MTU"))?;
    if request.length <= requester.min(responder).bytes() {
        Ok(())
    } else if request.kind == Request::READ && is_reliable(request) {
        Err(Decline::OtherMtu(responder))
    } else {
        Err(Fault::MtuMismatch { requester, responder }.into())
    }
}
