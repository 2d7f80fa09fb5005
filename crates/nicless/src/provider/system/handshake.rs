//! One connection by address on an adapter, from the request to its end.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};

use nicless_system::{CmEvent, CmEventKind, CmId, Failure, Family, Offer};
use nicless_verbs_sys::*;
use rustix::io::Errno;

use super::queue_pair::{QueuePair, RETRY_COUNT};
use super::{OrError, errno};
use crate::error::fail;
use crate::provider::{ConnParams, History, RNR_TIMER, removed};
use crate::watch::{Watch, lock};
use crate::{Error, ErrorKind, Result};

/// Reasons in InfiniBand's REJ message (IBTA vol. 1, 12.6.7.2).
const NO_LISTENER: i32 = 8;
const REJECTED_BY_PROGRAM: i32 = 28;

pub(super) struct Handshake {
    state: Mutex<State>,
    peer: SocketAddr,
    pub history: Arc<Watch<History>>,
}

struct State {
    /// `None` once this end has closed it.
    id: Option<CmId>,
    /// The peer's request, until it is answered.
    request: Option<Offer>,
    has_accepted: bool,
    qp: Weak<QueuePair>,
    /// What we offer.
    offer: Offer,
    ack_timeout_code: u8,
}

fn unreachable(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, reason)
}

fn no_listener() -> Error {
    Error::no_listener("nobody listens there")
}

impl Handshake {
    pub fn new(id: CmId, peer: SocketAddr, request: Option<Offer>) -> Arc<Self> {
        let state = State {
            id: Some(id),
            request,
            has_accepted: false,
            qp: Weak::new(),
            offer: Offer::default(),
            ack_timeout_code: 0,
        };
        Arc::new(Self { state: Mutex::new(state), peer, history: Arc::default() })
    }

