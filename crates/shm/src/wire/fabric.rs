//! Names and addresses. The fabric looks like one InfiniBand port that all its processes share,
//! so they have one LID and one table of GIDs, and the top of a QP number says which process owns it.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nicless_core::{Address, Capabilities, Gid, GidEntry, GidKind, LinkLayer, Mtu, Profile, Protocol, Qpn};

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

/// A process's place in the fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub(crate) u16);

impl Slot {
    /// Slots run from 1 to this: 0 would hold QP 0 and 1, and the next the multicast QP number.
    pub(crate) const LAST: u16 = 1022;

    #[inline]
    pub(crate) fn of(qp: Qpn) -> Self {
        Self((qp.get() >> INDEX_BITS) as u16)
    }

    #[inline]
    pub(crate) fn qp(self, index: u16) -> Qpn {
        Qpn::new(u32::from(self.0) << INDEX_BITS | u32::from(index) & (QPS_PER_PROCESS as u32 - 1))
    }
}

/// A queue pair's place in its process.
#[inline]
pub(crate) fn index_of(qp: Qpn) -> u16 {
    (qp.get() as usize % QPS_PER_PROCESS) as u16
}

/// The name of a set of processes that reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fabric {
    name: String,
    user: Arc<OnceLock<u32>>,
}

impl Fabric {
    fn named(name: &str) -> Self {
        Self { name: name.into(), user: Arc::default() }
    }

    /// The same name, for a device that has yet to join it.
    pub(crate) fn unjoined(&self) -> Self {
        Self::named(&self.name)
    }

    /// Each user has fabrics of their own. A device stays in the one that it has joined, also after `setuid`.
    pub(crate) fn user(&self) -> u32 {
        *self.user.get_or_init(|| rustix::process::geteuid().as_raw())
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::named("default")
    }
}

impl FromStr for Fabric {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // It has to fit in a socket's address.
        if (1..=64).contains(&name.len()) && !name.chars().any(char::is_control) {
            Ok(Self::named(name))
        } else {
            Err("a name of 1 to 64 bytes without control characters")
        }
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
