//! The connection manager: connecting by IP address and port, as in rdma_cm(7).
//!
//! The states, the events and the queue pair's attributes are settled here, once. A transport's
//! [`Connector`] only owns ports and carries the few messages, in whatever form its wire has.

mod calls;
mod connector;
mod event;
mod handshake;
mod params;
pub mod ports;
mod timers;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub(crate) use connector::PendingIndication;
pub use connector::{CmIndication, CmMessage, Connector, PrivateDataRoom};
pub use event::{CmChannel, CmEvent, CmEventKind};
pub use params::{CmParams, ConnectOptions};

use crate::address::{Address, Gid};
use crate::events::Tickets;
use crate::ids::QpId;
use crate::numbers::{Mtu, Psn};
use crate::table::Id;

/// The Q_Key of every UD queue pair that the connection manager sets up (`RDMA_UDP_QKEY`).
pub const CM_QKEY: u32 = 0x0123_4567;

pub type CmId = Id<CmIdEntry>;

/// The values are those of `enum rdma_port_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PortSpace {
    /// Connections between RC queue pairs.
    Tcp = 0x0106,
    /// Looking up a UD queue pair, and multicast.
    Udp = 0x0111,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmState {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// We have sent a request.
    Connecting,
    /// The reply has come, and the program has yet to take its event, or to ready a queue pair of its own.
    Responded,
    /// A request has come, and the program has yet to accept or reject it.
    Requested,
    Accepted,
    Established,
    Disconnecting,
    Closed,
}

/// What `rdma_set_option` sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CmOptions {
    pub type_of_service: u8,
    pub reuse_address: bool,
    /// An IPv6 wildcard does not stand for IPv4 too.
    pub only_own_family: bool,
    pub ack_timeout: Option<u8>,
    /// As `rdma_set_min_rnr_timer` in the kernel. The default is Linux's: 0, which is 655 ms.
    pub min_rnr_timer: u8,
}

/// The way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our address on it.
    pub local: IpAddr,
    pub local_gid: Gid,
    pub peer_gid: Gid,
    pub address: Address,
    pub mtu: Mtu,
}

/// An `rdma_cm_id`.
pub struct CmIdEntry {
    space: PortSpace,
    state: CmState,
    options: CmOptions,
    channel: Arc<CmChannel>,
    /// See [`CmEvent::origin`].
    origin: usize,
    /// Shared with the ids on other devices that stand for the same id of the program's.
    siblings: Option<Arc<()>>,
    /// The device's limit.
    max_read_depth: u8,
    /// Its events in the channel.
    tickets: Tickets,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    route: Option<Route>,
    /// The queue pair that the connection manager moves through its states.
    qp: Option<QpId>,
    /// See [`ConnectOptions::readies_with_event`].
    readies_with_event: bool,
    first_psn: Psn,
    /// The two halves of the handshake, without their private data.
    ours: Option<CmParams>,
    theirs: Option<CmParams>,
    /// The CM id that it came from, if it was not the one to connect.
    listener: Option<CmId>,
    /// A listener's requests that await the program's decision.
    undecided: usize,
    /// How many more requests may wait in a listener's channel, if it has a backlog.
    room: Option<isize>,
    /// It is bound to loopback, which the device does not have.
    lacks_device: bool,
    /// Its device has gone, and it has had its last event.
    is_removed: bool,
    attempt: Option<Box<timers::Attempt>>,
    /// The peer has disconnected, and the program has yet to.
    owes_disconnect: bool,
    /// The groups that it has joined, and whether it receives from each.
    groups: Vec<(IpAddr, Gid, bool)>,
}

impl CmIdEntry {
    fn new(space: PortSpace, channel: Arc<CmChannel>, first_psn: Psn, max_read_depth: u8) -> Self {
        Self {
            space,
            state: CmState::Idle,
            options: CmOptions::default(),
            channel,
            origin: 0,
            siblings: None,
            max_read_depth,
            tickets: Tickets::default(),
            local: None,
            peer: None,
            route: None,
            qp: None,
            readies_with_event: false,
            first_psn,
            ours: None,
            theirs: None,
            listener: None,
            undecided: 0,
            room: None,
            lacks_device: false,
            is_removed: false,
            attempt: None,
            owes_disconnect: false,
            groups: Vec::new(),
        }
    }

    /// A new id for a request that has come to this listener.
    fn child(&self, first_psn: Psn) -> Self {
        Self { origin: self.origin, ..Self::new(self.space, Arc::clone(&self.channel), first_psn, self.max_read_depth) }
    }

    pub fn channel(&self) -> &Arc<CmChannel> {
        &self.channel
    }

    /// Whether other devices of the process bind the same port for the same id of the program's.
    pub fn spans_devices(&self) -> bool {
        self.siblings.as_ref().is_some_and(|siblings| Arc::strong_count(siblings) > 1)
    }

    pub fn space(&self) -> PortSpace {
        self.space
    }

    pub fn state(&self) -> CmState {
        self.state
    }

    pub fn options(&self) -> CmOptions {
        self.options
    }

    pub fn local(&self) -> Option<SocketAddr> {
        self.local
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub fn route(&self) -> Option<&Route> {
        self.route.as_ref()
    }

    /// The queue pair that the connection manager drives, unless the program does that itself.
    pub fn qp(&self) -> Option<QpId> {
        self.qp
    }

    /// Its address, unless that is a wildcard or otherwise does not tie it to the device.
    pub fn device_address(&self) -> Option<IpAddr> {
        self.local.map(|local| local.ip()).filter(|local| !local.is_unspecified() && !self.lacks_device)
    }

    /// Whether its backlog is full. A transport then has further requests wait, or come again.
    pub fn is_backlogged(&self) -> bool {
        self.room.is_some_and(|room| room <= 0)
    }

    /// Whether it listens for requests to `address`.
    pub fn listens_at(&self, address: IpAddr) -> bool {
        let (Some(local), CmState::Listening) = (self.local, self.state) else { return false };
        let (local, address) = (local.ip().to_canonical(), address.to_canonical());
        let covers_family = local.is_ipv4() == address.is_ipv4() || local.is_ipv6() && !self.options.only_own_family;
        local == address || local.is_unspecified() && covers_family
    }
}
