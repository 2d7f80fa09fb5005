//! Asking the kernel's routing table which of this host's addresses leads to a peer.

use std::net::SocketAddr;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::process::fork::PrivateFd;

/// The address from which a socket would reach `peer`, or `None` without a route. Nothing is sent.
pub fn source_for(mut peer: SocketAddr) -> Option<SocketAddr> {
    peer.set_ip(peer.ip().to_canonical());
    let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = PrivateFd::open(|| net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)).ok()?;
    net::connect(&socket, &peer).ok()?;
    net::getsockname(&socket).ok()?.try_into().ok()
}
