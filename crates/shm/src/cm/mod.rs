//! The connection manager's messages on shm. They cross a Unix socket to the listener's process,
//! so none is lost, and the kernel reports a peer's death.

mod addresses;
mod call;
mod trunk;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use nicless_core::ports::{PortClaim, listening_places};
use nicless_core::{
    Address, CmId, CmIdEntry, CmIndication, CmMessage, CmParams, CmState, Code, Connector, Counter, Id, PortSpace,
    PrivateDataRoom, Refusal, Route, SideTable, Table, Verbs,
};
use nicless_host::explain;
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use rustix::io::Errno;

use self::call::Call;
use self::trunk::{Party, Role, Trunk, TrunkId};
use crate::control::Message;
use crate::fabric::{Fabric, Slot};
use crate::rendezvous::{self, Door, Name};
use crate::token::Token;

/// What a CM id holds.
#[derive(Default)]
struct Holdings {
    claim: Option<PortClaim>,
    doors: Vec<Id<(CmId, Door)>>,
    place: Option<(TrunkId, u64)>,
}

pub(crate) struct Switchboard {
    fabric: Fabric,
    reactor: Arc<Reactor>,
    holdings: SideTable<CmIdEntry, Holdings>,
    doors: Table<(CmId, Door)>,
    trunks: Table<Trunk>,
    dialed: HashMap<(PortSpace, SocketAddr), TrunkId>,
    last_number: u64,
}

/// InfiniBand's messages have no length field, so programs must expect the padding.
fn padded(mut private_data: Vec<u8>, room: usize) -> Vec<u8> {
    private_data.resize(room, 0);
    private_data
}

impl Connector for Switchboard {
    fn private_data_room(&self, space: PortSpace) -> Result<PrivateDataRoom, Refusal> {
        Ok(PrivateDataRoom::of_infiniband(space))
    }

    fn route(&mut self, _: &Verbs, local: Option<IpAddr>, peer: IpAddr) -> Result<Route, Refusal> {
        addresses::route(local, peer)
    }

    fn bind(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr, implicit: bool) -> Result<u16, Refusal> {
        let claim = addresses::claim(&self.fabric, verbs.cm_id(id), address, implicit)?;
        let port = claim.port();
        self.holdings.insert(id, Holdings { claim: (!implicit).then_some(claim), ..Holdings::default() });
        Ok(port)
    }

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        let Some(Holdings { claim: Some(claim), doors, .. }) = self.holdings.get_mut(id) else {
            nicless_core::refuse!(Invalid, "the id was bound to connect, and not to listen");
        };
        let (space, port) = (verbs.cm_id(id).space(), claim.port());
        let explain = |error| addresses::explain(&self.fabric, port, error);
        for place in claim.keep_to_itself().map_err(explain)? {
            let claim = rendezvous::claim(&self.fabric, Name::Port { space, place }).map_err(explain)?;
            let door = self.doors.insert((id, Door::new(&self.fabric, claim)));
            doors.push(door);
            self.doors[door]
                .1
                .open(&self.reactor, Token::Port(door.index()))
                .map_err(|error| Refusal::system("listen", error))?;
        }
        Ok(())
    }

    fn wake_by(&mut self, due: Instant) {
        self.reactor.wake_by(due);
    }

    fn send_cm(&mut self, verbs: &mut Verbs, id: CmId, message: CmMessage) {
        let call = match message {
            CmMessage::Request(params) => return self.request(verbs, id, params, true),
            CmMessage::Reply(params) => Call::Reply(params),
            CmMessage::Ready => Call::Ready,
            CmMessage::Reject(private_data) => Call::Reject(private_data),
            CmMessage::Disconnect => {
                verbs.indicate(id, CmIndication::Disconnected);
                Call::Disconnect
            }
        };
        if let Some((trunk, number)) = self.holdings.get(id).and_then(|holdings| holdings.place) {
            self.send(trunk, number, &call);
        }
    }

    fn release(&mut self, _: &mut Verbs, id: CmId) {
        let Some(holdings) = self.holdings.remove(id) else { return };
        holdings
            .doors
            .into_iter()
            .filter_map(|door| self.doors.remove(door))
            .for_each(|(_, door)| door.close(&self.reactor));
        if let Some((trunk, number)) = holdings.place {
            self.trunks.get_mut(trunk).and_then(|trunk| trunk.parties.remove(&number));
            self.hang_up_if_spent(trunk);
        }
    }

    fn group_address(&mut self, _: &Verbs, _: IpAddr, group: IpAddr) -> Result<Address, Refusal> {
        Ok(addresses::group_address(group))
    }
}

