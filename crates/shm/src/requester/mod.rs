//! The sending half: which link a request takes, whose turn it is, and what a broken link means.

mod answers;
mod encode;
mod express;
mod flight;
mod flow;
mod multicast;
mod outbound;
mod pace;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use nicless_core::{Caller, Code, Gid, Id, Notice, QpId, QpState, Qpn, Service, SideTable, Table, Unheard, Verbs};
use nicless_host::log;
use nicless_host::reactor::Interest;
use rustix::io::Errno;

use self::flow::{Flow, Flows};
pub(crate) use self::outbound::Outbound;
use self::outbound::Stop;
use crate::Site;
use crate::fabric::{self, Slot};
use crate::link::Link;
use crate::rendezvous::Name;
use crate::token::Token;

const SECOND_LOOK: Duration = Duration::from_millis(1);

pub(crate) type OutboundId = Id<Outbound>;

#[derive(Default)]
pub(crate) struct Requester {
    flows: Flows,
    links: Table<Outbound>,
    by_slot: BTreeMap<Slot, OutboundId>,
    groups: BTreeMap<Gid, multicast::Group>,
    qp_count: usize,
}

/// Each queue pair's place in its send queue.
type FlowTable = SideTable<nicless_core::Qp, Flow>;

impl Requester {
    pub(crate) fn add_qp(&mut self, qp: QpId) {
        self.flows.table.insert(qp, Flow::default());
        self.qp_count += 1;
    }

    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|outbound| &mut outbound.link)
    }

    pub(crate) fn lends_much(&self) -> bool {
        self.links.values().any(Outbound::lends_much)
    }

    /// A responder does not fence between its answer and its look at our flag, so both can miss
    /// the other's store. Whoever falls asleep with requests in flight therefore looks once more.
    pub(crate) fn set_asleep(&mut self, site: &Site, asleep: bool) {
        for outbound in self.links.values_mut() {
            if asleep {
                outbound.wake_surely();
            }
            if outbound.link.set_asleep(asleep) && asleep && outbound.is_busy() {
                site.reactor.wake_by(Instant::now() + SECOND_LOOK);
            }
        }
    }

    /// The link to `peer`, if there is one. `known` caches the answer.
    #[inline]
    pub(crate) fn link_to(&mut self, peer: Slot, known: &mut Option<OutboundId>) -> Option<&mut Outbound> {
        if known.is_none_or(|id| self.links.get(id).is_none()) {
            *known = self.by_slot.get(&peer).copied();
        }
        self.links.get_mut((*known)?)
    }

    pub(crate) fn notice(&mut self, site: &Site, verbs: &mut Verbs, notice: Notice) {
        self.links().for_each(|link| link.revoke_loans(verbs, notice));
        match notice {
            Notice::Moved { qp, from, to } => {
                let Some(flow) = self.flows.table.get_mut(qp) else { return };
                flow.link = None;
                if !to.sends() {
                    flow.abandon();
                } else if from == QpState::Rtr {
                    flow.psn = verbs.qp(qp).attributes().send_psn;
                }
            }
            Notice::Destroyed { qp, .. } => {
                self.flows.table.remove(qp);
                self.qp_count -= 1;
                if self.qp_count == 0 {
                    self.links.ids_where(|_| true).into_iter().for_each(|id| self.close(site, verbs, id));
                    self.groups.clear();
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn transmit(&mut self, site: &Site, verbs: &mut Verbs, qp: QpId) {
        if let Some(flow) = self.flows.table.get_mut(qp).filter(|flow| flow.is_free())
            && let Some(outbound) = flow.link.and_then(|link| self.links.get_mut(link))
            && outbound.send_short(site, verbs, qp, flow)
        {
            return;
        }
        self.transmit_in_turn(site, verbs, qp, None);
    }

    /// Sends what `qp` has ready. On any link but `turn` it lines up behind those that wait.
    #[inline(never)]
    fn transmit_in_turn(&mut self, site: &Site, verbs: &mut Verbs, qp: QpId, turn: Option<OutboundId>) {
        while let Some(flow) = self.flows.table.get_mut(qp)
            && flow.is_free()
            && let Some(number) = flow.current(verbs, qp)
        {
            let id = match flow.link.filter(|&id| self.links.get(id).is_some()) {
                Some(id) => id,
                None => match self.route(site, verbs, qp, number) {
                    Some(id) => id,
                    None => continue,
                },
            };
            let Some(flow) = self.flows.table.get_mut(qp) else { return };
            if self.links[id].send(site, verbs, qp, flow, turn == Some(id)) != Stop::OtherLink {
                return;
            }
        }
    }

    /// Finds or opens the link for a request. If there is none, the request is dealt with.
    #[inline(never)]
    fn route(&mut self, site: &Site, verbs: &mut Verbs, id: QpId, number: u64) -> Option<OutboundId> {
        let qp = verbs.qp(id);
        let (address, peer) = match qp.service() {
            Service::Ud => (&qp.sends().datagram(number).address, qp.sends().datagram(number).qp),
            _ => (&qp.attributes().address, qp.attributes().peer_qp),
        };
        if let Some(route) = address
            .route
            .filter(|route| qp.service() == Service::Ud && peer == Qpn::MULTICAST && route.gid.is_multicast())
        {
            self.multicast(site, verbs, id, number, route.gid);
            return None;
        }
        let found = if fabric::leads_here(address) {
            let known = self.by_slot.get(&Slot::of(peer)).copied();
            match known.map_or_else(|| self.connect(site, peer), Ok) {
                // A user may have only `ulimit -n` descriptors on their way to other processes.
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::TOOMANYREFS | Errno::AGAIN)) => {
                    verbs.count("link_waits");
                    self.flows.await_link(site, id);
                    return None;
                }
                found => found.map_err(|error| out_of_reach(site, peer, &error)),
            }
        } else {
            let gid = address.route.map_or(String::new(), |route| format!(" and GID {}", route.gid));
            Err(Unheard::new(
                Code::WrongAddress,
                format_args!(
                    "nothing has LID {}{gid}; every process on shm has LID {} and GID {}",
                    address.lid,
                    fabric::LID,
                    fabric::GID
                ),
            ))
        };
        match found {
            Ok(link) => {
                self.flows.table.get_mut(id)?.link = (qp.service() != Service::Ud).then_some(link);
                return Some(link);
            }
            Err(reason) if qp.service() == Service::Rc => self.flows.doom(site, verbs, id, reason),
            Err(reason) => {
                log::suspect(reason.code, format_args!("{qp} sent a message into the void: {reason}"));
                verbs.count("dropped_unreachable");
                self.flows.table.get_mut(id)?.skip(verbs, id);
            }
        }
        None
    }

    fn connect(&mut self, site: &Site, peer: Qpn) -> io::Result<OutboundId> {
        let id = self.open_link(site, Name::Process(Slot::of(peer)), Slot::of(peer))?;
        self.by_slot.insert(Slot::of(peer), id);
        Ok(id)
    }

    fn open_link(&mut self, site: &Site, name: Name, peer: Slot) -> io::Result<OutboundId> {
        let link = Link::connect(site, name, peer)?;
        link.warm_up(self.links.len());
        let id = self.links.insert(Outbound::new(site, link));
        let added =
            site.reactor.add(&self.links[id].link.line.socket, Token::Outbound(id.index()).into(), Interest::IN);
        added.map(|()| id).inspect_err(|_| _ = self.links.remove(id))
    }

    #[inline]
    pub(crate) fn progress(&mut self, site: &Site, verbs: &mut Verbs, caller: Caller) -> bool {
        let (mut worked, mut more_to_do) = (false, false);
        for outbound in self.links.values_mut().filter(|outbound| outbound.is_busy()) {
            if outbound.collect(site, verbs, &mut self.flows, caller) {
                worked = true;
                more_to_do |= !outbound.waiting.is_empty() || outbound.link.line.closed.is_some();
            }
        }
        if more_to_do {
            for index in 0..self.links.index_bound() {
                self.links.id_at(index).into_iter().for_each(|id| self.follow_up(site, verbs, id));
            }
        }
        if self.flows.has_timers() {
            worked |= self.flows.expire(site, verbs, Instant::now(), caller);
        }
        self.resume(site, verbs);
        worked
    }

    /// After answers have come in: closes the link if it is over, or uses the room that they made.
    #[inline(never)]
    fn follow_up(&mut self, site: &Site, verbs: &mut Verbs, id: OutboundId) {
        if self.links[id].link.line.closed.is_some() {
            self.close(site, verbs, id);
        } else {
            for _ in 0..self.links[id].waiting.len() {
                // A multicast may find this very link closed, and remove it.
                let Some(qp) = self.links.get_mut(id).and_then(|link| link.next_in_line(&mut self.flows)) else {
                    break;
                };
                self.transmit_in_turn(site, verbs, qp, Some(id));
            }
        }
        self.resume(site, verbs);
    }

    #[inline]
    fn resume(&mut self, site: &Site, verbs: &mut Verbs) {
        while let Some(qp) = self.flows.resumable.pop() {
            self.transmit_in_turn(site, verbs, qp, None);
        }
    }

    /// Reads a link's socket.
    pub(crate) fn hear(&mut self, site: &Site, verbs: &mut Verbs, index: u32) {
        let Some(id) = self.links.id_at(index) else { return };
        let outbound = &mut self.links[id];
        outbound.link.line.hear();
        if outbound.link.line.closed.is_some() {
            outbound.collect_last_answers(site, verbs, &mut self.flows);
            self.follow_up(site, verbs, id);
        }
    }

    #[cold]
    fn close(&mut self, site: &Site, verbs: &mut Verbs, id: OutboundId) {
        let Some(outbound) = self.links.remove(id) else { return };
        self.by_slot.remove(&outbound.link.peer);
        site.reactor.remove(&outbound.link.line.socket);
        outbound.give_up(site, verbs, &mut self.flows);
    }
}

fn out_of_reach(site: &Site, peer: Qpn, error: &io::Error) -> Unheard {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Unheard::new(
            Code::WrongQpn,
            format_args!(
                "no process in the fabric \"{}\" has queue pair {peer}; that may be the wrong QP number \
                     (dest_qp_num), or its process may have ended or run with another --fabric, user or network namespace",
                site.fabric
            ),
        ),
        _ => Unheard::new(
            Code::PeerGone,
            format_args!("the process that has queue pair {peer} cannot be reached: {error}"),
        ),
    }
}
