//! The connection manager's events.

use super::{CmId, CmParams};
use crate::address::{Address, Gid};
use crate::events::EventQueue;
use crate::worker::verbs::Verbs;

pub type CmChannel = EventQueue<CmEvent>;

/// The values are those of `enum rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmEventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    ConnectError = 6,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    AddressChange = 14,
    TimeWaitExit = 15,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmEvent {
    pub kind: CmEventKind,
    /// Tells apart the devices that share a channel, since each numbers its ids by itself.
    pub origin: usize,
    /// For a connect request, a CM id that the program has not seen before.
    pub id: CmId,
    /// Set for a connect request.
    pub listener: Option<CmId>,
    pub status: i32,
    /// As the peer made it: `struct rdma_conn_param` reports its two depths the other way round.
    pub params: CmParams,
    /// Where to send datagrams, after a look-up or a join; `params` has the QP number and Q_Key.
    pub address: Option<Address>,
    /// The number that a group was joined with.
    pub cookie: u64,
    /// What went wrong, and the cure.
    pub reason: Option<String>,
}

impl CmEvent {
    pub(super) fn is_for(&self, origin: usize, id: CmId) -> bool {
        (self.origin, self.id) == (origin, id)
    }

    pub(super) fn joined_group(&self) -> Option<Gid> {
        Some(self.address.filter(|_| self.kind == CmEventKind::MulticastJoin)?.route?.gid)
    }
}

impl Verbs {
    pub(super) fn report(&mut self, id: CmId, kind: CmEventKind, describe: impl FnOnce(&mut CmEvent)) {
        if self.cm_ids[id].is_removed {
            return;
        }
        let (origin, params) = (self.cm_ids[id].origin, CmParams::default());
        let mut event =
            CmEvent { kind, origin, id, listener: None, status: 0, params, address: None, cookie: 0, reason: None };
        describe(&mut event);
        if let Some(reason) = &event.reason {
            let peer = self.cm_ids[id].peer.map_or("the peer".into(), |peer| peer.to_string());
            nicless_host::explain!(Error, crate::Code::ConnectFailed, "no connection with {peer}: {reason}");
        }
        self.queue_event(event);
    }

    pub(super) fn queue_event(&mut self, event: CmEvent) {
        let cm_id = &mut self.cm_ids[event.id];
        cm_id.channel.push_for(&mut cm_id.tickets, event);
    }
}
