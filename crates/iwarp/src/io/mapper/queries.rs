//! Asking the peer's port mapper where to connect.
//!
//! Most hosts have none, and many do not say so. So a call waits only briefly, and not at all for a host
//! that was silent before. Then it tries the plain port, and changes over if an answer still comes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nicless_core::{CmId, CmIdEntry, SideTable, Verbs};
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use nicless_host::{log, random};
use rustix::io::Result;
use rustix::net::{self, AddressFamily, RecvFlags};

use super::{ANSWERS, DATAGRAMS_PER_TURN, drop_datagram, is_announced, receive, send, udp_socket};
use crate::io::connections::Phase;
use crate::io::dialling::{Call, ends};
use crate::io::{Iwarp, sys};
use crate::wire::mapper::{Kind, Message, PORT};

/// The ms that we wait after each request. The call goes ahead after the first.
const PAUSES: [u64; 5] = [50, 150, 800, 3000, 6000];
/// A handle's low bits count the requests, since iwpmd ignores a handle that it has answered.
const COUNT_BITS: u64 = 0xff;
const MOST_SILENT_HOSTS: usize = 1024;

struct Query {
    cm_id: CmId,
    local: SocketAddr,
    peer: SocketAddr,
    requests: usize,
    due: Instant,
    /// Until it is dialled.
    call: Option<Call>,
}

#[derive(Default)]
pub(in crate::io) struct Queries {
    by_handle: BTreeMap<u64, Query>,
    handles: SideTable<CmIdEntry, u64>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// One for each of our addresses that has asked, while there is any query.
    sockets: BTreeMap<IpAddr, PrivateFd>,
    /// Oldest first.
    silent_hosts: VecDeque<IpAddr>,
    /// An answer that came between two tries of the plain port.
    mapped_ports: SideTable<CmIdEntry, u16>,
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
    fn ask(&mut self, handle: u64, mut query: Query, reactor: &Reactor) {
        let (connecting, accepting) = (query.local, query.peer);
        self.tell(
            &query,
            Message { kind: Kind::Request, handle: handle + query.requests as u64, connecting, accepting },
        );
        query.due = Instant::now() + Duration::from_millis(PAUSES[query.requests]);
        query.requests += 1;
        reactor.wake_by(query.due);
        self.deadlines.insert((query.due, handle));
        self.handles.insert(query.cm_id, handle);
        self.by_handle.insert(handle, query);
    }

    fn remove(&mut self, handle: u64) -> Option<Query> {
        let query = self.by_handle.remove(&handle)?;
        self.deadlines.remove(&(query.due, handle));
        self.handles.remove(query.cm_id);
        Some(query)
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
}

impl Iwarp {
    pub(in crate::io) fn look_up_and_dial(&mut self, verbs: &mut Verbs, mut call: Call) {
        let (cm_id, [local, peer]) = (call.cm_id, ends(verbs, call.cm_id));
        let (queries, reactor) = (&mut self.queries, self.connections.reactor());
        call.mapped_port = queries.mapped_ports.remove(cm_id);
        let has_asked = call.mapped_port.is_some() || queries.handles.get(cm_id).is_some();
        if has_asked || is_announced(verbs.profile(), peer) || queries.open_socket(local, reactor).is_err() {
            return self.dial(verbs, call);
        }
        let mut waiting = Some(call);
        let at_once = waiting.take_if(|_| queries.silent_hosts.contains(&peer.ip()));
        let query = Query { cm_id, local, peer, requests: 0, due: Instant::now(), call: waiting };
        queries.ask(random::u64() & !COUNT_BITS, query, reactor);
        match at_once {
            Some(call) => self.dial(verbs, call),
            // A nearby host that has no mapper has said so already.
            None => self.hear_mappers(verbs),
        }
    }

    /// The CM id needs no answer any longer.
    pub(in crate::io) fn end_query(&mut self, cm_id: CmId) {
        self.queries.mapped_ports.remove(cm_id);
        if let Some(&handle) = self.queries.handles.get(cm_id) {
            self.queries.remove(handle);
            self.queries.close_idle_sockets(self.connections.reactor());
        }
    }

    pub(in crate::io) fn hear_mappers(&mut self, verbs: &mut Verbs) {
        let answers: Vec<_> = self.queries.sockets.values().flat_map(|socket| receive(verbs, socket)).collect();
        answers.into_iter().for_each(|(answer, _)| self.take_answer(verbs, answer));
        for host in self.queries.take_refusals() {
            let refused = self.queries.by_handle.iter().filter(|(_, query)| query.peer.ip() == host);
            for handle in refused.map(|(&handle, _)| handle).collect::<Vec<_>>() {
                self.queries
                    .remove(handle)
                    .and_then(|query| query.call)
                    .into_iter()
                    .for_each(|call| self.dial(verbs, call));
            }
        }
        self.queries.close_idle_sockets(self.connections.reactor());
    }

    /// As on Linux, a rejection leads to the plain port. Of an accept only the port counts.
    fn take_answer(&mut self, verbs: &mut Verbs, answer: Message) {
        let is_answer = answer.kind == Kind::Reject || answer.kind == Kind::Accept && answer.accepting.port() != 0;
        let Some(query) = is_answer.then(|| self.queries.remove(answer.handle & !COUNT_BITS)).flatten() else {
            return drop_datagram(verbs, "it answers no request of ours");
        };
        self.queries.silent_hosts.retain(|&host| host != query.peer.ip());
        let mut mapped_port = None;
        if answer.kind == Kind::Accept {
            self.queries.tell(&query, Message { kind: Kind::Ack, ..answer });
            log!(Info, "the port mapper of {} names TCP port {}", query.peer, answer.accepting.port());
            mapped_port = Some(answer.accepting.port()).filter(|&port| port != query.peer.port());
        }
        let mut call = match (query.call, mapped_port) {
            (Some(call), _) => call,
            (None, None) => return,
            (None, Some(port)) => match self.take_back_call(query.cm_id) {
                Some(call) => Call::new(call.cm_id, call.ours),
                None => return self.queries.mapped_ports.insert(query.cm_id, port),
            },
        };
        call.mapped_port = mapped_port;
        self.dial(verbs, call);
    }

    /// Closes the connection to the plain port, if there is one.
    fn take_back_call(&mut self, cm_id: CmId) -> Option<Call> {
        let id = *self.by_cm_id.get(cm_id)?;
        let Phase::Asking { call, .. } = &self.connections[id].phase else { return None };
        let call = call.clone();
        self.discard(id);
        Some(call)
    }

    /// Says whether any was due.
    pub(in crate::io) fn run_query_timers(&mut self, verbs: &mut Verbs) -> bool {
        let mut worked = false;
        while let Some(&(due, handle)) = self.queries.deadlines.first() {
            if due > Instant::now() {
                self.connections.reactor().wake_by(due);
                break;
            }
            // If this process was stopped, the answer may have come long ago.
            if !std::mem::replace(&mut worked, true) {
                self.hear_mappers(verbs);
            }
            let Some(mut query) = self.queries.remove(handle) else { continue };
            let call = query.call.take();
            self.queries.note_silence(query.peer.ip());
            if query.requests < PAUSES.len() {
                self.queries.ask(handle, query, self.connections.reactor());
            }
            call.into_iter().for_each(|call| self.dial(verbs, call));
            self.queries.close_idle_sockets(self.connections.reactor());
        }
        worked
    }
}
