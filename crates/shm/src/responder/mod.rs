//! The receiving half: our place in the fabric, the links that peers open, and our QP numbers.

mod decline;
mod inbound;
mod numbers;
mod serve;

use std::time::Instant;

use nicless_core::{Caller, Code, Counter, Gid, Id, Notice, QpId, Qpn, Refusal, Table, Verbs, refuse};
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::Interest;
use nicless_host::{explain, random};
use rustix::io::Errno;

use self::inbound::Inbound;
use self::numbers::Numbers;
use crate::Site;
use crate::control::Message;
use crate::fabric::{GROUP_SEATS, Slot};
use crate::link::Link;
use crate::pair::LinkPair;
use crate::rendezvous::{self, Door, Name};
use crate::requester::Requester;
use crate::token::Token;

/// The multicast group that something belongs to; `None` is the process itself.
type Scope = Option<Gid>;

#[derive(Default)]
pub(crate) struct Responder {
    doors: Table<(Scope, Door)>,
    /// Accepted sockets whose first message has yet to come.
    strangers: Table<(Scope, PrivateFd)>,
    links: Table<Inbound>,
    numbers: Numbers,
}

impl Responder {
    pub(crate) fn add_qp(&mut self, site: &mut Site, qp: QpId) -> Result<Qpn, Refusal> {
        if self.doors.is_empty() {
            // Starting at random keeps a dead process's QP numbers dead.
            let first = random::u32() as u16 % Slot::LAST;
            let slots = (0..Slot::LAST).map(|step| Name::Process(Slot((first + step) % Slot::LAST + 1)));
            let Some(Name::Process(slot)) = self.open_door(site, None, slots)? else {
                refuse!(
                    Exhausted,
                    "the fabric \"{}\" already has {} processes; give this job its own with --fabric",
                    site.fabric,
                    Slot::LAST
                );
            };
            site.slot = slot;
            crate::narrator::announce(site);
        }
        Ok(site.slot.qp(self.numbers.assign(qp)))
    }

