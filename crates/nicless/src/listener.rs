//! The passive end of connecting by address: listening, and answering requests.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::connection::PrivateData;
use crate::error::fail;
use crate::provider::{Backlog, ConnectRequest, Connection, Port, Requests};
use crate::{Device, QueuePair, Result};

/// A port that takes requests for connections; [`Device::listen`] opens one.
///
/// Dropping it rejects the requests that it still holds. Connections stay.
pub struct Listener {
    _port: Box<dyn Port>,
    /// A port at a wildcard address belongs to no device, and so is not told when ours is removed.
    _watch: Option<Box<dyn Port>>,
    backlog: Arc<Backlog>,
    address: SocketAddr,
    device: Device,
}

impl Listener {
    pub(crate) fn new(device: &Device, address: SocketAddr) -> Result<Self> {
        let backlog = Arc::default();
        let (_port, address) = device.context().listen(address, Arc::clone(&backlog))?;
        let mut own = device.info().addresses.iter().filter(|_| address.ip().is_unspecified());
        let _watch = own.find_map(|&ip| device.context().watch(ip, Arc::clone(&backlog)).ok());
        Ok(Self { _port, _watch, backlog, address, device: device.clone() })
    }

    /// Where it listens, with the port that it got if it asked for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Sleeps until a peer asks for a connection; [`Duration::MAX`] waits for ever.
    /// Fails with [`System`](crate::ErrorKind::System) once the device has been removed.
    pub fn incoming(&self, timeout: Duration) -> Result<Incoming> {
        match self.backlog.wait(timeout, Requests::take) {
            Some(call) => Ok(self.present(call?)),
            None => fail!(TimedOut, "nobody connected to {} within {timeout:?}", self.address),
        }
    }

    /// [`incoming`](Self::incoming) for tokio. Cancelling it loses no request.
    #[cfg(feature = "tokio")]
    pub async fn incoming_async(&self) -> Result<Incoming> {
        Ok(self.present(self.backlog.wait_async(Requests::take).await?))
    }

    fn present(&self, ConnectRequest { connection, private_data }: ConnectRequest) -> Incoming {
        let private_data = PrivateData::REQUEST.pad(private_data);
        Incoming { connection: Arc::new(connection), private_data, device: self.device.clone() }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's request for a connection. Dropping it unanswered rejects it.
///
/// The peer cannot send until it is accepted, so post the first receives before that.
pub struct Incoming {
    connection: Arc<Connection>,
    private_data: Vec<u8>,
    device: Device,
}

impl Incoming {
    /// Where the request came from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.peer
    }

    /// What the peer gave [`QueuePair::connect_to`], padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Connects `qp`, a new RC queue pair of the listener's device, to the peer, and sleeps until
    /// both ends may send. Up to 196 bytes of `private_data` go with the reply.
    ///
    /// The connection is then the queue pair's. After [`TimedOut`](crate::ErrorKind::TimedOut) the
    /// handshake goes on: call again with the same queue pair to wait longer, or drop that to give up.
    pub fn accept(&self, qp: &QueuePair, private_data: &[u8], timeout: Duration) -> Result<()> {
        qp.wait_established(self.reply(qp, private_data)?, timeout).map(drop)
    }

    /// [`accept`](Self::accept) for tokio. Cancelling it is the same as a timeout there.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self, qp: &QueuePair, private_data: &[u8]) -> Result<()> {
        qp.established(self.reply(qp, private_data)?).await.map(drop)
    }

    fn reply(&self, qp: &QueuePair, private_data: &[u8]) -> Result<Arc<Connection>> {
        self.device.check_owns("queue pair", qp.device())?;
        PrivateData::REPLY.check(private_data)?;
        qp.attach(
            private_data,
            |connection| Arc::ptr_eq(connection, &self.connection),
            |qp, params| self.connection.id.accept(qp, params).map(|()| Arc::clone(&self.connection)),
        )
    }

    /// Turns the peer down, with up to 148 bytes for its [`Error::rejection`](crate::Error::rejection).
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        PrivateData::REJECTION.check(private_data)?;
        self.connection.id.reject(private_data)
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.peer_addr()).finish()
    }
}
