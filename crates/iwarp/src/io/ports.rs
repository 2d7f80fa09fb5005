//! Bound ports: rdma_cm's claim to each, and the TCP sockets that hold it.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use nicless_core::ports::{self, PortClaim};
use nicless_core::{CmId, CmOptions, Code, Profile, Refusal, Verbs};
use nicless_host::process::fork::PrivateFd;
use nicless_host::{explain, random};
use rustix::io::Errno;

use super::socket::Socket;
use super::{Iwarp, device};

type Sockets = Vec<(SocketAddr, Socket)>;

/// What a CM id has bound.
pub(super) struct Port {
    /// As the program gave it, but with the port that was chosen.
    address: SocketAddr,
    /// For a wildcard, one on each of the interface's addresses. One stands for all of 127.0.0.0/8.
    pub(super) sockets: Sockets,
    /// The names by which the port mapper finds a listener.
    pub(super) signs: Vec<PrivateFd>,
    claim: PortClaim,
}

impl Iwarp {
    /// As on Linux, rdma_cm's rules come first, and then TCP's.
    pub(super) fn bind_port(
        &mut self,
        verbs: &Verbs,
        id: CmId,
        address: SocketAddr,
        implicit: bool,
    ) -> Result<u16, Refusal> {
        let (device, cm_id) = (verbs.profile(), verbs.cm_id(id));
        if !address.ip().to_canonical().is_unspecified() {
            device::check_local(device, &self.interface, address.ip())?;
        }
        let scope = device::scope(device);
        let claim = |port| {
            PortClaim::new(&scope, cm_id, SocketAddr::new(address.ip(), port), implicit)
                .map_err(|error| self.explain_clash(port, error))
        };
        let bind = |port| bind_places(device, cm_id.options(), SocketAddr::new(address.ip(), port));
        let refusal = |error| explain(format!("bind TCP port {address} on {}", self.interface), error);
        let (claim, sockets) = if address.port() == 0 {
            let sockets = bind_any_port(bind).map_err(refusal)?;
            (claim(sockets.first().map_or(0, |(at, _)| at.port()))?, sockets)
        } else {
            (claim(address.port())?, bind(address.port()).map_err(refusal)?)
        };
        let address = SocketAddr::new(address.ip(), claim.port());
        self.ports.insert(id, Port { address, sockets, signs: Vec::new(), claim });
        Ok(address.port())
    }

    fn explain_clash(&self, port: u16, error: Errno) -> Refusal {
        ports::explain(port, error, format_args!("on {}; choose another", self.interface))
    }

    /// Stops sharing the port, as a listener must, and returns where it listens.
    pub(super) fn keep_port_to_itself(&mut self, id: CmId) -> Result<Vec<SocketAddr>, Refusal> {
        let Some(port) = self.ports.get_mut(id) else { return Ok(Vec::new()) };
        let (number, places) = (port.address.port(), port.claim.keep_to_itself());
        places.map_err(|error| self.explain_clash(number, error))
    }

    /// Gives a wildcard a socket on each address that the interface has now, and on no other.
    pub(super) fn cover_addresses(&mut self, verbs: &Verbs, id: CmId) {
        let Some(port) = self.ports.get_mut(id) else { return };
        let options = verbs.cm_id(id).options();
        let wanted = places(verbs.profile(), options, port.address);
        let is_stale = |(at, _): &mut (SocketAddr, Socket)| !at.ip().is_unspecified() && !wanted.contains(at);
        port.sockets.extract_if(.., is_stale).for_each(|(_, socket)| self.connections.reactor().remove(&socket));
        for place in wanted {
            if !port.sockets.iter().any(|(at, _)| covers(*at, place)) {
                match Socket::bound(place, options.reuse_address) {
                    Ok(socket) => port.sockets.push((place, socket)),
                    Err(error) => explain!(Warn, Code::SystemError, "{}", explain(format!("listen on {place}"), error)),
                }
            }
        }
    }

    /// The socket from which the CM id connects. Its others close.
    pub(super) fn take_socket(&mut self, id: CmId, local: SocketAddr) -> Result<Socket, Errno> {
        let sockets = self.ports.get_mut(id).map(|port| std::mem::take(&mut port.sockets)).unwrap_or_default();
        let found = sockets.into_iter().find(|(at, _)| covers(*at, local));
        found.map_or_else(|| Socket::bound(local, false), |(_, socket)| Ok(socket))
    }

