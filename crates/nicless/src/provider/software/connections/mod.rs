//! Connecting by address on nicless's own devices.
//!
//! All ids of the process share one event channel, so a connection costs no descriptor. A thread sleeps
//! on it and hands each event to its owner: the receives of a program that waits only for completions
//! must flush when its peer goes.

mod dispatcher;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use nicless_core::{
    CmEvent, CmEventKind, CmId, CmIndication, CmOptions, CmState, ConnectOptions, PortSpace, QpAttributes, QpState,
    Refusal, Worker, limits,
};
use nicless_devices::Adapter;
use nicless_host::ports;

use self::dispatcher::Dispatcher;
use super::OrError;
use super::queues::{QueuePair, RETRY_COUNT};
use crate::error::fail;
use crate::provider::{
    Backlog, ConnParams, ConnectRequest, Connection, ConnectionId, History, Port, Qp, RNR_TIMER, ours, removed,
};
use crate::watch::{Watch, lock};
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
enum Owner {
    Port(Arc<Backlog>),
    Connection(Arc<Watch<History>>),
}

/// One device's CM ids, and who waits for the events of each.
struct DeviceIds {
    adapter: Arc<Adapter>,
    owners: Mutex<HashMap<CmId, Owner>>,
}

/// A device's part in the process's connection manager.
pub(super) struct Manager {
    ids: Arc<DeviceIds>,
    dispatcher: Arc<Dispatcher>,
    origin: usize,
}

impl Manager {
    pub fn start(adapter: &Arc<Adapter>) -> Result<Self> {
        let dispatcher = Dispatcher::get().or_error()?;
        let ids = Arc::new(DeviceIds { adapter: Arc::clone(adapter), owners: Mutex::default() });
        let (origin, served) = (dispatcher.new_origin(), Arc::clone(&ids));
        dispatcher.add(origin, move |event| served.handle(event));
        Ok(Self { ids, dispatcher, origin })
    }

    pub fn listen(&self, address: SocketAddr, backlog: Arc<Backlog>) -> Result<(Box<dyn Port>, SocketAddr)> {
        let port = self.create(Owner::Port(backlog))?;
        let _turn = ports::take_turn(address.port());
        let (bound, is_ours) = self.ids.with(|worker| {
            // A server that restarts must not wait for its old TCP connections to time out.
            worker.set_cm_options(port.id, CmOptions { reuse_address: true, ..CmOptions::default() })?;
            worker.bind(port.id, address)?;
            worker.listen(port.id)?;
            worker.query_cm_id(port.id).map(|it| (it.local().unwrap_or(address), it.device_address().is_some()))
        })?;
        if !is_ours && !address.ip().is_unspecified() {
            fail!(
                Invalid,
                "cannot listen at {address}: {} does not have that address",
                self.ids.adapter.profile().name
            );
        }
        Ok((Box::new(port), bound))
    }

    pub fn watch(&self, ip: IpAddr, backlog: Arc<Backlog>) -> Result<Box<dyn Port>> {
        let port = self.create(Owner::Port(backlog))?;
        self.ids.with(|worker| worker.bind(port.id, (ip, 0).into()))?;
        Ok(Box::new(port))
    }

    pub fn connect(&self, qp: &dyn Qp, peer: SocketAddr, params: &ConnParams<'_>) -> Result<Connection> {
        let history = Arc::default();
        let own = self.create(Owner::Connection(Arc::clone(&history)))?;
        self.ids.with(|worker| {
            worker.resolve_address(own.id, None, peer)?;
            if worker.query_cm_id(own.id)?.state() != CmState::AddressResolved {
                // An event says why.
                return Ok(());
            }
            worker.resolve_route(own.id)?;
            own.shake_hands(worker, qp, params, Worker::connect)
        })?;
        Ok(Connection { id: Box::new(own), peer, history })
    }

    fn create(&self, owner: Owner) -> Result<Id> {
        let id = self.ids.adapter.create_cm_id(PortSpace::Tcp, self.dispatcher.channel()).or_error()?;
        let id = self.ids.add(id, owner);
        self.ids.with(|worker| worker.set_cm_origin(id.id, self.origin, None)).map(|()| id)
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        self.dispatcher.remove(self.origin);
    }
}

impl DeviceIds {
    fn with<T>(&self, call: impl FnOnce(&mut Worker) -> Result<T, Refusal>) -> Result<T> {
        self.adapter.connections().and_then(|mut worker| call(&mut worker)).or_error()
    }

    fn add(self: &Arc<Self>, id: CmId, owner: Owner) -> Id {
        lock(&self.owners).insert(id, owner);
        Id { ids: Arc::clone(self), id }
    }

    fn owner(&self, id: CmId) -> Option<Owner> {
        lock(&self.owners).get(&id).cloned()
    }

