//! The receiving half: our place in the fabric, the links that peers open, and our QP numbers.

mod decline;
mod inbound;
mod qp_table;
mod serve;

use std::time::Instant;

use nicless_core::{Caller, Code, Counter, Gid, Id, Notice, QpId, Qpn, Refusal, Table, Verbs, refuse};
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::Interest;
use nicless_host::{explain, random};
use rustix::io::Errno;

use self::inbound::Inbound;
use self::qp_table::QpTable;
use crate::engine::Port;
use crate::engine::link::Link;
use crate::engine::pair::LinkPair;
use crate::engine::requester::Requester;
use crate::engine::token::Token;
use crate::io::sockets::{self, Listener, Name};
use crate::wire::control::Message;
use crate::wire::fabric::{GROUP_MEMBERS, Slot};

/// The multicast group that something belongs to; `None` is the process itself.
type Scope = Option<Gid>;

#[derive(Default)]
pub(crate) struct Responder {
    listeners: Table<(Scope, Listener)>,
    /// Accepted sockets whose first message has yet to come.
    pending: Table<(Scope, PrivateFd)>,
    links: Table<Inbound>,
    qps: QpTable,
}

impl Responder {
    pub(crate) fn add_qp(&mut self, port: &mut Port, qp: QpId) -> Result<Qpn, Refusal> {
        if self.listeners.is_empty() {
            // Starting at random keeps a dead process's QP numbers dead.
            let first = random::u32() as u16 % Slot::LAST;
            let slots = (0..Slot::LAST).map(|step| Name::Process(Slot((first + step) % Slot::LAST + 1)));
            let Some(Name::Process(slot)) = self.listen(port, None, slots)? else {
                refuse!(
                    Exhausted,
                    "the fabric \"{}\" already has {} processes; give this job its own with --fabric",
                    port.fabric,
                    Slot::LAST
                );
            };
            port.slot = slot;
            crate::engine::tap::announce(port);
        }
        Ok(port.slot.qp(self.qps.assign(qp)))
    }