    /// Holds the port for another try. Returns false if somebody has taken it meanwhile.
    pub(super) fn bind_again(&mut self, id: CmId, local: SocketAddr) -> bool {
        let (Some(port), Ok(socket)) = (self.ports.get_mut(id), Socket::bound(local, false)) else { return false };
        port.sockets = vec![(local, socket)];
        true
    }
}

fn covers(bound: SocketAddr, place: SocketAddr) -> bool {
    bound.ip() == place.ip() || bound.ip().is_unspecified() && place.is_ipv4()
}

/// The addresses that `address` stands for: itself, or for a wildcard those that the interface has.
fn places(device: &Profile, options: CmOptions, address: SocketAddr) -> Vec<SocketAddr> {
    let address = device::socket_address(device, address);
    if !address.ip().is_unspecified() {
        return vec![address];
    }
    let is_meant = |is_ipv4| address.is_ipv4() == is_ipv4 || address.is_ipv6() && !options.only_own_family;
    let meant = device.addresses().filter(|ours| is_meant(ours.is_ipv4()));
    meant.map(|ours| device::socket_address(device, (ours, address.port()).into())).collect()
}

fn bind_places(device: &Profile, options: CmOptions, address: SocketAddr) -> Result<Sockets, Errno> {
    let places = places(device, options, address);
    let bind = |places: &[_]| bind_all(places, device::interface_index(device), options.reuse_address);
    let whole = if address.ip().to_canonical().is_unspecified() { with_all_of_loopback(&places) } else { None };
    // An old kernel refuses the wildcard, and so does a port that is taken on another interface.
    whole.and_then(|whole| bind(&whole).ok()).map_or_else(|| bind(&places), Ok)
}

/// The kernel's choice, if it has one. It passes over ports in TIME_WAIT, which can be bound by number,
/// and its choice for a wildcard's first address may be taken on another.
fn bind_any_port(bind: impl Fn(u16) -> Result<Sockets, Errno>) -> Result<Sockets, Errno> {
    let is_settled = |result: &Result<Sockets, Errno>| !matches!(result, Err(Errno::ADDRINUSE));
    Some(bind(0))
        .filter(is_settled)
        .or_else(|| ephemeral_ports().map(bind).find(is_settled))
        .unwrap_or(Err(Errno::ADDRINUSE))
}

/// Those from which the kernel chooses, from a random one on.
#[cold]
fn ephemeral_ports() -> impl Iterator<Item = u16> {
    let setting = |name| std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
    let range = |text: &str| -> Option<RangeInclusive<u16>> {
        let mut ends = text.trim().split(['-', '\t']).map(|end| end.parse().ok());
        let first = ends.next()??;
        Some(first..=ends.next().unwrap_or(Some(first))?)
    };
    let all = range(&setting("ip_local_port_range")).unwrap_or(32768..=60999);
    let reserved: Vec<_> = setting("ip_local_reserved_ports").split(',').filter_map(range).collect();
    let (count, start) = (all.len(), random::u32() as usize % all.len().max(1));
    all.cycle().skip(start).take(count).filter(move |port| !reserved.iter().any(|range| range.contains(port)))
}

/// `places` with the wildcard for their IPv4 addresses, if those are loopback's: it has too many to list.
fn with_all_of_loopback(places: &[SocketAddr]) -> Option<Vec<SocketAddr>> {
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = places.iter().copied().partition(SocketAddr::is_ipv4);
    let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, ipv4.first()?.port()));
    ipv4.iter().all(|place| place.ip().is_loopback()).then(|| [vec![wildcard], ipv6].concat())
}

/// Binds one port on all the `places`.
fn bind_all(places: &[SocketAddr], interface_index: u32, shared: bool) -> Result<Sockets, Errno> {
    let mut sockets = Sockets::new();
    for mut place in places.iter().copied() {
        place.set_port(sockets.first().map_or(place.port(), |first| first.0.port()));
        let bound = if place.ip().is_unspecified() {
            Socket::bound_within(interface_index, place, shared)
        } else {
            Socket::bound(place, shared)
        };
        match bound {
            Ok(socket) => sockets.push((socket.local()?, socket)),
            // The device has yet to hear that this one of its addresses is gone.
            Err(Errno::ADDRNOTAVAIL) if places.len() > 1 => {}
            Err(error) => return Err(error),
        }
    }
    Ok(sockets)
}

pub(super) fn explain(attempt: String, error: Errno) -> Refusal {
    let hint = match error {
        Errno::MFILE => " (each iWARP connection takes a descriptor; raise `ulimit -n`)",
        Errno::ADDRINUSE => " (iWARP shares its ports with all TCP programs)",
        _ => "",
    };
    Refusal::system(format_args!("{attempt}{hint}"), error)
}