impl Switchboard {
    pub(crate) fn new(fabric: Fabric, reactor: Arc<Reactor>) -> Self {
        let (holdings, doors, trunks, dialed) = Default::default();
        Self { fabric, reactor, holdings, doors, trunks, dialed, last_number: 0 }
    }

    fn send(&mut self, id: TrunkId, number: u64, call: &Call) {
        if let Some(trunk) = self.trunks.get_mut(id) {
            trunk.send(&self.reactor, id, number, call);
        }
    }

    fn add_trunk(&mut self, socket: PrivateFd, role: Role) -> io::Result<TrunkId> {
        let id = self.trunks.insert(Trunk::new(socket, role));
        let added = self.reactor.add(&self.trunks[id].socket, Token::Trunk(id.index()).into(), Interest::IN);
        added.map(|()| id).inspect_err(|_| _ = self.trunks.remove(id))
    }

    fn remove_trunk(&mut self, id: TrunkId) -> Option<Trunk> {
        self.dialed.retain(|_, trunk| *trunk != id);
        self.trunks.remove(id).inspect(|trunk| self.reactor.remove(&trunk.socket))
    }

    fn hang_up_if_spent(&mut self, id: TrunkId) {
        if self.trunks.get(id).is_some_and(Trunk::is_spent) {
            self.remove_trunk(id);
        }
    }

