//! Bound ports and listeners, and the strangers who have yet to send their request.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use nicless_core::{CmId, Code, Refusal, Verbs};
use nicless_host::reactor::Interest;
use nicless_host::{explain, timeouts};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::connections::Phase;
use super::socket::Socket;
use super::{Iwarp, device};

/// How long a stranger has to send its whole request.
const INTRODUCTION: Duration = Duration::from_secs(5);
/// How long a listener rests when it cannot accept, so that it does not spin.
const REST: Duration = Duration::from_millis(100);
const ACCEPTS_PER_TURN: usize = 64;
const MOST_STRANGERS: u64 = 1024;

/// What an endpoint has bound: for a wildcard, a socket on each of the interface's addresses.
/// One socket stands for all of 127.0.0.0/8.
pub(super) struct Port {
    pub(super) sockets: Vec<(SocketAddr, Socket)>,
}

impl Iwarp {
    pub(super) fn bind_port(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr) -> Result<u16, Refusal> {
        let (device, options) = (verbs.device(), verbs.endpoint(id).options());
        let wanted = device::socket_address(device, address);
        let places: Vec<_> = if wanted.ip().is_unspecified() {
            let covers = |is_ipv4| wanted.is_ipv4() == is_ipv4 || wanted.is_ipv6() && !options.only_own_family;
            let covered = device.addresses().filter(|ours| covers(ours.is_ipv4()));
            covered.map(|ours| device::socket_address(device, (ours, wanted.port()).into())).collect()
        } else {
            device::check_local(device, &self.interface, wanted.ip())?;
            vec![wanted]
        };
        let whole = if wanted.ip().is_unspecified() { with_all_of_loopback(&places) } else { None };
        let bind = |places: &[_]| bind_all(places, device.gids[0].interface_index, options.reuse_address);
        // A port that is free on the first address may be taken on another.
        let mut tries = if wanted.port() == 0 { 16 } else { 1 };
        let sockets = loop {
            tries -= 1;
            // An old kernel refuses the wildcard, and so does a port that is taken on another interface.
            match whole.as_deref().and_then(|whole| bind(whole).ok()).map_or_else(|| bind(&places), Ok) {
                Err(Errno::ADDRINUSE) if tries > 0 => {}
                result => break result,
            }
        };
        let sockets =
            sockets.map_err(|error| explain(format!("bind TCP port {address} on {}", self.interface), error))?;
        let port = sockets[0].0.port();
        self.ports.insert(id, Port { sockets });
        Ok(port)
    }

    pub(super) fn start_listening(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        let Some(port) = self.ports.get(id) else { return Ok(()) };
        for (address, socket) in &port.sockets {
            socket.prepare(*address, verbs.endpoint(id).options().type_of_service);
            socket.listen().map_err(|error| explain(format!("listen on {address}"), error))?;
        }
        let refusal = |error| Refusal::system("watch the listening socket", error);
        self.connections.open().map_err(refusal)?;
        let reactor = self.connections.reactor();
        port.sockets
            .iter()
            .try_for_each(|(_, socket)| reactor.add(socket, id.index().into(), Interest::IN))
            .map_err(refusal)?;
        self.listeners.insert(id.index(), id);
        Ok(())
    }

    pub(super) fn release_port(&mut self, id: CmId) {
        let Some(port) = self.ports.remove(id) else { return };
        if self.listeners.remove(&id.index()).is_some() {
            port.sockets.iter().for_each(|(_, socket)| self.connections.reactor().remove(socket));
            let waiting = self
                .connections
                .ids_where(|phase| matches!(phase, Phase::Stranger { listener, .. } if *listener == id));
            waiting.into_iter().for_each(|stranger| self.discard(stranger));
        }
    }

    pub(super) fn accept_strangers(&mut self, verbs: &mut Verbs, listener: CmId) {
        for index in 0..self.ports.get(listener).map_or(0, |port| port.sockets.len()) {
            for _ in 0..ACCEPTS_PER_TURN {
                let Some((local, listening)) = self.ports.get(listener).map(|port| &port.sockets[index]) else {
                    return;
                };
                // The kernel holds further callers, at no cost in descriptors.
                if verbs.endpoint(listener).is_backlogged() {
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

    fn admit(&mut self, verbs: &mut Verbs, listener: CmId, socket: Socket) {
        let (Ok(local), Ok(peer)) = (socket.local(), socket.peer()) else { return };
        // What this host sends to its other addresses passes through loopback too.
        if !device::has(verbs.device(), local.ip()) {
            return verbs.count("dropped_stranger");
        }
        let path = socket.path(local, peer);
        let Ok(id) =
            self.connections.add(socket, path, Phase::Stranger { listener, local, peer, received: Vec::new() })
        else {
            return verbs.count("dropped_stranger");
        };
        self.connections.set_deadline(id, Some(timeouts::patience(INTRODUCTION)));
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
        verbs.count("accept_stalls");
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

/// `places` with the wildcard for their IPv4 addresses, if those are loopback's: it has too many to list.
fn with_all_of_loopback(places: &[SocketAddr]) -> Option<Vec<SocketAddr>> {
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = places.iter().copied().partition(SocketAddr::is_ipv4);
    let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, ipv4.first()?.port()));
    ipv4.iter().all(|place| place.ip().is_loopback()).then(|| [vec![wildcard], ipv6].concat())
}

/// Binds one port on all the `places` that are usable: a new IPv6 address is not, at first.
fn bind_all(places: &[SocketAddr], interface_index: u32, shared: bool) -> Result<Vec<(SocketAddr, Socket)>, Errno> {
    let mut sockets: Vec<(SocketAddr, Socket)> = Vec::new();
    for mut place in places.iter().copied() {
        place.set_port(sockets.first().map_or(place.port(), |first| first.0.port()));
        let bound = if place.ip().is_unspecified() {
            Socket::bound_within(interface_index, place, shared)
        } else {
            Socket::bound(place, shared)
        };
        match bound {
            Ok(socket) => sockets.push((socket.local()?, socket)),
            Err(Errno::ADDRNOTAVAIL) => {}
            Err(error) => return Err(error),
        }
    }
    if sockets.is_empty() { Err(Errno::ADDRNOTAVAIL) } else { Ok(sockets) }
}

fn explain(attempt: String, error: Errno) -> Refusal {
    let hint = match error {
        Errno::MFILE => " (each iWARP connection takes a descriptor; raise `ulimit -n`)",
        Errno::ADDRINUSE => " (iWARP shares its ports with all TCP programs)",
        _ => "",
    };
    Refusal::system(format_args!("{attempt}{hint}"), error)
}