    /// Takes a step while the id is open. A step that fails ends the connection.
    fn advance(&self, state: &mut State, step: impl FnOnce(&mut CmId, &QueuePair, Step<'_>) -> Result<(), Failure>) {
        let State { id: Some(id), qp, offer, ack_timeout_code, .. } = state else { return };
        let Some(qp) = qp.upgrade() else { return };
        if let Err(failure) = step(id, &qp, Step { offer, ack_timeout_code: *ack_timeout_code }) {
            self.end(
                state,
                if errno(&failure) == Some(Errno::CONNREFUSED) { no_listener() } else { unreachable(failure) },
            );
        }
    }

    fn end(&self, state: &mut State, why: Error) {
        if let Some(qp) = state.qp.upgrade() {
            let cause = format!("{}: {why}", self.peer);
            let _ = qp.stop(Some(cause));
        }
        state.close();
        self.history.update(|history| _ = history.ended.get_or_insert(why));
    }

    pub fn dial(&self, qp: &Arc<QueuePair>, source: SocketAddr, target: SocketAddr, params: &ConnParams<'_>) {
        let mut state = lock(&self.state);
        state.adopt(qp, params, [qp.domain.read_depth; 2]);
        self.advance(&mut state, |id, _, _| id.resolve_address(source, target));
    }

    pub fn accept(&self, qp: &Arc<QueuePair>, params: &ConnParams<'_>) -> Result<()> {
        let mut state = lock(&self.state);
        let Some(request) = state.request.take() else {
            if state.id.is_some() {
                fail!(Invalid, "the request has been accepted already, with another queue pair");
            }
            fail!(Unreachable, "the peer has given up its request, or died");
        };
        let depths = [request.responder_depth, request.requester_depth].map(|depth| depth.min(qp.domain.read_depth));
        state.adopt(qp, params, depths);
        state.has_accepted = true;
        self.advance(&mut state, |id, qp, step| {
            step.make_ready(id, qp)?;
            id.accept(qp.raw.number, step.offer, RETRY_COUNT)
        });
        Ok(())
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let state = &mut *lock(&self.state);
        match (state.request.take(), &mut state.id) {
            (Some(_), Some(id)) => id.reject(private_data).or_error(),
            (None, Some(_)) => fail!(Invalid, "the request has been accepted already"),
            (_, None) => Ok(()),
        }
    }

    /// The lock waits for a step that is under way. On iWARP the kernel readies the caller's queue
    /// pair before it reports that, so only the queue pair can tell.
    pub fn takes_sends(&self, qp: &QueuePair) -> bool {
        let state = lock(&self.state);
        state.has_accepted
            || state.id.is_none()
            || self.history.lock().established.is_some()
            || qp.raw.state().is_ok_and(|state| state == IBV_QPS_RTS)
    }

    pub fn close(&self) {
        lock(&self.state).close();
    }

    pub fn handle(&self, event: &CmEvent) {
        let state = &mut *lock(&self.state);
        let establish = || self.history.update(|history| history.established = Some(event.offer.private_data.clone()));
        let reason = || io::Error::from_raw_os_error(event.status.saturating_abs());
        let end = match event.kind {
            _ if state.id.is_none() => return,
            CmEventKind::AddressResolved => {
                let ours = state.qp.upgrade().map(|qp| (qp.domain.info.name.clone(), qp.domain.port.number));
                match state.id.as_ref().and_then(CmId::device).filter(|found| Some(found) != ours.as_ref()) {
                    Some((name, port)) => {
                        unreachable(format_args!("the route leads through port {port} of {name}; open that"))
                    }
                    None => return self.advance(state, |id, _, _| id.resolve_route()),
                }
            }
            CmEventKind::RouteResolved => {
                return self.advance(state, |id, qp, step| id.connect(qp.raw.number, step.offer, RETRY_COUNT));
            }
            CmEventKind::Response => {
                return self.advance(state, |id, qp, step| {
                    step.make_ready(id, qp).and_then(|()| id.establish()).map(|()| establish())
                });
            }
            CmEventKind::Established => return establish(),
            CmEventKind::AddressError => {
                unreachable(format_args!("its address does not resolve on this adapter: {}", reason()))
            }
            CmEventKind::RouteError => unreachable(format_args!("the fabric has no path to it: {}", reason())),
            CmEventKind::ConnectError | CmEventKind::Unreachable => {
                unreachable(format_args!("it does not answer, and may have no RDMA device: {}", reason()))
            }
            CmEventKind::Rejected => rejection(event),
            CmEventKind::Disconnected => unreachable("it has disconnected or died"),
            CmEventKind::DeviceRemoval => removed(),
            CmEventKind::Request | CmEventKind::Other => return,
        };
        self.end(state, end);
    }
}

/// iWARP has no reasons: a program's refusal resets the connection, or carries data.
fn rejection(event: &CmEvent) -> Error {
    let private_data = &event.offer.private_data;
    match event.status {
        REJECTED_BY_PROGRAM => Error::rejected(private_data.clone()),
        NO_LISTENER => no_listener(),
        reason @ 0.. => {
            unreachable(format_args!("its connection manager has refused or given up, for reason {reason}"))
        }
        status if status == -Errno::CONNREFUSED.raw_os_error() && private_data.is_empty() => no_listener(),
        _ => Error::rejected(private_data.clone()),
    }
}

impl State {
    fn adopt(&mut self, qp: &Arc<QueuePair>, params: &ConnParams<'_>, [responder_depth, requester_depth]: [u8; 2]) {
        self.qp = Arc::downgrade(qp);
        self.offer = Offer { private_data: params.private_data.to_vec(), responder_depth, requester_depth };
        self.ack_timeout_code = params.ack_timeout_code;
        self.id.iter_mut().for_each(|id| id.set_ack_timeout(params.ack_timeout_code));
    }

    /// Tells the peer, in whichever way the handshake has come far enough for.
    fn close(&mut self) {
        if let Some(mut id) = self.id.take() {
            let _ = if self.request.take().is_some() { id.reject(&[]) } else { id.disconnect() };
        }
    }
}

struct Step<'a> {
    offer: &'a Offer,
    ack_timeout_code: u8,
}

impl Step<'_> {
    /// Takes the queue pair to RTS on the path that the kernel has found. On iWARP the kernel does.
    fn make_ready(&self, id: &mut CmId, qp: &QueuePair) -> Result<(), Failure> {
        if qp.domain.port.family == Family::Iwarp {
            return Ok(());
        }
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS].into_iter().try_for_each(|state| {
            let (found, mask) = id.attributes_for(state)?;
            let attributes = ibv_qp_attr {
                qp_access_flags: qp.rights(),
                max_dest_rd_atomic: found.max_dest_rd_atomic.min(self.offer.responder_depth),
                max_rd_atomic: found.max_rd_atomic.min(self.offer.requester_depth),
                min_rnr_timer: RNR_TIMER,
                retry_cnt: RETRY_COUNT,
                timeout: self.ack_timeout_code,
                ..found
            };
            qp.raw.modify(attributes, mask)
        })
    }
}