    fn dial(&mut self, name @ (space, to): (PortSpace, SocketAddr)) -> io::Result<TrunkId> {
        let [exact, wildcard] = listening_places(to).map(|place| Name::Port { space, place });
        let (socket, _) = rendezvous::connect(&self.fabric, exact).or_else(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => rendezvous::connect(&self.fabric, wildcard),
            _ => Err(error),
        })?;
        Message::hello(Slot::default(), None).send(&socket, None)?;
        self.add_trunk(socket, Role::Dialed).inspect(|&trunk| _ = self.dialed.insert(name, trunk))
    }

    fn request(&mut self, verbs: &mut Verbs, id: CmId, params: CmParams, first_try: bool) {
        let cm_id = verbs.cm_id(id);
        let (Some(from), Some(to)) = (cm_id.local(), cm_id.peer()) else { return };
        let name = (cm_id.space(), to);
        let old = self.dialed.get(&name).copied();
        let trunk = match old.map_or_else(|| self.dial(name), Ok) {
            Ok(trunk) => trunk,
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                return verbs.indicate(id, self.no_listener());
            }
            Err(error) => {
                let status = -error.raw_os_error().unwrap_or(Errno::HOSTUNREACH.raw_os_error());
                return verbs.indicate(id, CmIndication::Unreachable { status, reason: error.to_string() });
            }
        };
        self.last_number += 1;
        let may_redial = (first_try && old.is_some()).then(|| params.clone());
        self.trunks[trunk].parties.insert(self.last_number, Party { id, may_redial });
        if let Some(holdings) = self.holdings.get_mut(id) {
            holdings.place = Some((trunk, self.last_number));
        }
        self.send(trunk, self.last_number, &Call::Request { from, to, params });
    }

    fn no_listener(&self) -> CmIndication {
        let reason = format!(
            "nothing listens there in the fabric \"{}\". shm reaches only this user's processes in this network namespace; \
             for any other, run both ends with `nicless run --transport roce --interface NAME`",
            self.fabric
        );
        CmIndication::NoListener { status: CmIndication::NO_LISTENER, reason }
    }

    /// See [`Door::retry`].
    pub(crate) fn retry_doors(&mut self) -> bool {
        self.doors.values_mut().fold(false, |any, (_, door)| door.retry(&self.reactor) | any)
    }

    pub(crate) fn accept(&mut self, index: u32) {
        let Some(door) = self.doors.id_at(index) else { return };
        while let Some(socket) = self.doors[door].1.accept() {
            let _ = self.add_trunk(socket, Role::Accepted { listener: self.doors[door].0, greeted: false });
        }
    }

    /// Reads a trunk's socket; a flood is left for the next call.
    pub(crate) fn hear(&mut self, verbs: &mut Verbs, index: u32) {
        let Some(id) = self.trunks.id_at(index) else { return };
        self.trunks[id].flush(&self.reactor, id);
        for _ in 0..256 {
            let Some(trunk) = self.trunks.get_mut(id).filter(|trunk| trunk.is_reading()) else { break };
            let Some((message, _)) = Message::receive(&trunk.socket) else { break };
            let outcome = match (message, &mut trunk.role) {
                (Message::Goodbye(reason), _) => Err(reason),
                (first, Role::Accepted { greeted: greeted @ false, .. }) => {
                    first.introduction().map(|_| *greeted = true).inspect_err(|reason| {
                        explain!(Error, Code::BadPeer, "refused a connection from another process: {reason}");
                        let _ = Message::Goodbye(reason.clone()).send(&trunk.socket, None);
                    })
                }
                (Message::Call(number, bytes), _) => Call::decode(&bytes)
                    .map(|call| self.take(verbs, id, number, call))
                    .ok_or_else(|| "it sent a malformed message".into()),
                _ => Ok(()),
            };
            if let Err(reason) = outcome {
                return self.lose(verbs, id, &reason);
            }
        }
        self.hang_up_if_spent(id);
    }

    fn take(&mut self, verbs: &mut Verbs, trunk: TrunkId, number: u64, call: Call) {
        if let Call::Request { from, to, params } = call {
            return self.take_request(verbs, trunk, number, (from, to), params);
        }
        let Some(party) = self.trunks[trunk].parties.get_mut(&number) else { return };
        let (id, may_redial) = (party.id, party.may_redial.take());
        let room = PrivateDataRoom::of_infiniband(verbs.cm_id(id).space());
        let indication = match (call, may_redial) {
            (Call::Reply(params), _) => {
                CmIndication::Reply(CmParams { private_data: padded(params.private_data, room.reply), ..params })
            }
            (Call::Ready, _) => CmIndication::Ready,
            (Call::Reject(data), _) => CmIndication::Rejected {
                status: CmIndication::BY_PROGRAM,
                private_data: padded(data, room.reject),
                reason: None,
            },
            (Call::NoListener, may_redial) => {
                self.trunks[trunk].parties.remove(&number);
                self.dialed.retain(|_, dialed| *dialed != trunk);
                match may_redial {
                    Some(params) => return self.request(verbs, id, params, false),
                    None => self.no_listener(),
                }
            }
            (Call::Busy, _) => {
                self.trunks[trunk].parties.remove(&number);
                CmIndication::Busy
            }
            (Call::Disconnect | Call::Request { .. }, _) => CmIndication::Disconnected,
        };
        verbs.indicate(id, indication);
    }

    fn take_request(
        &mut self,
        verbs: &mut Verbs,
        trunk: TrunkId,
        number: u64,
        (from, to): (SocketAddr, SocketAddr),
        params: CmParams,
    ) {
        let Role::Accepted { listener, .. } = self.trunks[trunk].role else { return };
        if self.holdings.get(listener).is_some() && verbs.cm_id(listener).is_backlogged() {
            verbs.count(Counter::DeferredBacklogFull);
            return self.send(trunk, number, &Call::Busy);
        }
        let accepted = self.holdings.get(listener).and_then(|_| {
            let room = PrivateDataRoom::of_infiniband(verbs.cm_id(listener).space()).request;
            let params = CmParams { private_data: padded(params.private_data, room), ..params };
            verbs.connection_requested(listener, to, from, addresses::route_from(to.ip()), params)
        });
        let Some(id) = accepted else { return self.send(trunk, number, &Call::NoListener) };
        self.trunks[trunk].parties.insert(number, Party { id, may_redial: None });
        self.holdings.insert(id, Holdings { place: Some((trunk, number)), ..Holdings::default() });
    }

    /// Ends a trunk's connections as the kernel of a dead peer would.
    fn lose(&mut self, verbs: &mut Verbs, trunk: TrunkId, reason: &str) {
        for Party { id, may_redial } in
            self.remove_trunk(trunk).into_iter().flat_map(|trunk| trunk.parties.into_values())
        {
            match may_redial.filter(|_| verbs.cm_id(id).state() == CmState::Connecting) {
                Some(params) => self.request(verbs, id, params, false),
                None => verbs.indicate(
                    id,
                    CmIndication::Rejected {
                        status: CmIndication::BY_PROGRAM,
                        private_data: Vec::new(),
                        reason: Some(reason.into()),
                    },
                ),
            }
        }
    }
}
