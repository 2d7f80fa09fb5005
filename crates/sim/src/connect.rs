//! Connecting by address, through the connection manager.

use std::net::SocketAddr;
use std::time::Duration;

use nicless_core::{CmEvent, CmEventKind, CmId, CmOptions, ConnectOptions, PortSpace, QpId, Refusal, Service};

use crate::cluster::{Backend, Cluster};
use crate::host::Host;

/// Longer than any time-out of a connection manager.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(120);

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub host: usize,
    pub id: CmId,
    pub qp: QpId,
}

fn options() -> ConnectOptions {
    ConnectOptions { retry_count: 7, rnr_retry: 7, ..ConnectOptions::default() }
}

impl Host {
    fn create_id(&self, space: PortSpace) -> CmId {
        let mut manager = self.device().connections();
        let id = manager.create_cm_id(space, self.channel.clone()).unwrap();
        manager.set_cm_options(id, CmOptions { min_rnr_timer: 12, ..CmOptions::default() }).unwrap();
        id
    }

    fn adopt(&self, id: CmId, qp: QpId) -> Connection {
        self.device().connections().adopt_qp(id, qp).unwrap();
        Connection { host: self.index, id, qp }
    }

    pub fn listen(&self, port: u16) -> CmId {
        self.listen_in(PortSpace::Tcp, port)
    }

    pub fn listen_in(&self, space: PortSpace, port: u16) -> CmId {
        let id = self.create_id(space);
        self.device().connections().bind(id, (self.address, port).into()).unwrap();
        self.device().connections().listen(id).unwrap();
        id
    }

    /// A new id with a route to `to`.
    pub fn resolve(&self, space: PortSpace, to: SocketAddr) -> CmId {
        let id = self.create_id(space);
        self.device().connections().resolve_address(id, None, to).unwrap();
        self.device().connections().resolve_route(id).unwrap();
        id
    }

    /// Sends a request. The outcome comes as an event.
    pub fn connect(&self, to: SocketAddr) -> Connection {
        self.connect_with(to, self.create_qp(Service::Rc), options())
    }

    pub fn connect_with(&self, to: SocketAddr, qp: QpId, options: ConnectOptions) -> Connection {
        let connection = self.adopt(self.resolve(PortSpace::Tcp, to), qp);
        self.device().connections().connect(connection.id, options).unwrap();
        connection
    }

    /// Accepts the id of a `ConnectRequest`.
    pub fn accept(&self, id: CmId) -> Connection {
        self.try_accept(id, self.create_qp(Service::Rc), options()).unwrap()
    }

    pub fn try_accept(&self, id: CmId, qp: QpId, options: ConnectOptions) -> Result<Connection, Refusal> {
        let connection = self.adopt(id, qp);
        self.device().connections().accept(id, options).map(|()| connection)
    }

    pub fn disconnect(&self, id: CmId) {
        self.device().connections().disconnect(id).unwrap();
    }
}

impl<B: Backend> Cluster<B> {
    /// Runs until `host` has an event that is `wanted`, and takes it from the host's list.
    ///
    /// # Panics
    /// If none comes.
    #[track_caller]
    pub fn await_event(&mut self, host: usize, wanted: impl Fn(&CmEvent) -> bool) -> CmEvent {
        self.run_until(LONGEST_HANDSHAKE, |hosts| hosts[host].cm_events.iter().any(&wanted));
        let events = &mut self.hosts[host].cm_events;
        let Some(place) = events.iter().position(wanted) else { panic!("host {host} waits in vain, with {events:?}") };
        events.remove(place)
    }

    /// Connects `client` to a `server` that [listens](Host::listen) on `port`, and returns the ends in that
    /// order. An error is the event that came in place of `Established`.
    pub fn connect(&mut self, client: usize, server: usize, port: u16) -> Result<[Connection; 2], Box<CmEvent>> {
        let active = self.hosts[client].connect((self.hosts[server].address, port).into());
        let is_outcome = |id: CmId, event: &CmEvent| {
            event.id == id && !matches!(event.kind, CmEventKind::AddressResolved | CmEventKind::RouteResolved)
        };
        let is_request = |event: &CmEvent| event.kind == CmEventKind::ConnectRequest;
        let has_ended = |hosts: &[Host]| hosts[client].cm_events.iter().any(|event| is_outcome(active.id, event));
        self.run_until(LONGEST_HANDSHAKE, |hosts| has_ended(hosts) || hosts[server].cm_events.iter().any(is_request));
        if has_ended(&self.hosts) {
            return Err(self.await_event(client, |event| is_outcome(active.id, event)).into());
        }
        let request = self.await_event(server, is_request);
        let ends = [active, self.hosts[server].accept(request.id)];
        for end in ends {
            let outcome = self.await_event(end.host, |event| is_outcome(end.id, event));
            if outcome.kind != CmEventKind::Established {
                return Err(outcome.into());
            }
        }
        Ok(ends)
    }
}
