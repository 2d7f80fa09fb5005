//! `--pcap`: reading a link's records as they pass, and telling the capture what they stand for.
//!
//! Nothing is lent while a capture runs, so every payload is in a record.

use std::collections::VecDeque;
use std::sync::Arc;

use nicless_core::{Atomic, Exchange, Grh, Mtu, Operation, Psn, Qpn, Remote, Scene, Service, Tag, Witness};
use nicless_host::memory::bytes::Source;

use crate::Site;
use crate::fabric::Slot;
use crate::records::{Fetch, Malformed, REJECTIONS, Request, Response, Silence, Target, take};

/// A record that may yet be answered.
struct Told {
    number: u32,
    exchange: Exchange,
    /// The offset and length of its part of the message.
    part: (u32, u32),
    /// How much of a READ's result has come.
    fetched: u32,
    answered: bool,
}

pub(crate) struct Narrator {
    witness: Arc<dyn Witness>,
    requester: Slot,
    /// The default stands for a multicast group.
    responder: Slot,
    told: VecDeque<Told>,
}

fn name(site: &Site, process: Slot) -> String {
    format!("{} {}", site.fabric, process.0)
}

/// Comes before any link, whose other end will ask.
pub(crate) fn announce(site: &Site) {
    site.witness.iter().for_each(|witness| witness.announce(&name(site, site.slot)));
}

impl Narrator {
    pub(crate) fn of_requester(site: &Site, responder: Slot) -> Option<Box<Self>> {
        let witness = site.witness.clone()?;
        Some(Box::new(Self { witness, requester: site.slot, responder, told: VecDeque::new() }))
    }

    /// Only if the requester does not write to the same capture.
    pub(crate) fn of_responder(site: &Site, requester: Slot, is_multicast: bool) -> Option<Box<Self>> {
        let witness = site.witness.clone().filter(|witness| !witness.covers(&name(site, requester)))?;
        let responder = if is_multicast { Slot::default() } else { site.slot };
        Some(Box::new(Self { witness, requester, responder, told: VecDeque::new() }))
    }

    /// Request `number` of the link. One that is served in several turns is told once.
    #[cold]
    pub(crate) fn request(&mut self, number: u32, record: Source<'_>) {
        if self.told.back().is_none_or(|told| told.number != number) {
            // A malformed record is for the responder to refuse.
            let _ = self.tell(number, record);
        }
    }

    fn tell(&mut self, number: u32, mut body: Source<'_>) -> Result<(), Malformed> {
        let request: Request = take(&mut body)?;
        if request.has(Request::LENT | Request::LOST) {
            return Ok(());
        }
        let srq = (request.path >> 4 == Request::XRC).then(|| take(&mut body)).transpose()?;
        let remote = |body: &mut Source<'_>| take(body).map(|Target { address, key }| Remote { address, key });
        let (mut qkey, mut asked, tag) = (0, None, request.tag());
        let operation = match request.kind {
            Request::WRITE => {
                let immediate = if let Tag::Immediate(word) = tag { Some(word) } else { None };
                Operation::Write { to: remote(&mut body)?, immediate }
            }
            Request::READ => {
                let from = remote(&mut body)?;
                asked = Some(take::<Fetch>(&mut body)?.length);
                Operation::Read { from }
            }
            Request::FETCH_ADD | Request::COMPARE_SWAP => {
                let (at, [first, swap]) = (remote(&mut body)?, take::<[u64; 2]>(&mut body)?);
                let adds = request.kind == Request::FETCH_ADD;
                let atomic =
                    if adds { Atomic::FetchAdd { add: first } } else { Atomic::CompareSwap { compare: first, swap } };
                Operation::Atomic { at, atomic }
            }
            Request::ATOMIC_WRITE => Operation::AtomicWrite { to: remote(&mut body)?, value: take(&mut body)? },
            Request::DATAGRAM => {
                qkey = take(&mut body)?;
                request.has(Request::HAS_GRH).then(|| take::<Grh>(&mut body)).transpose()?;
                Operation::Send { tag }
            }
            _ => Operation::Send { tag },
        };
        let service = [Service::Uc, Service::Ud].into_iter().find(|&service| service as u8 == request.path >> 4);
        let mtu = Mtu::from_code((request.path & 15).into()).filter(|_| request.kind != Request::DATAGRAM);
        let exchange = Exchange {
            service: service.unwrap_or(Service::Rc),
            requester: self.requester.qp(request.from),
            responder: if self.responder == Slot::default() { Qpn::MULTICAST } else { self.responder.qp(request.to) },
            stations: [self.requester.0, self.responder.0],
            psn: Psn::new(request.psn),
            mtu: mtu.unwrap_or(Mtu::B4096),
            operation,
            length: request.length,
            solicited: request.has(Request::SOLICITED),
            qkey,
            srq,
        };
        let (offset, payload) = (request.offset, body.to_vec());
        let scene =
            asked.map_or(Scene::Request { offset, payload: &payload }, |length| Scene::ReadRequest { offset, length });
        self.witness.record(&exchange, scene);
        let part = (offset, asked.unwrap_or(payload.len() as u32));
        self.told.push_back(Told { number, exchange, part, fetched: 0, answered: false });
        Ok(())
    }

    #[cold]
    pub(crate) fn response(&mut self, response: &Response, mut body: Source<'_>) {
        self.handled_before(response.request);
        let Some(told) = self.told.front_mut().filter(|told| told.number == response.request) else { return };
        let (offset, payload) = (told.part.0, body.to_vec());
        told.answered = true;
        let scene = match (response.kind, told.exchange.operation) {
            (Response::DATA, Operation::Read { .. }) => {
                let offset = offset.saturating_add(told.fetched);
                told.fetched = told.fetched.saturating_add(payload.len() as u32);
                Scene::ReadResult { asked: told.part, offset, payload: &payload }
            }
            (Response::DATA, _) => Scene::AtomicResult(take(&mut body).unwrap_or_default()),
            (Response::NOT_READY, _) => Scene::NotReady { offset, timer: response.code as u8 },
            (Response::REJECTED, _) => {
                Scene::Rejected { offset, rejection: REJECTIONS[usize::from(response.code) % REJECTIONS.len()] }
            }
            (Response::IGNORED, _) if response.code == Silence::OutOfSequence as u16 => {
                Scene::OutOfSequence { expected: Psn::new(response.detail) }
            }
            _ => return,
        };
        self.witness.record(&told.exchange, scene);
    }

    /// The responder's count has reached `end`.
    #[cold]
    pub(crate) fn handled_before(&mut self, end: u32) {
        while let Some(told) = self.told.pop_front_if(|told| end.wrapping_sub(told.number).cast_signed() > 0) {
            let is_last = told.part.0.saturating_add(told.part.1) == told.exchange.length;
            if is_last && !told.answered && told.exchange.service == Service::Rc {
                self.witness.record(&told.exchange, Scene::Acknowledged);
            }
        }
    }
}
