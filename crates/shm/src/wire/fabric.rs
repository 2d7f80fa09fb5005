//! Names and addresses. The fabric looks like one InfiniBand port that all its processes share,
//! so they have one LID and one table of GIDs, and the top of a QP number says which worker owns it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use nicless_core::{Address, Capabilities, Gid, GidEntry, GidKind, LinkLayer, Mtu, PortSpace, Profile, Protocol, Qpn};
use nicless_host::interface::as_ipv6;

pub(crate) const LID: u16 = 1;
/// A locally administered EUI-64.
const GUID: u64 = 0x026e_6cff_fe73_686d;
pub(crate) const GID: Gid = Gid((0xfe80 << 112 | GUID as u128).to_be_bytes());
/// The second is a unique local address (RFC 4193), for programs written for RoCE that pass over link-local GIDs
/// or take index 1. Its third group is zero, since NCCL would take that for a router's LID.
const GIDS: [Gid; 2] = [GID, Gid((0xfd6e_6c73 << 96 | GUID as u128).to_be_bytes())];

const INDEX_BITS: u32 = 14;
pub(crate) const QPS_PER_PROCESS: usize = 1 << INDEX_BITS;

/// Processes in one multicast group.
pub(crate) const GROUP_MEMBERS: u8 = 32;
/// How often a sender looks for new members. Joining takes this long, so that none is missed.
pub(crate) const MEMBER_SCAN: Duration = Duration::from_millis(5);

pub fn describe() -> Profile {
    Profile {
        name: "nicless_shm".into(),
        guid: GUID,
        protocol: Protocol::InfiniBand,
        link_layer: LinkLayer::InfiniBand,
        capabilities: Capabilities::all(),
        lid: LID,
        gids: GIDS.map(|gid| GidEntry { gid, kind: GidKind::InfiniBand, interface_index: 0 }).into(),
        active_mtu: Mtu::B4096,
        port_active: true,
        limits: nicless_core::Limits::with_max_qp(QPS_PER_PROCESS),
    }
}

/// The GID at `index`, which the core has checked.
pub(crate) fn gid(index: u8) -> Gid {
    GIDS[usize::from(index) % GIDS.len()]
}

/// Whether an address leads to the fabric. Programs written for RoCE give a GID and no LID.
#[inline]
pub(crate) fn leads_here(address: &Address) -> bool {
    match address.route {
        None => address.lid == LID,
        Some(route) => GIDS.contains(&route.gid) && (address.lid == LID || address.lid == 0),
    }
}

/// A worker's place in the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u16);

impl Slot {
    /// Slots run from 1 to this: 0 would hold QP 0 and 1, and the next the multicast QP number.
    pub const LAST: u16 = 1022;

    /// The last `count` slots, from a `random` one on. That keeps a dead process's QP numbers dead.
    pub(crate) fn last(count: u16, random: u64) -> impl Iterator<Item = Self> {
        (0..count).map(move |step| Self(Self::LAST - ((random % u64::from(count)) as u16 + step) % count))
    }

    #[inline]
    pub fn of(qp: Qpn) -> Self {
        Self((qp.get() >> INDEX_BITS) as u16)
    }

    #[inline]
    pub fn qp(self, index: u16) -> Qpn {
        Qpn::new(u32::from(self.0) << INDEX_BITS | u32::from(index) & (QPS_PER_PROCESS as u32 - 1))
    }
}

/// A queue pair's place in its worker.
#[inline]
pub fn index_of(qp: Qpn) -> u16 {
    (qp.get() as usize % QPS_PER_PROCESS) as u16
}

/// The name of a set of processes that reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fabric(String);

impl Default for Fabric {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for Fabric {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // It has to fit in a socket's address.
        if (1..=64).contains(&name.len()) && !name.chars().any(char::is_control) {
            Ok(Self(name.into()))
        } else {
            Err("a name of 1 to 64 bytes without control characters")
        }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Something that one listener in a fabric can own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Worker(Slot),
    CmListener {
        space: PortSpace,
        place: SocketAddr,
    },
    /// One of the places in a multicast group.
    Member {
        group: Gid,
        index: u8,
    },
}

impl Name {
    /// Its abstract socket address. Every version uses these, so that two versions meet and can say that they differ.
    pub fn address(self, fabric: &Fabric, user: u32) -> Vec<u8> {
        let mut address = format!("nicless/{user}/{fabric}\t").into_bytes();
        match self {
            Self::Worker(slot) => address.extend(slot.0.to_string().bytes()),
            Self::CmListener { space, place } => {
                // The whole of an IPv6 address would not fit beside a long fabric name.
                let bits = as_ipv6(place.ip()).to_bits();
                let folded = ((bits >> 64) as u64).rotate_left(17) ^ bits as u64;
                address.extend(format!("p{:02x}{:04x}{folded:x}", space as u8, place.port()).bytes());
            }
            Self::Member { group, index } => address.extend([b'g', index].into_iter().chain(group.0)),
        }
        address
    }
}
