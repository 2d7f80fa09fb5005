//! The seam's connection manager. No call blocks: a provider reports into a [`Watch`], and does so
//! whether or not the program is in any call.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Qp;
use crate::watch::Watch;
use crate::{Error, Result};

/// A bound port, which closes on drop.
pub(crate) trait Port: Send + Sync {}

pub(crate) type Backlog = Watch<Requests>;

/// The requests that a port has had.
#[derive(Default)]
pub(crate) struct Requests {
    /// The oldest first.
    calls: VecDeque<ConnectRequest>,
    /// Why no more will come.
    ended: Option<Error>,
}

impl Requests {
    pub fn take(&mut self) -> Option<Result<ConnectRequest>> {
        self.ended.clone().map(Err).or_else(|| self.calls.pop_front().map(Ok))
    }
}

impl Backlog {
    /// Beyond `most` requests, the oldest is turned down.
    pub fn add(&self, call: ConnectRequest, most: usize) {
        // Dropping a call enters the provider, so that must wait until the lock is free.
        let mut oldest = None;
        self.update(|Requests { calls, .. }| {
            calls.push_back(call);
            oldest = (calls.len() > most).then(|| calls.pop_front());
        });
    }

    pub fn end(&self, why: Error) {
        self.update(|requests| _ = requests.ended.get_or_insert(why));
    }
}

pub(crate) struct ConnectRequest {
    pub connection: Connection,
    pub private_data: Vec<u8>,
}

/// One end of a connection, from the request on.
pub(crate) struct Connection {
    pub id: Box<dyn ConnectionId>,
    pub peer: SocketAddr,
    pub history: Arc<Watch<History>>,
}

#[derive(Default)]
pub(crate) struct History {
    /// The queue pair has been ready to send. With the reply's private data, if we connected.
    pub established: Option<Vec<u8>>,
    /// Why it ended. By then the provider has flushed the queue pair, if the peer ever heard of it.
    pub ended: Option<Error>,
}

/// An `rdma_cm_id`, which closes on drop.
pub(crate) trait ConnectionId: Send + Sync {
    fn accept(&self, qp: &dyn Qp, params: &ConnParams<'_>) -> Result<()>;

    fn reject(&self, private_data: &[u8]) -> Result<()>;

    /// Whether the handshake has taken `qp` so far that it carries sends out, or else flushes them.
    /// That holds from before the first message can arrive.
    fn takes_sends(&self, qp: &dyn Qp) -> bool;

    /// Ends the handshake or the connection, and tells the peer. It may be called again.
    fn close(&self);
}

pub(crate) struct ConnParams<'a> {
    pub private_data: &'a [u8],
    pub ack_timeout_code: u8,
}
