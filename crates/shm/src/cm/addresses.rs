//! IP addresses on shm: every local one leads to the device, and a port is an abstract socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nicless_core::{Address, Endpoint, Gid, GlobalRoute, Mtu, PortSpace, Refusal, RefusalKind, Route, limits};
use nicless_host::fork::PrivateFd;
use nicless_host::random;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::fabric::{Fabric, GID, LID};
use crate::rendezvous::{self, Name};

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
const FIRST_MULTICAST_LID: u16 = 0xc000;

pub(super) fn name_of(space: PortSpace, address: SocketAddr) -> Name {
    Name::Port { space, ipv6: address.ip().to_canonical().is_ipv6(), port: address.port() }
}

/// Asks the kernel, with a socket that never listens or sends.
fn is_local(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let try_it = || {
        net::bind(
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?,
            &SocketAddr::new(address, 0),
        )
    };
    address.is_loopback()
        || address.is_unspecified()
        || !matches!(try_it(), Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}

fn refusal(errno: Errno, reason: String) -> Refusal {
    Refusal::new(RefusalKind::System(errno.raw_os_error()), reason)
}

fn address_of(gid: Gid, lid: u16) -> Address {
    Address {
        route: Some(GlobalRoute { gid, hop_limit: 1, ..GlobalRoute::default() }),
        lid,
        port: limits::PORT,
        ..Address::default()
    }
}

/// The way to any process in the fabric.
pub(super) fn route_from(local: IpAddr) -> Route {
    Route {
        local,
        local_gid: GID,
        peer_gid: GID,
        address: Address { route: None, ..address_of(GID, LID) },
        mtu: Mtu::B4096,
    }
}

pub(super) fn route(local: Option<IpAddr>, peer: IpAddr) -> Result<Route, Refusal> {
    if peer.is_multicast() {
        let loopback = if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        return Ok(route_from(local.unwrap_or(loopback)));
    }
    if !is_local(peer) {
        return Err(refusal(
            Errno::HOSTUNREACH,
            format!(
                "{peer} is not an address of this network namespace, and shm reaches no other host or container; \
                 run both ends with `nicless run --transport roce --interface NAME`"
            ),
        ));
    }
    Ok(route_from(local.unwrap_or(peer)))
}

/// The group's GID as IP over InfiniBand forms it (RFC 4391, section 4).
pub(super) fn group_address(group: IpAddr) -> Address {
    let bits = match group {
        IpAddr::V4(group) => 0xff12_401b_ffff << 80 | u128::from(group.to_bits() & 0x0fff_ffff),
        IpAddr::V6(group) if group.segments()[1] == 0xa01b => group.to_bits(),
        IpAddr::V6(group) => 0xff12_601b_ffff << 80 | group.to_bits() & ((1 << 80) - 1),
    };
    address_of(Gid(bits.to_be_bytes()), FIRST_MULTICAST_LID)
}

/// Takes a port for `endpoint`, and returns the sockets that hold it. A port that will only be a
/// connection's source identifies nothing here, so it needs none.
pub(super) fn claim(
    fabric: &Fabric,
    endpoint: &Endpoint,
    address: SocketAddr,
    implicit: bool,
) -> Result<(u16, Vec<PrivateFd>), Refusal> {
    if !is_local(address.ip()) {
        return Err(refusal(Errno::ADDRNOTAVAIL, format!("{} is not an address of this machine", address.ip())));
    }
    let both_families = address.ip() == Ipv6Addr::UNSPECIFIED && !endpoint.options().only_own_family;
    let hold = |port| -> Result<Vec<PrivateFd>, Errno> {
        let addresses =
            [Some(address.ip()), both_families.then_some(Ipv4Addr::UNSPECIFIED.into())].into_iter().flatten();
        addresses.map(|address| rendezvous::claim(fabric, name_of(endpoint.space(), (address, port).into()))).collect()
    };
    let count = EPHEMERAL.len() as u32;
    let first = random::u32() % count;
    let mut any_port = (0..count).map(|step| EPHEMERAL.start() + ((first + step) % count) as u16);
    let held = match address.port() {
        0 if implicit => any_port.next().map(|port| Ok((port, Vec::new()))),
        0 => any_port.map(|port| Ok((port, hold(port)?))).find(|held| !matches!(held, Err(Errno::ADDRINUSE))),
        port => Some(hold(port).map(|sockets| (port, sockets))),
    };
    held.unwrap_or(Err(Errno::ADDRINUSE)).map_err(|errno| match errno {
        Errno::ADDRINUSE => refusal(
            errno,
            format!(
                "port {} is in use in the fabric \"{fabric}\"; choose another, or another --fabric",
                address.port()
            ),
        ),
        _ => Refusal::system(format_args!("bind {address}"), errno),
    })
}
