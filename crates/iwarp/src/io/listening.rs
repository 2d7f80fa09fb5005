//! Listeners, and the strangers who have yet to send their request.

use std::time::{Duration, Instant};

use nicless_core::{CmId, Code, Counter, Refusal, Verbs};
use nicless_host::explain;
use nicless_host::report::timeouts;
use nicless_host::wait::reactor::Interest;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::connections::Phase;
use super::mapper::{self, Service};
use super::ports::explain;
use super::socket::Socket;
use super::{Iwarp, device};

/// How long a stranger has to send its whole request.
const INTRODUCTION: Duration = Duration::from_secs(5);
/// How long a listener rests when it cannot accept, so that it does not spin.
const REST: Duration = Duration::from_millis(100);
const ACCEPTS_PER_TURN: usize = 64;
const MOST_STRANGERS: u64 = 1024;

impl Iwarp {
    pub(super) fn start_listening(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        self.allocate_scratch()?;
        self.connections.open().map_err(|error| Refusal::system("watch the listening socket", error))?;
        let places = self.keep_port_to_itself(id)?;
        self.cover_addresses(verbs, id);
        self.listen_on_all(verbs, id)?;
        self.listeners.insert(id.index(), id);
        if let Some(port) = self.ports.get_mut(id) {
            port.signs = mapper::announce(verbs.profile(), &places);
        }
        if self.mapper.is_none() {
            self.mapper = Service::join(verbs.profile(), self.connections.interrupts.reactor());
        }
        Ok(())
    }

    /// Does no harm to a socket that listens already.
    fn listen_on_all(&self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        let reactor = self.connections.reactor();
        for (address, socket) in self.ports.get(id).into_iter().flat_map(|port| &port.sockets) {
            socket.prepare(*address, verbs.cm_id(id).options().type_of_service);
            socket.listen().map_err(|error| explain(format!("listen on {address}"), error))?;
            reactor.remove(socket);
            let watched = reactor.add(socket, id.index().into(), Interest::IN);
            watched.map_err(|error| Refusal::system("watch the listening socket", error))?;
        }
        Ok(())
    }

    /// The interface's addresses have changed.
    pub(super) fn follow_addresses(&mut self, verbs: &Verbs) {
        for id in self.listeners.values().copied().collect::<Vec<_>>() {
            self.cover_addresses(verbs, id);
            if let Err(why) = self.listen_on_all(verbs, id) {
                explain!(Warn, Code::SystemError, "{why}");
            }
        }
    }

    pub(super) fn stop_listening(&mut self, id: CmId) {
        if self.listeners.remove(&id.index()).is_none() {
            return;
        }
        let sockets = self.ports.get(id).into_iter().flat_map(|port| &port.sockets);
        sockets.for_each(|(_, socket)| self.connections.reactor().remove(socket));
        let waiting =
            self.connections.ids_where(|phase| matches!(phase, Phase::Stranger { listener, .. } if *listener == id));
        waiting.into_iter().for_each(|stranger| self.discard(stranger));
        if self.listeners.is_empty() {
            self.mapper = None;
        }
    }

    pub(super) fn accept_strangers(&mut self, verbs: &mut Verbs, listener: CmId) {
        for index in 0..self.ports.get(listener).map_or(0, |port| port.sockets.len()) {
            for _ in 0..ACCEPTS_PER_TURN {
                let Some((local, listening)) = self.ports.get(listener).map(|port| &port.sockets[index]) else {
                    return;
                };
                // The kernel holds further callers, at no cost in descriptors.
                if verbs.cm_id(listener).is_backlogged() {
                    return self.watch_listener(listener, Interest::empty());
                }
                match (*local, listening.accept()) {
                    (_, Ok(socket)) => self.admit(verbs, listener, socket),
                    (_, Err(Errno::AGAIN)) => break,
                    (_, Err(Errno::CONNABORTED)) => {}
                    (_, Err(Errno::MFILE | Errno::NFILE)) if !self.strangers.is_empty() && listening.is_readable() => {
                        self.evict_stranger(verbs)
                    }
                    // The descriptor is taken before the queue is looked at.
                    (_, Err(_)) if !listening.is_readable() => break,
                    (local, Err(error)) => {
                        return self.rest(verbs, listener, explain(format!("accept on {local}"), error));
                    }
                }
            }
        }
    }

    fn admit(&mut self, verbs: &mut Verbs, listener: CmId, mut socket: Socket) {
        let (Ok(local), Ok(peer)) = (socket.local(), socket.peer()) else { return };
        // What this host sends to its other addresses passes through loopback too.
        if !device::has(verbs.profile(), local.ip()) {
            return verbs.count(Counter::DroppedStranger);
        }
        let path = socket.path(local, peer);
        let Ok(id) =
            self.connections.add(socket, path, Phase::Stranger { listener, local, peer, received: Vec::new() })
        else {
            return verbs.count(Counter::DroppedStranger);
        };
        self.connections.set_deadline(id, Some(timeouts::effective(INTRODUCTION)));
        self.strangers.push_back(id);
        self.serve(verbs, id);
        // Strangers must leave the program its descriptors.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if self.strangers.len() as u64 > MOST_STRANGERS.min(descriptors / 4) {
            self.evict_stranger(verbs);
        }
    }

    /// Makes the oldest stranger one no longer: by its request if that has come, or by force.
    fn evict_stranger(&mut self, verbs: &mut Verbs) {
        let Some(&oldest) = self.strangers.front() else { return };
        self.serve(verbs, oldest);
        if self.strangers.front() == Some(&oldest) {
            self.turn_away(verbs, oldest, "it sent no request, and its descriptor is needed");
        }
    }

    fn rest(&mut self, verbs: &mut Verbs, listener: CmId, why: Refusal) {
        verbs.count(Counter::AcceptStalls);
        explain!(Warn, Code::SystemError, "{why}");
        self.watch_listener(listener, Interest::empty());
        let until = *self.resting_until.get_or_insert_with(|| Instant::now() + REST);
        self.connections.reactor().wake_by(until);
    }

    pub(super) fn end_rest(&mut self) {
        let Some(until) = self.resting_until else { return };
        if Instant::now() < until {
            return self.connections.reactor().wake_by(until);
        }
        self.resting_until = None;
        self.listeners.values().for_each(|&listener| self.watch_listener(listener, Interest::IN));
    }

    pub(super) fn watch_listener(&self, id: CmId, interest: Interest) {
        for (_, socket) in self.ports.get(id).into_iter().flat_map(|port| &port.sockets) {
            let _ = self.connections.reactor().modify(socket, id.index().into(), interest);
        }
    }
}
