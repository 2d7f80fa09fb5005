//! Queue pairs: creating them, connecting them and posting to them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, slice};

use crate::completion::failure;
use crate::device::queue_size;
use crate::error::fail;
use crate::ledger::WorkQueue;
use crate::provider::{Connection, Posted, Qp, QpOptions};
use crate::watch::lock;
use crate::{Capability, CompletionQueue, Device, Endpoint, Error, ErrorKind, Refused, Request, Result};

/// The kind of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Service {
    /// Reliable connected: every request arrives once and in order, or the queue pair fails.
    Rc = 2,
    /// Unreliable connected: SEND and WRITE to one peer. A message may be lost, as it is when no
    /// receive is posted, and its completion does not say so.
    Uc = 3,
    /// Unreliable datagram: SEND of one packet to any peer, lost as on UC.
    Ud = 4,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
        })
    }
}

/// The choices for a new [`QueuePair`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairBuilder {
    service: Service,
    send_depth: usize,
    receive_depth: usize,
    receive_cq: Option<CompletionQueue>,
    ack_timeout: Duration,
    qkey: u32,
}

impl QueuePairBuilder {
    /// How many requests other than receives may be outstanding. The default is 64.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be outstanding. The default is 64.
    pub fn receive_depth(self, receive_depth: usize) -> Self {
        Self { receive_depth, ..self }
    }

    /// Makes receives complete on a queue of their own.
    pub fn receive_cq(self, cq: &CompletionQueue) -> Self {
        Self { receive_cq: Some(cq.clone()), ..self }
    }

    /// On RC, how long to wait for an acknowledgement, rounded up to a value that the protocol has.
    /// After 8 tries, or 7 on `system`, the peer is [`Unreachable`](ErrorKind::Unreachable). The default is 67 ms.
    pub fn ack_timeout(self, ack_timeout: Duration) -> Self {
        Self { ack_timeout, ..self }
    }

    /// On UD, the key that a datagram must carry; endpoints include it. It must be below 2^31.
    /// The default is `0x11111111`.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// Creates the queue pair on the device of `cq`, where its requests will complete.
    pub fn build(&self, cq: &CompletionQueue) -> Result<QueuePair> {
        let (device, receive_cq) = (cq.device(), self.receive_cq.as_ref().unwrap_or(cq));
        device.check_owns("completion queue for receives", receive_cq.device())?;
        device.require(match self.service {
            Service::Rc => Capability::Rc,
            Service::Uc => Capability::Uc,
            Service::Ud => Capability::Ud,
        })?;
        if self.qkey >> 31 == 1 {
            fail!(Invalid, "Q_Key {:#x} is a privileged one; clear its top bit", self.qkey);
        }
        let (qp, endpoint) = device.context().create_qp(&QpOptions {
            service: self.service,
            send_cq: cq.provider(),
            receive_cq: receive_cq.provider(),
            send_depth: queue_size("send depth", self.send_depth, device.info().max_queue_depth)?,
            receive_depth: queue_size("receive depth", self.receive_depth, device.info().max_queue_depth)?,
            qkey: self.qkey,
        })?;
        let lane = |cq: &CompletionQueue, receives, depth| {
            let index = cq.ledger().open_lane(WorkQueue { qp: Arc::clone(&qp), endpoint, receives, depth });
            (cq.clone(), index)
        };
        Ok(QueuePair {
            sends: lane(cq, false, self.send_depth),
            receives: lane(receive_cq, true, self.receive_depth),
            qp,
            endpoint,
            ack_timeout_code: (1..31).find(|code| 4096 << code >= self.ack_timeout.as_nanos()).unwrap_or(31),
            connection: Mutex::default(),
            can_send: AtomicBool::new(self.service == Service::Ud),
            is_used: false.into(),
        })
    }
}

/// A send queue and a receive queue.
///
/// Receives can be posted at once. On RC and UC, both ends connect before either sends: by
/// [address](Self::connect_to), or by [endpoint](Self::connect). A request that fails stops the queue pair for good: the others complete as
/// [`Flushed`](ErrorKind::Flushed), and so do later ones.
///
/// Dropping it disconnects, cancels its requests and frees their buffers, also of completions not
/// yet taken. To have them back, [`flush`](Self::flush) and take the completions first.
pub struct QueuePair {
    pub(crate) qp: Arc<dyn Qp>,
    pub(crate) connection: Mutex<Option<Arc<Connection>>>,
    /// A completion queue, and the lane in its ledger.
    sends: (CompletionQueue, usize),
    receives: (CompletionQueue, usize),
    endpoint: Endpoint,
    pub(crate) ack_timeout_code: u8,
    /// Spares `post` the question to the provider. It may lag behind the handshake.
    can_send: AtomicBool,
    /// A call has returned that connected or flushed it.
    is_used: AtomicBool,
}