    /// Takes the first of `names` that is free, if any is.
    fn listen(
        &mut self,
        port: &Port,
        scope: Scope,
        names: impl Iterator<Item = Name>,
    ) -> Result<Option<Name>, Refusal> {
        let failed =
            |error: std::io::Error| Refusal::system(format_args!("join the fabric \"{}\"", port.fabric), error);
        let (socket, name) = match sockets::claim_any(&port.fabric, names) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            claimed => claimed.map_err(|errno| failed(errno.into()))?,
        };
        let id = self.listeners.insert((scope, Listener::new(&port.fabric, socket)));
        let opened = self.listeners[id].1.open(&port.reactor, Token::Listener(id.index()));
        opened.map(|()| Some(name)).map_err(failed).inspect_err(|_| _ = self.listeners.remove(id))
    }

    pub(crate) fn join_group(&mut self, port: &Port, group: Gid) -> Result<(), Refusal> {
        if self.listen(port, Some(group), (0..GROUP_MEMBERS).map(|index| Name::Member { group, index }))?.is_none() {
            refuse!(Exhausted, "the group {group} already has {GROUP_MEMBERS} processes, the most that shm allows");
        }
        Ok(())
    }

    pub(crate) fn leave_group(&mut self, port: &Port, group: Gid) {
        for id in self.listeners.ids_where(|listener| listener.0 == Some(group)) {
            self.listeners.remove(id).into_iter().for_each(|(_, listener)| listener.close(&port.reactor));
        }
        for id in self.pending.ids_where(|pending| pending.0 == Some(group)) {
            self.pending.remove(id).inspect(|(_, socket)| port.reactor.remove(socket));
        }
        for id in self.links.ids_where(|inbound| inbound.group == Some(group)) {
            self.close(port, id.index());
        }
    }

    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|inbound| &mut inbound.link)
    }

    pub(crate) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        self.links().for_each(|link| link.revoke_advertisements(notice));
        self.qps.notice(verbs, notice);
    }

    /// See [`Listener::retry`].
    pub(crate) fn retry_listeners(&mut self, port: &Port) -> bool {
        self.listeners.values_mut().fold(false, |any, (_, listener)| listener.retry(&port.reactor) | any)
    }

    pub(crate) fn accept(&mut self, port: &Port, index: u32) {
        let Some((scope, listener)) = self.listeners.id_at(index).map(|id| &mut self.listeners[id]) else { return };
        while let Some(socket) = listener.accept() {
            let id = self.pending.insert((*scope, socket));
            if port.reactor.add(&self.pending[id].1, Token::Pending(id.index()).into(), Interest::IN).is_err() {
                self.pending.remove(id);
            }
        }
    }

    /// Takes up the links that peers have opened so far, without waiting for the progress thread.
    pub(crate) fn accept_pending(&mut self, port: &Port, requester: &mut Requester) {
        for listener in self.listeners.ids_where(|listener| listener.0.is_none()) {
            self.accept(port, listener.index());
        }
        for pending in self.pending.ids_where(|_| true) {
            self.read_hello(port, requester, pending.index());
            // Its requests may have come before it could see that we sleep.
            port.wake_by(Instant::now());
        }
    }

    /// Reads a pending connection's first message, which makes it a pair of links or ends it.
    pub(crate) fn read_hello(&mut self, port: &Port, requester: &mut Requester, index: u32) {
        let Some(id) = self.pending.id_at(index) else { return };
        let Some((first, file)) = Message::receive(&self.pending[id].1) else { return };
        let Some((scope, socket)) = self.pending.remove(id) else { return };
        port.reactor.remove(&socket);
        if let Message::Goodbye(_) = first {
            return;
        }
        match (LinkPair::accept(port, socket, first, file), scope) {
            (Ok(pair), None) => {
                if requester.add_link(port, pair.outbound).is_ok() {
                    self.add_link(port, pair.inbound, None);
                }
            }
            // Nothing goes back to a group's sender, so here the inbound link watches the socket.
            (Ok(pair), Some(_)) => {
                let id = self.add_link(port, pair.inbound, scope);
                let token = Token::Inbound(id.index()).into();
                if port.reactor.add(&self.links[id].link.control.socket, token, Interest::IN).is_err() {
                    self.links.remove(id);
                }
            }
            (Err(reason), _) => explain!(Error, Code::BadPeer, "refused a link from another process: {reason}"),
        }
    }

    pub(crate) fn add_link(&mut self, port: &Port, link: Link, group: Scope) -> Id<Inbound> {
        link.warm_up(self.links.len());
        self.links.insert(Inbound::new(port, link, group))
    }

    /// Reads the socket of a group's link.
    pub(crate) fn receive(&mut self, port: &Port, verbs: &mut Verbs, index: u32) {
        let Some(socket) = self.links.id_at(index).map(|id| &self.links[id].link.control.socket) else { return };
        socket.receive();
        if socket.is_closed() {
            self.remove_closed(port, verbs);
        }
    }

    #[cold]
    pub(crate) fn remove_closed(&mut self, port: &Port, verbs: &mut Verbs) {
        for id in self.links.ids_where(|inbound| inbound.link.control.socket.is_closed()) {
            // What the peer sent before it left is still delivered, as from a wire.
            self.links[id].serve_the_rest(port, verbs, &mut self.qps);
            self.close(port, id.index());
        }
    }

    #[cold]
    fn close(&mut self, port: &Port, index: u32) {
        let removed = self.links.id_at(index).and_then(|id| self.links.remove(id));
        if let Some(inbound) = removed.filter(|inbound| inbound.group.is_some()) {
            port.reactor.remove(&inbound.link.control.socket);
        }
    }

    #[inline]
    pub(crate) fn progress(
        &mut self,
        port: &Port,
        verbs: &mut Verbs,
        requester: &mut Requester,
        caller: Caller,
    ) -> bool {
        let (mut worked, mut broken) = (false, false);
        for inbound in self.links.values_mut() {
            if !inbound.has_news() {
                continue;
            }
            match inbound.serve(port, verbs, &mut self.qps, caller) {
                Ok(false) => continue,
                Ok(true) => inbound.trade_notes(requester),
                Err(malformed) => {
                    inbound.link.control.socket.close_as_corrupt(malformed);
                    inbound.corrupt = true;
                    broken = true;
                }
            }
            worked = true;
        }
        if broken {
            self.close_corrupt(port, verbs);
        }
        worked
    }

    #[cold]
    fn close_corrupt(&mut self, port: &Port, verbs: &mut Verbs) {
        for id in self.links.ids_where(|inbound| inbound.corrupt) {
            verbs.count(Counter::LinksCorrupt);
            self.close(port, id.index());
        }
    }
}