    fn handle(self: &Arc<Self>, event: CmEvent) {
        match (event.listener, self.owner(event.id)) {
            (Some(listener), _) => self.take_request(listener, event),
            (None, Some(Owner::Connection(history))) => self.take_event(&history, event),
            (None, Some(Owner::Port(backlog))) if event.kind == CmEventKind::DeviceRemoval => backlog.end(removed()),
            (None, _) => {}
        }
    }

    fn take_request(self: &Arc<Self>, listener: CmId, event: CmEvent) {
        let history = Arc::default();
        // Dropping this rejects the request, should its listener have gone meanwhile.
        let id = Box::new(self.add(event.id, Owner::Connection(Arc::clone(&history))));
        let peer = self.with(|worker| Ok(worker.query_cm_id(event.id)?.peer()));
        if let (Some(Owner::Port(backlog)), Ok(Some(peer))) = (self.owner(listener), peer) {
            let call = ConnectRequest {
                connection: Connection { id, peer, history },
                private_data: event.params.private_data,
            };
            // The core bounds the requests that are alive, but not those that were given up.
            backlog.add(call, limits::MAX_UNDECIDED_REQUESTS);
        }
    }

    fn take_event(&self, history: &Watch<History>, event: CmEvent) {
        let end = match (event.kind, event.reason) {
            (CmEventKind::AddressResolved | CmEventKind::RouteResolved | CmEventKind::AddressChange, _) => return,
            (CmEventKind::DeviceRemoval, _) => removed(),
            (CmEventKind::Established, _) => {
                return history.update(|history| history.established = Some(event.params.private_data));
            }
            (CmEventKind::Disconnected, _) => {
                let _ = self.with(|worker| {
                    // What the peer sent before it left counts, its acknowledgements too.
                    worker.progress_connection(event.id);
                    worker.disconnect(event.id)
                });
                Error::new(ErrorKind::Unreachable, "it has disconnected or died")
            }
            (CmEventKind::Rejected, None) if event.status != CmIndication::NO_LISTENER => {
                Error::rejected(event.params.private_data)
            }
            (kind, reason) => {
                let reason = reason.unwrap_or_else(|| format!("{kind:?} with status {}", event.status));
                if kind == CmEventKind::Rejected {
                    Error::no_listener(reason)
                } else {
                    Error::new(ErrorKind::Unreachable, reason)
                }
            }
        };
        history.update(|history| _ = history.ended.get_or_insert(end));
    }
}

struct Id {
    ids: Arc<DeviceIds>,
    id: CmId,
}

impl Id {
    /// Gives the queue pair to the core, and takes `step`, which is to connect or to accept.
    fn shake_hands(
        &self,
        worker: &mut Worker,
        qp: &dyn Qp,
        params: &ConnParams<'_>,
        step: fn(&mut Worker, CmId, ConnectOptions) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let qp: &QueuePair = ours(qp);
        let (ack_timeout, current) = (Some(params.ack_timeout_code), worker.query_cm_id(self.id)?.options());
        worker.set_cm_options(self.id, CmOptions { ack_timeout, min_rnr_timer: RNR_TIMER, ..current })?;
        worker.adopt_qp(self.id, qp.id)?;
        let options = ConnectOptions {
            private_data: params.private_data.to_vec(),
            retry_count: RETRY_COUNT,
            rnr_retry: QpAttributes::RNR_RETRY_FOR_EVER,
            ..ConnectOptions::default()
        };
        step(worker, self.id, options).inspect_err(|_| _ = worker.disown_qp(self.id))?;
        let _ = qp.connection.set(self.id);
        Ok(())
    }
}

impl Port for Id {}

impl ConnectionId for Id {
    fn accept(&self, qp: &dyn Qp, params: &ConnParams<'_>) -> Result<()> {
        let mut worker = self.ids.adapter.connections().or_error()?;
        if worker.query_cm_id(self.id).or_error()?.state() == CmState::Closed {
            return Err(Error::new(ErrorKind::Unreachable, "the peer has given up its request, or died"));
        }
        self.shake_hands(&mut worker, qp, params, Worker::accept).or_error()
    }

    fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.ids.with(|worker| match worker.query_cm_id(self.id)?.state() {
            CmState::Closed => Ok(()),
            _ => worker.reject(self.id, private_data.to_vec()),
        })
    }

    fn takes_sends(&self, qp: &dyn Qp) -> bool {
        let state =
            self.ids.with(|worker| worker.verbs().look_at_qp(ours::<QueuePair>(qp).id, nicless_core::Qp::state));
        // A device that refuses the question gives `post` its reason too.
        !matches!(state, Ok(QpState::Reset | QpState::Init | QpState::Rtr))
    }

    fn close(&self) {
        let _ = self.ids.with(|worker| {
            // Acknowledgements that are held back must leave before the disconnect request.
            worker.progress_once();
            worker.progress_connection(self.id);
            worker.destroy_cm_id(self.id)
        });
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.close();
        if !self.ids.adapter.is_inherited() {
            // A backlog holds ids of its own, so it must drop after the lock.
            let owner = lock(&self.ids.owners).remove(&self.id);
            drop(owner);
        }
    }
}