impl QueuePair {
    /// Starts to describe a queue pair.
    pub fn builder(service: Service) -> QueuePairBuilder {
        let ack_timeout = Duration::from_millis(67);
        QueuePairBuilder {
            service,
            send_depth: 64,
            receive_depth: 64,
            receive_cq: None,
            ack_timeout,
            qkey: 0x1111_1111,
        }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.sends.0.device()
    }

    /// Its number on the device.
    pub fn number(&self) -> u32 {
        self.endpoint.qp
    }

    /// What a peer needs in order to reach it.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Connects this end to `peer`, once. Nothing is sent, so an absent peer shows only when the
    /// first request fails. An iWARP device cannot do this: use [`connect_to`](Self::connect_to).
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let service = self.endpoint.service;
        if service == Service::Ud {
            fail!(Invalid, "a UD queue pair is not connected; give each datagram a Device::destination");
        }
        if peer.service != service {
            fail!(Invalid, "this queue pair is {service} and the peer's is {}; they must be alike", peer.service);
        }
        self.device().require(Capability::ConnectByEndpoint)?;
        // Held to the end, since a message may arrive, and be answered, before this call returns.
        let connection = lock(&self.connection);
        self.check_unused(connection.is_some())?;
        self.qp.connect(&self.endpoint, peer, self.ack_timeout_code)?;
        self.allow_sending();
        Ok(())
    }

    pub(crate) fn check_unused(&self, has_other_peer: bool) -> Result<()> {
        if has_other_peer || self.is_used.load(Ordering::Relaxed) {
            fail!(Invalid, "queue pair {} has been connected or flushed already; create a new one", self.number());
        }
        Ok(())
    }

    pub(crate) fn allow_sending(&self) {
        self.is_used.store(true, Ordering::Relaxed);
        self.can_send.store(true, Ordering::Relaxed);
    }

    /// The device takes messages as soon as its queue pair is ready. The call that connects learns
    /// of that later, or never if it has timed out, so a reply must not wait for it.
    #[cold]
    fn has_become_ready(&self) -> bool {
        let connection = lock(&self.connection);
        let is_ready = connection.as_ref().is_some_and(|connection| connection.id.takes_sends(&*self.qp));
        self.can_send.fetch_or(is_ready, Ordering::Relaxed) || is_ready
    }

    /// Hands a request to the device. A refused one comes back, and harms nothing.
    #[inline]
    pub fn post(&self, mut request: Request) -> Result<(), Refused<Request>> {
        self.post_alike(slice::from_mut(&mut request)).1.map_err(|error| Refused::new(error, request))
    }

    /// Hands over several requests in order, which is cheaper than one at a time, and removes them
    /// from `requests`. If one is refused, it and those after it stay there.
    pub fn post_all(&self, requests: &mut Vec<Request>) -> Result<()> {
        let mut taken = 0;
        let alike = |one: &Request, next: &Request| one.action.is_receive() == next.action.is_receive();
        let result = requests.chunk_by_mut(alike).try_for_each(|run| {
            let (posted, result) = self.post_alike(run);
            taken += posted;
            result
        });
        requests.drain(..taken);
        result
    }

    /// Posts at least one request, and either only receives or none.
    #[inline]
    fn post_alike(&self, requests: &mut [Request]) -> Posted {
        let receives = requests[0].action.is_receive();
        if !receives && !self.can_send.load(Ordering::Relaxed) && !self.has_become_ready() {
            return (0, Err(Error::new(ErrorKind::Invalid, "the queue pair has no peer; connect it before sending")));
        }
        let (cq, lane) = if receives { &self.receives } else { &self.sends };
        cq.ledger().post(*lane, requests)
    }

    /// Stops the queue pair for good. Its unfinished requests complete as
    /// [`Flushed`](ErrorKind::Flushed), with their buffers.
    pub fn flush(&self) -> Result<()> {
        self.qp.flush()?;
        self.allow_sending();
        Ok(())
    }

    /// Fails, with the cause, if the queue pair has stopped. A peer's bad request can stop it
    /// while it has no request of its own to report that.
    pub fn check(&self) -> Result<()> {
        if self.qp.has_failed()? { Err(failure(ErrorKind::Flushed, self.qp.cause())) } else { Ok(()) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.qp.is_destroyed_first() {
            let _ = self.qp.destroy();
        }
        self.hang_up();
        let destroyed = self.qp.destroy().is_ok();
        for (cq, lane) in [&self.sends, &self.receives] {
            cq.ledger().close_lane(*lane, destroyed);
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("service", &self.endpoint.service).field("number", &self.number()).finish()
    }
}
