//! The receiving half: our place in the fabric, the links that peers open, and our QP numbers.

mod decline;
mod inbound;
mod qp_table;
mod run;
mod serve;

use std::time::Instant;

use nicless_core::{Caller, Code, Counter, Gid, Id, Notice, QpId, Refusal, Table, Verbs, refuse};
use nicless_host::explain;
use nicless_host::wait::reactor::Interest;
use rustix::io::Errno;

use self::inbound::Inbound;
use self::qp_table::QpTable;
use crate::engine::Port;
use crate::engine::link::Link;
use crate::engine::listener::Listener;
use crate::engine::pair::LinkPair;
use crate::engine::requester::Requester;
use crate::engine::token::Token;
use crate::os::Socket;
use crate::wire::control::Message;
use crate::wire::fabric::{GROUP_MEMBERS, Name};

/// The multicast group that something belongs to; `None` is the worker itself.
type Scope = Option<Gid>;

#[derive(Default)]
pub(crate) struct Responder {
    listeners: Table<(Scope, Listener)>,
    /// Accepted sockets whose first message has yet to come.
    pending: Table<(Scope, Box<dyn Socket>)>,
    links: Table<Inbound>,
    qps: QpTable,
    /// The last look ended right behind the sender of a stream.
    is_close_behind: bool,
}

fn remove_where<T>(table: &mut Table<T>, is_over: impl Fn(&T) -> bool) {
    table.ids_where(is_over).into_iter().for_each(|id| _ = table.remove(id));
}

impl Responder {
    /// Returns the low bits of its number.
    pub(crate) fn add_qp(&mut self, qp: QpId) -> u16 {
        self.qps.assign(qp)
    }

    /// Takes the first of `names` that is free, if any is.
    pub(crate) fn listen(
        &mut self,
        port: &Port,
        scope: Scope,
        names: impl Iterator<Item = Name>,
    ) -> Result<Option<Name>, Refusal> {
        let failed =
            |error: std::io::Error| Refusal::system(format_args!("join the fabric \"{}\"", port.fabric), error);
        for name in names {
            let socket = match port.fabric.listen(name) {
                Err(Errno::ADDRINUSE) => continue,
                socket => socket.map_err(|errno| failed(errno.into()))?,
            };
            let id = self.listeners.insert((scope, Listener::new(socket)));
            let watched = self.listeners[id].1.watch(Token::Listener(id.index()));
            return watched.map(|()| Some(name)).map_err(failed).inspect_err(|_| _ = self.listeners.remove(id));
        }
        Ok(None)
    }

    pub(crate) fn join_group(&mut self, port: &Port, group: Gid) -> Result<(), Refusal> {
        if self.listen(port, Some(group), (0..GROUP_MEMBERS).map(|index| Name::Member { group, index }))?.is_none() {
            refuse!(Exhausted, "the group {group} already has {GROUP_MEMBERS} processes, the most that shm allows");
        }
        Ok(())
    }

    pub(crate) fn leave_group(&mut self, group: Gid) {
        remove_where(&mut self.listeners, |listener| listener.0 == Some(group));
        remove_where(&mut self.pending, |pending| pending.0 == Some(group));
        remove_where(&mut self.links, |inbound| inbound.group == Some(group));
    }

    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|inbound| &mut inbound.link)
    }

    pub(crate) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        self.links().for_each(|link| link.revoke_advertisements(notice));
        self.qps.notice(verbs, notice);
    }

    /// See [`Listener::retry`].
    pub(crate) fn retry_listeners(&mut self, port: &Port, now: Instant) -> bool {
        self.listeners.values_mut().fold(false, |any, (_, listener)| listener.retry(&port.fabric, now) | any)
    }

    pub(crate) fn accept(&mut self, port: &Port, now: Instant, index: u32) {
        let Some((scope, listener)) = self.listeners.id_at(index).map(|id| &mut self.listeners[id]) else { return };
        while let Some(socket) = listener.accept(&port.fabric, now) {
            let id = self.pending.insert((*scope, socket));
            if self.pending[id].1.watch(Token::Pending(id.index()).into(), Interest::IN).is_err() {
                self.pending.remove(id);
            }
        }
    }

    /// Takes up the links that peers have opened so far, without waiting for the progress thread.
    pub(crate) fn accept_pending(&mut self, port: &Port, now: Instant, requester: &mut Requester) {
        for listener in self.listeners.ids_where(|listener| listener.0.is_none()) {
            self.accept(port, now, listener.index());
        }
        for pending in self.pending.ids_where(|_| true) {
            self.read_hello(port, requester, pending.index());
            // Its requests may have come before it could see that we sleep.
            port.wake_by(now);
        }
    }

    /// Reads a pending connection's first message, which makes it a pair of links or ends it.
    pub(crate) fn read_hello(&mut self, port: &Port, requester: &mut Requester, index: u32) {
        let Some(id) = self.pending.id_at(index) else { return };
        let Some((first, file)) = self.pending[id].1.receive() else { return };
        let Some((scope, socket)) = self.pending.remove(id) else { return };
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
                if self.links[id].link.control.socket.watch(Token::Inbound(id.index())).is_err() {
                    self.links.remove(id);
                }
            }
            (Err(reason), _) => explain!(Error, Code::BadPeer, "refused a link from another process: {reason}"),
        }
    }

    pub(crate) fn add_link(&mut self, port: &Port, link: Link, group: Scope) -> Id<Inbound> {
        link.warm_up(port, self.links.len());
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
            self.links.remove(id);
        }
    }

    #[inline(always)]
    pub(crate) fn progress(&mut self, port: &Port, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.is_close_behind {
            self.fall_behind();
        }
        let (mut worked, mut broken) = (false, false);
        for inbound in self.links.values_mut() {
            if !inbound.has_news() {
                continue;
            }
            match inbound.serve(port, verbs, &mut self.qps, caller) {
                Ok(false) => continue,
                Ok(true) => self.is_close_behind = inbound.is_close_behind(),
                Err(malformed) => {
                    inbound.link.control.socket.close_as_corrupt(malformed);
                    inbound.corrupt = true;
                    broken = true;
                }
            }
            worked = true;
        }
        if broken {
            self.close_corrupt(verbs);
        }
        worked
    }

    /// Each look at the line that a sender is about to write takes it from that processor's cache, and stalls the
    /// sender for as long as several messages take. So a stream gets a start of about a microsecond.
    #[inline(never)]
    fn fall_behind(&mut self) {
        const PAUSES: u32 = 56;
        self.is_close_behind = false;
        (0..PAUSES).for_each(|_| std::hint::spin_loop());
    }

    #[cold]
    fn close_corrupt(&mut self, verbs: &mut Verbs) {
        for id in self.links.ids_where(|inbound| inbound.corrupt) {
            verbs.count(Counter::LinksCorrupt);
            self.links.remove(id);
        }
    }
}
