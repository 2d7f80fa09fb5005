//! What the transport needs of TCP. No call blocks, but for [`Poller::await_closes`].

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmId, Refusal, Verbs};
pub use rustix::io::Errno;

use crate::engine::ByteStream;
use crate::engine::negotiate::Path;

/// One TCP connection, which closes when it is dropped.
pub trait Socket: ByteStream + Send + 'static {
    /// Tunes the connection for the way to its peer. The segment size is known once it is up.
    fn path(&mut self, local: SocketAddr, peer: SocketAddr) -> Path;

    /// Whether bytes were read since any were sent, so that TCP may be delaying their ACK.
    fn owes_ack(&self) -> bool;

    /// Sends the ACK that TCP is delaying, if there is one.
    fn acknowledge(&mut self);

    fn least_round_trip(&self) -> Duration;

    /// Whether the peer's host has long answered neither data nor probes. It answers for a stopped program.
    fn host_is_silent(&self) -> bool;

    /// Sends a FIN behind what was sent so far.
    fn finish_sending(&mut self);

    /// Leaves neither end in TIME_WAIT.
    fn reset_on_close(&mut self);
}

/// Sends the front of `bytes`, and removes what went.
pub(super) fn send_some(socket: &mut impl Socket, bytes: &mut Vec<u8>) -> Result<(), Errno> {
    socket.send(&[bytes[..].into()]).map(|sent| _ = bytes.drain(..sent))
}

/// Drops what has arrived, by way of `buffer`. Fails at the end of the stream.
pub(super) fn discard_input(socket: &mut impl Socket, buffer: &mut [u8]) -> Result<(), Errno> {
    for _ in 0..16 {
        if socket.receive(&[(&mut *buffer).into()])? == 0 {
            break;
        }
    }
    Ok(())
}

/// What decides whether traffic should wake the progress thread.
#[derive(Clone, Copy)]
pub enum Activity {
    Polled,
    PollerMayLeave,
    ThreadSleeps(bool),
    PortActive(bool),
}

/// Finds the ready ones among a worker's connections, and wakes the progress thread.
pub trait Poller: Send + 'static {
    type Socket: Socket;

    /// Takes what [`Self::add`] needs, so that a failure shows early.
    fn open(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// The same for a further worker, which must not take a descriptor that a connection may need.
    fn open_spare(&mut self) -> bool {
        true
    }

    /// From now on, input or an error makes the socket ready.
    fn add(&mut self, socket: &Self::Socket, token: u32) -> io::Result<()>;

    /// Whether room in its send buffer makes it ready too.
    fn await_room(&mut self, socket: &Self::Socket, token: u32, wanted: bool);

    fn remove(&mut self, socket: &Self::Socket);

    /// Visits ready sockets, with whether each is readable. If there are many, the next call goes on.
    fn find_ready(&mut self, visit: impl FnMut(u32, bool));

    /// Has the progress thread run at `due` or before. An alarm that has rung is forgotten.
    fn wake_by(&self, due: Instant);

    fn note(&mut self, _activity: Activity) {}

    /// The process is ending: blocks until the peers of these sockets have closed, for at most `limit` in all.
    fn await_closes<'a>(&self, _sockets: impl Iterator<Item = &'a Self::Socket>, _limit: Duration) {}
}

pub type SocketOf<N> = <<N as Network>::Poller as Poller>::Socket;

pub struct Accepted<S> {
    pub socket: S,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

pub enum Event {
    /// Connections wait at this listener.
    Incoming(CmId),
    /// The peer's port mapper has named another port for this id's listener; or it has not, or is silent.
    Mapped(CmId, Option<u16>),
}

/// The host's TCP ports and its port mapper. Only the connector uses them.
pub trait Network: Send + 'static {
    type Poller: Poller;

    /// As [`nicless_core::Connector::bind`].
    fn bind(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr, implicit: bool) -> Result<u16, Refusal>;

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal>;

    /// Whether waiting connections raise [`Event::Incoming`].
    fn set_accepting(&mut self, listener: CmId, on: bool);

    /// Takes a connection from one of the listener's sockets, which are numbered from 0; `None` if it
    /// has no such socket. The error is `EAGAIN` if no connection waits.
    fn accept(&mut self, listener: CmId, socket: usize) -> Option<Result<Accepted<SocketOf<Self>>, Errno>>;

    /// How many descriptors the process may have.
    fn descriptor_limit(&self) -> u64;

    /// Connects from the id's port. It only begins: a failure may show in a later send or receive.
    fn connect(&mut self, verbs: &Verbs, id: CmId, ends: [SocketAddr; 2]) -> Result<SocketOf<Self>, Errno>;

    /// Holds the port again after a failed connection. Returns false if somebody has taken it meanwhile.
    fn bind_again(&mut self, id: CmId, local: SocketAddr) -> bool;

    /// Gives up the id's port.
    fn release(&mut self, id: CmId);

    /// Returns whether the connection should wait for [`Event::Mapped`]. That may also come later, unawaited.
    fn ask_port_mapper(&mut self, _verbs: &mut Verbs, _id: CmId, _ends: [SocketAddr; 2]) -> bool {
        false
    }

    /// The id needs no answer from a port mapper any longer.
    fn end_query(&mut self, _id: CmId) {}

    fn addresses_changed(&mut self, _verbs: &Verbs) {}

    fn descriptor_ready(&mut self, _verbs: &mut Verbs, _token: u64) {}

    fn run_timers(&mut self, _verbs: &mut Verbs) {}

    fn next_event(&mut self) -> Option<Event>;
}