    /// Takes the first of `names` that is free, if any is.
    fn open_door(
        &mut self,
        site: &Site,
        scope: Scope,
        names: impl Iterator<Item = Name>,
    ) -> Result<Option<Name>, Refusal> {
        let failed =
            |error: std::io::Error| Refusal::system(format_args!("join the fabric \"{}\"", site.fabric), error);
        let (socket, name) = match rendezvous::claim_any(&site.fabric, names) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            claimed => claimed.map_err(|errno| failed(errno.into()))?,
        };
        let id = self.doors.insert((scope, Door::new(&site.fabric, socket)));
        let opened = self.doors[id].1.open(&site.reactor, Token::Door(id.index()));
        opened.map(|()| Some(name)).map_err(failed).inspect_err(|_| _ = self.doors.remove(id))
    }

    pub(crate) fn join_group(&mut self, site: &Site, group: Gid) -> Result<(), Refusal> {
        if self.open_door(site, Some(group), (0..GROUP_SEATS).map(|seat| Name::Seat { group, seat }))?.is_none() {
            refuse!(Exhausted, "the group {group} already has {GROUP_SEATS} processes, the most that shm allows");
        }
        Ok(())
    }

    pub(crate) fn leave_group(&mut self, site: &Site, group: Gid) {
        for id in self.doors.ids_where(|door| door.0 == Some(group)) {
            self.doors.remove(id).into_iter().for_each(|(_, door)| door.close(&site.reactor));
        }
        for id in self.strangers.ids_where(|stranger| stranger.0 == Some(group)) {
            self.strangers.remove(id).inspect(|(_, socket)| site.reactor.remove(socket));
        }
        for id in self.links.ids_where(|inbound| inbound.group == Some(group)) {
            self.close(site, id.index());
        }
    }

    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|inbound| &mut inbound.link)
    }

    pub(crate) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        self.links().for_each(|link| link.revoke_loans(notice));
        self.numbers.notice(verbs, notice);
    }

    /// See [`Door::retry`].
    pub(crate) fn retry_doors(&mut self, site: &Site) -> bool {
        self.doors.values_mut().fold(false, |any, (_, door)| door.retry(&site.reactor) | any)
    }

    pub(crate) fn accept(&mut self, site: &Site, index: u32) {
        let Some((scope, door)) = self.doors.id_at(index).map(|id| &mut self.doors[id]) else { return };
        while let Some(socket) = door.accept() {
            let id = self.strangers.insert((*scope, socket));
            if site.reactor.add(&self.strangers[id].1, Token::Stranger(id.index()).into(), Interest::IN).is_err() {
                self.strangers.remove(id);
            }
        }
    }

    /// Takes up the links that peers have opened so far, without waiting for the progress thread.
    pub(crate) fn admit_callers(&mut self, site: &Site, requester: &mut Requester) {
        for door in self.doors.ids_where(|door| door.0.is_none()) {
            self.accept(site, door.index());
        }
        for stranger in self.strangers.ids_where(|_| true) {
            self.greet(site, requester, stranger.index());
            // Its requests may have come before it could see that we sleep.
            site.reactor.wake_by(Instant::now());
        }
    }

    /// Reads a stranger's first message, which makes it a pair of links or ends it.
    pub(crate) fn greet(&mut self, site: &Site, requester: &mut Requester, index: u32) {
        let Some(id) = self.strangers.id_at(index) else { return };
        let Some((first, file)) = Message::receive(&self.strangers[id].1) else { return };
        let Some((scope, socket)) = self.strangers.remove(id) else { return };
        site.reactor.remove(&socket);
        if let Message::Goodbye(_) = first {
            return;
        }
        match (LinkPair::accept(site, socket, first, file), scope) {
            (Ok(pair), None) => {
                if requester.add_link(site, pair.outbound).is_ok() {
                    self.add_link(site, pair.inbound, None);
                }
            }
            // Nothing goes back to a group's sender, so here the inbound link watches the socket.
            (Ok(pair), Some(_)) => {
                let id = self.add_link(site, pair.inbound, scope);
                let token = Token::Inbound(id.index()).into();
                if site.reactor.add(&self.links[id].link.line.socket, token, Interest::IN).is_err() {
                    self.links.remove(id);
                }
            }
            (Err(reason), _) => explain!(Error, Code::BadPeer, "refused a link from another process: {reason}"),
        }
    }

    pub(crate) fn add_link(&mut self, site: &Site, link: Link, group: Scope) -> Id<Inbound> {
        link.warm_up(self.links.len());
        self.links.insert(Inbound::new(site, link, group))
    }

    /// Reads the socket of a group's link.
    pub(crate) fn hear(&mut self, site: &Site, verbs: &mut Verbs, index: u32) {
        let Some(socket) = self.links.id_at(index).map(|id| &self.links[id].link.line.socket) else { return };
        socket.hear();
        if socket.is_closed() {
            self.remove_closed(site, verbs);
        }
    }

    #[cold]
    pub(crate) fn remove_closed(&mut self, site: &Site, verbs: &mut Verbs) {
        for id in self.links.ids_where(|inbound| inbound.link.line.socket.is_closed()) {
            // What the peer sent before it left is still delivered, as from a wire.
            self.links[id].serve_the_rest(site, verbs, &mut self.numbers);
            self.close(site, id.index());
        }
    }

    #[cold]
    fn close(&mut self, site: &Site, index: u32) {
        let removed = self.links.id_at(index).and_then(|id| self.links.remove(id));
        if let Some(inbound) = removed.filter(|inbound| inbound.group.is_some()) {
            site.reactor.remove(&inbound.link.line.socket);
        }
    }

    #[inline]
    pub(crate) fn progress(
        &mut self,
        site: &Site,
        verbs: &mut Verbs,
        requester: &mut Requester,
        caller: Caller,
    ) -> bool {
        let (mut worked, mut broken) = (false, false);
        for inbound in self.links.values_mut() {
            if !inbound.has_news() {
                continue;
            }
            match inbound.serve(site, verbs, &mut self.numbers, caller) {
                Ok(false) => continue,
                Ok(true) => inbound.trade_notes(requester),
                Err(malformed) => {
                    inbound.link.line.socket.condemn(malformed);
                    inbound.corrupt = true;
                    broken = true;
                }
            }
            worked = true;
        }
        if broken {
            self.close_corrupt(site, verbs);
        }
        worked
    }

    #[cold]
    fn close_corrupt(&mut self, site: &Site, verbs: &mut Verbs) {
        for id in self.links.ids_where(|inbound| inbound.corrupt) {
            verbs.count(Counter::LinksCorrupt);
            self.close(site, id.index());
        }
    }
}
