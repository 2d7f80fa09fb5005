//! Asking the peer's port mapper where to connect.
//!
//! Most hosts have none, and many do not say so. So a connection waits only briefly, and not at all for a host
//! that was silent before. Then it tries the plain port, and changes over if an answer still comes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use nicless_core::{CmId, CmIdEntry, SideTable, Timers, Verbs};
use nicless_host::log;
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use rustix::io::Result;
use rustix::net::{self, AddressFamily, RecvFlags};

use super::{ANSWERS, DATAGRAMS_PER_TURN, drop_datagram, is_announced, receive, send, udp_socket};
use crate::io::sys;
use crate::transport::{Event, take_due};
use crate::wire::mapper::{Kind, Message, PORT};

/// The ms that we wait after each request. The connection goes ahead after the first.
const PAUSES: [u64; 5] = [50, 150, 800, 3000, 6000];
/// A handle's low bits count the requests, since iwpmd ignores a handle that it has answered.
const COUNT_BITS: u64 = 0xff;
const MOST_SILENT_HOSTS: usize = 1024;

struct Query {
    cm_id: CmId,
    local: SocketAddr,
    peer: SocketAddr,
    requests: usize,
}

#[derive(Default)]
pub(in crate::io) struct Queries {
    by_handle: BTreeMap<u64, Query>,
    handles: SideTable<CmIdEntry, u64>,
    deadlines: Timers<u64>,
    /// One for each of our addresses that has asked, while there is any query.
    sockets: BTreeMap<IpAddr, PrivateFd>,
    /// Oldest first.
    silent_hosts: VecDeque<IpAddr>,
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

impl Queries {
    /// It is not connected: iwpmd answers from whichever address its route prefers.
    fn open_socket(&mut self, local: SocketAddr, reactor: &Reactor) -> std::io::Result<()> {
        if let Entry::Vacant(place) = self.sockets.entry(local.ip()) {
            let socket = udp_socket(if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
            // Without it, a host that has no mapper merely seems silent.
            let _ = sys::queue_errors(socket.as_fd(), local.is_ipv4());
            net::bind(&socket, &with_port(local, 0))?;
            reactor.add(&socket, ANSWERS, Interest::IN)?;
            place.insert(socket);
        }
        Ok(())
    }

    fn tell(&self, query: &Query, message: Message) {
        let Some(socket) = self.sockets.get(&query.local.ip()) else { return };
        let attempt = || -> Result<()> { send(socket, message, with_port(query.peer, PORT)) };
        // The first may only collect the ICMP error of an earlier datagram.
        let _ = attempt().or_else(|_| attempt());
    }

    /// Sends the query's next request, and files it until that is overdue.
    fn ask(&mut self, verbs: &Verbs, handle: u64, mut query: Query, reactor: &Reactor) {
        let (connecting, accepting) = (query.local, query.peer);
        self.tell(
            &query,
            Message { kind: Kind::Request, handle: handle + query.requests as u64, connecting, accepting },
        );
        let due = verbs.now() + Duration::from_millis(PAUSES[query.requests]);
        query.requests += 1;
        reactor.wake_by(due);
        self.deadlines.set(handle, Some(due));
        self.handles.insert(query.cm_id, handle);
        self.by_handle.insert(handle, query);
    }

    fn remove(&mut self, handle: u64) -> Option<Query> {
        self.deadlines.set(handle, None);
        self.by_handle.remove(&handle).inspect(|query| _ = self.handles.remove(query.cm_id))
    }

    fn close_idle_sockets(&mut self, reactor: &Reactor) {
        if self.by_handle.is_empty() {
            std::mem::take(&mut self.sockets).values().for_each(|socket| reactor.remove(socket));
        }
    }

    /// The hosts for which an ICMP error has come: they have no mapper, or cannot be reached.
    fn take_refusals(&self) -> Vec<IpAddr> {
        let next = |socket| net::recvfrom(socket, &mut [0; 1], RecvFlags::ERRQUEUE | RecvFlags::DONTWAIT).ok();
        let errors = self.sockets.values().flat_map(|socket| (0..DATAGRAMS_PER_TURN).map_while(move |_| next(socket)));
        errors.filter_map(|(_, _, target)| SocketAddr::try_from(target?).ok()).map(|target| target.ip()).collect()
    }

    fn note_silence(&mut self, host: IpAddr) {
        if !self.silent_hosts.contains(&host) {
            if self.silent_hosts.len() == MOST_SILENT_HOSTS {
                self.silent_hosts.pop_front();
            }
            self.silent_hosts.push_back(host);
        }
    }

    /// Asks, unless that is needless or impossible. Returns whether the connection should wait for the answer.
    pub(in crate::io) fn begin(
        &mut self,
        verbs: &Verbs,
        cm_id: CmId,
        ends: [SocketAddr; 2],
        reactor: &Reactor,
    ) -> bool {
        let ([local, peer], has_asked) = (ends, self.handles.get(cm_id).is_some());
        if has_asked || is_announced(verbs.profile(), peer) || self.open_socket(local, reactor).is_err() {
            return false;
        }
        self.ask(verbs, verbs.random() & !COUNT_BITS, Query { cm_id, local, peer, requests: 0 }, reactor);
        !self.silent_hosts.contains(&peer.ip())
    }

    pub(in crate::io) fn end(&mut self, cm_id: CmId, reactor: &Reactor) {
        if let Some(&handle) = self.handles.get(cm_id) {
            self.remove(handle);
            self.close_idle_sockets(reactor);
        }
    }

    pub(in crate::io) fn take_answers(&mut self, verbs: &mut Verbs, reactor: &Reactor, events: &mut VecDeque<Event>) {
        let answers: Vec<_> = self.sockets.values().flat_map(|socket| receive(verbs, socket)).collect();
        for (answer, _) in answers {
            match self.take_answer(answer) {
                Some(event) => events.push_back(event),
                None => drop_datagram(verbs, "it answers no request of ours"),
            }
        }
        for host in self.take_refusals() {
            let refused = self.by_handle.iter().filter(|(_, query)| query.peer.ip() == host);
            for handle in refused.map(|(&handle, _)| handle).collect::<Vec<_>>() {
                events.extend(self.remove(handle).map(|query| Event::Mapped(query.cm_id, None)));
            }
        }
        self.close_idle_sockets(reactor);
    }

    /// As on Linux, a rejection leads to the plain port. Of an accept only the port counts.
    fn take_answer(&mut self, answer: Message) -> Option<Event> {
        let port = answer.accepting.port();
        let is_accept = answer.kind == Kind::Accept && port != 0;
        let query = (is_accept || answer.kind == Kind::Reject).then(|| self.remove(answer.handle & !COUNT_BITS))??;
        self.silent_hosts.retain(|&host| host != query.peer.ip());
        if is_accept {
            self.tell(&query, Message { kind: Kind::Ack, ..answer });
            log!(Info, "the port mapper of {} names TCP port {port}", query.peer);
        }
        Some(Event::Mapped(query.cm_id, (is_accept && port != query.peer.port()).then_some(port)))
    }

    pub(in crate::io) fn run_timers(&mut self, verbs: &mut Verbs, reactor: &Reactor, events: &mut VecDeque<Event>) {
        // If this process was stopped, the answer may have come long ago.
        if self.deadlines.next().is_some_and(|due| due <= verbs.now()) {
            self.take_answers(verbs, reactor, events);
        }
        while let Some(handle) = take_due(&mut self.deadlines, verbs, |due| reactor.wake_by(due)) {
            let Some(query) = self.remove(handle) else { continue };
            self.note_silence(query.peer.ip());
            events.push_back(Event::Mapped(query.cm_id, None));
            if query.requests < PAUSES.len() {
                self.ask(verbs, handle, query, reactor);
            }
            self.close_idle_sockets(reactor);
        }
    }
}
