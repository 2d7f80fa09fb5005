//! IP addresses on shm: every local one leads to the device, and ports belong to a fabric.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nicless_core::ports::{self, PortClaim};
use nicless_core::{Address, CmIdEntry, Gid, GlobalRoute, Mtu, Refusal, RefusalKind, Route, limits};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::wire::fabric::{Fabric, GID, LID};

const FIRST_MULTICAST_LID: u16 = 0xc000;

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

pub(super) fn claim(
    fabric: &Fabric,
    cm_id: &CmIdEntry,
    address: SocketAddr,
    implicit: bool,
) -> Result<PortClaim, Refusal> {
    if !is_local(address.ip()) {
        return Err(refusal(Errno::ADDRNOTAVAIL, format!("{} is not an address of this machine", address.ip())));
    }
    // A fabric's name would not leave room for an address.
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(fabric.to_string());
    let scope = format!("nicless/{}/{digest:x}", fabric.user());
    PortClaim::new(&scope, cm_id, address, implicit).map_err(|error| explain(fabric, address.port(), error))
}

pub(super) fn explain(fabric: &Fabric, port: u16, error: Errno) -> Refusal {
    ports::explain(port, error, format_args!("in the fabric \"{fabric}\"; choose another, or another --fabric"))
}
