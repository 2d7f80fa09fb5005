//! The device that a network interface makes, and the options that choose it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use nicless_core::{
    Address, Capabilities, DeviceInfo, GidEntry, GidKind, LinkLayer, Mtu, Protocol, Refusal, RefusalKind, refuse,
};
use rustix::io::Errno;

use super::sys;
use crate::engine::MAX_QP;
use crate::wire::{self, gid_of, ip_of};

/// `sgid_index` is one byte.
const MOST_GIDS: usize = 256;

/// The name of a network interface; loopback by default, so that nothing is exposed unasked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface(String);

impl Default for Interface {
    fn default() -> Self {
        Self("lo".into())
    }
}

impl FromStr for Interface {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let legal = |byte: u8| byte.is_ascii_graphic() && !b"/:".contains(&byte);
        let valid = (1..libc::IFNAMSIZ).contains(&name.len()) && name.bytes().all(legal);
        valid.then(|| Self(name.into())).ok_or("the name of a network interface, as `ip link` lists them")
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The UDP port that packets are sent to and expected on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpPort(pub(super) u16);

impl Default for UdpPort {
    fn default() -> Self {
        Self(wire::UDP_PORT)
    }
}

impl FromStr for UdpPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().ok().filter(|&port| port != 0).map(Self).ok_or("a port from 1 to 65535")
    }
}

/// The device as `interface` is now. Nothing stays open.
pub fn describe(interface: &Interface) -> Result<DeviceInfo, Refusal> {
    let all = if_addrs::get_if_addrs().map_err(|error| Refusal::system("list the network interfaces", error))?;
    let link = match sys::link(&interface.0) {
        Err(Errno::NODEV) => {
            let mut names: Vec<_> = all.iter().map(|other| other.name.as_str()).collect();
            names.sort_unstable();
            names.dedup();
            let names = names.join(", ");
            return Err(no_device(format!("there is no interface {interface}; --interface takes one of: {names}")));
        }
        link => link.map_err(|error| Refusal::system(format_args!("look up interface {interface}"), error))?,
    };
    let ours = all.iter().filter(|entry| entry.name.split(':').next() == Some(&interface.0));
    let mut addresses: Vec<_> = ours.map(if_addrs::Interface::ip).collect();
    addresses.sort_by_key(|address| match address {
        IpAddr::V4(_) => 0,
        IpAddr::V6(address) => 1 + u8::from(address.is_unicast_link_local()),
    });
    addresses.truncate(MOST_GIDS);
    let Some(&first) = addresses.first() else {
        return Err(no_device(format!(
            "interface {interface} has no IP address; bring it up (`ip link set {interface} up`) and give it one"
        )));
    };
    let Some(active_mtu) = Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() + wire::MOST_OVERHEAD <= link.mtu) else {
        let least = Mtu::B256.bytes() + wire::MOST_OVERHEAD;
        return Err(no_device(format!("interface {interface} has MTU {}, and RoCE needs {least}", link.mtu)));
    };
    let entry = |address| GidEntry { gid: gid_of(address), kind: GidKind::RoceV2, interface_index: link.index };
    Ok(DeviceInfo {
        name: "nicless_roce",
        guid: guid(link.hardware_address, first),
        protocol: Protocol::InfiniBand,
        link_layer: LinkLayer::Ethernet,
        capabilities: Capabilities::UNRELIABLE_CONNECTED
            | Capabilities::DATAGRAMS
            | Capabilities::ATOMICS
            | Capabilities::IMMEDIATE_DATA
            | Capabilities::RNR_RETRY,
        lid: 0,
        gids: addresses.into_iter().map(entry).collect(),
        active_mtu,
        port_active: link.running,
        max_qp: MAX_QP,
    })
}

fn no_device(reason: String) -> Refusal {
    Refusal::new(RefusalKind::System(Errno::NODEV.raw_os_error()), reason)
}

/// The EUI-64 of the hardware address, as on a card; an interface without one lends its IP address.
fn guid(hardware: [u8; 6], address: IpAddr) -> u64 {
    let [.., w, x, y, z] = gid_of(address).0;
    let [a, b, c, d, e, f] = if hardware == [0; 6] { [0, 0, w, x, y, z] } else { hardware };
    u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

pub(super) fn check_address(device: &DeviceInfo, address: &Address) -> Result<(), Refusal> {
    let Some(route) = address.route else {
        refuse!(
            Invalid,
            "RoCE has no LIDs, so an address needs a GID: set is_global and grh.dgid (the pingpongs take -g 0, perftest -x 0)"
        );
    };
    let index = route.source_gid_index;
    let (source, destination) = (ip_of(device.gids[usize::from(index)].gid), ip_of(route.gid));
    if destination.is_unspecified() {
        refuse!(Invalid, "grh.dgid is zero; the peer must send its GID too (the pingpongs take -g 0 at both ends)");
    }
    if destination.is_multicast() {
        refuse!(Unsupported, "{destination} is a multicast address, and the device has no multicast");
    }
    if source.is_ipv4() != destination.is_ipv4() {
        refuse!(Invalid, "GID {index} is {source}, which cannot reach {destination}; pick GIDs of one IP version");
    }
    if source.is_loopback() && !destination.is_loopback() {
        return Err(Refusal::new(
            RefusalKind::System(Errno::NETUNREACH.raw_os_error()),
            format_args!("{destination} cannot be reached from loopback; name the interface with --interface"),
        ));
    }
    Ok(())
}
