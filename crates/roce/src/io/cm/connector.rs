//! What the core's connection manager asks of this transport.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use nicless_core::{
    Address, CmId, CmIndication, CmMessage, CmParams, Connector, PortSpace, PrivateDataRoom, Refusal, Route, Verbs,
    refuse,
};
use nicless_host::random;

use super::routes;
use crate::engine::Context;
use crate::io::Roce;
use crate::wire::mad::{Request, ServiceId, Terms};
use crate::wire::{Path, ip_of};

/// Both ends are to answer within 1.07 s, and to repeat themselves as often as a REQ can say.
const RESPONSE_TIMEOUT: u8 = 18;
const RETRIES: u8 = 15;

impl Connector for Roce {
    fn private_data_room(&self, space: PortSpace) -> Result<PrivateDataRoom, Refusal> {
        Ok(PrivateDataRoom::of_infiniband(space))
    }

    fn route(&mut self, verbs: &Verbs, local: Option<IpAddr>, peer: IpAddr) -> Result<Route, Refusal> {
        routes::find(verbs.profile(), &self.interface, local, peer)
    }

    fn bind(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr, implicit: bool) -> Result<u16, Refusal> {
        routes::check_local(verbs.profile(), &self.interface, address.ip())?;
        self.opened(verbs)?.cm.ports.bind(id, verbs.cm_id(id), address, implicit)
    }

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        let port = self.opened(verbs)?;
        port.cm.ports.listen(id, verbs.cm_id(id).space())?;
        port.group.set_services(port.cm.ports.services());
        self.interrupts.wake_by(Instant::now());
        Ok(())
    }

    fn wake_by(&mut self, due: Instant) {
        self.interrupts.reactor().wake_by(due);
    }

    fn send_cm(&mut self, verbs: &mut Verbs, owner: CmId, message: CmMessage) {
        self.drive(verbs, |port, verbs, now| {
            // A DREQ must not overtake the requests that were posted before it.
            port.engine.release(&mut Context { verbs, io: &mut *port.tx, now });
            let board = &mut port.cm;
            match (message, board.calls.get(owner)) {
                (CmMessage::Request(params), refused) => {
                    refused.inspect(|&&id| board.manager.release(now, id));
                    let Some((path, request)) = compose(verbs, owner, params) else { return };
                    let id = board.manager.free_id(random::u32);
                    board.calls.insert(owner, id);
                    board.manager.request(now, id, owner, path, request);
                }
                (message, Some(&id)) => board.manager.send_cm(now, id, message),
                (_, None) => verbs.indicate(owner, CmIndication::Disconnected),
            }
        });
    }

    fn release(&mut self, verbs: &mut Verbs, owner: CmId) {
        self.drive(verbs, |port, _, now| {
            let board = &mut port.cm;
            if board.ports.release(owner) {
                port.group.set_services(board.ports.services());
            }
            board.calls.remove(owner).inspect(|&id| board.manager.release(now, id));
        });
    }

    fn group_address(&mut self, verbs: &Verbs, local: IpAddr, group: IpAddr) -> Result<Address, Refusal> {
        if !group.to_canonical().is_multicast() {
            refuse!(Invalid, "on RoCE a group is an IP multicast address, such as 239.1.2.3, and {group} is none");
        }
        self.route(verbs, Some(local), group).map(|route| route.address)
    }
}

fn compose(verbs: &Verbs, owner: CmId, params: CmParams) -> Option<(Path, Request)> {
    let cm_id = verbs.cm_id(owner);
    let (from, to, route) = (cm_id.local()?, cm_id.peer()?, cm_id.route()?);
    let global = route.address.route?;
    let terms = Terms {
        guid: verbs.profile().guid,
        is_reliable: true,
        timeouts: [RESPONSE_TIMEOUT; 2],
        retries: RETRIES,
        gids: [route.local_gid, route.peer_gid],
        flow_label: global.flow_label,
        traffic_class: global.traffic_class,
        hop_limit: global.hop_limit,
    };
    let request = Request {
        service: ServiceId::new(cm_id.space(), to.port()),
        addresses: Some(((from.ip().to_canonical(), from.port()).into(), to.ip().to_canonical())),
        params,
        terms: (cm_id.space() == PortSpace::Tcp).then_some(terms),
    };
    let [source, destination] = terms.gids.map(ip_of);
    Some((Path { source, destination, traffic_class: terms.traffic_class }, request))
}
