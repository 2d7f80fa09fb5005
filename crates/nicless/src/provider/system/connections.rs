//! Connecting by address on an adapter: listeners, and the thread that hands out events.
//!
//! A device's ids share one event channel. A thread sleeps on it, since the handshake must go on,
//! and receives must flush when the peer goes, while the program is in no call.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use nicless_system::{self as sys, CmChannel, CmEvent, CmEventKind, CmId, Library};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::Handshake;
use super::queue_pair::QueuePair;
use super::{Domain, OrError, errno};
use crate::error::fail;
use crate::provider::{Backlog, ConnParams, ConnectRequest, Connection, ConnectionId, Port, Qp, ours, removed};
use crate::watch::lock;
use crate::{Error, ErrorKind, Result};

/// How many requests wait for the program. A newer one turns the oldest down.
const BACKLOG: usize = 1024;

#[derive(Clone)]
enum Owner {
    Port(Arc<Backlog>),
    Connection(Weak<Handshake>),
}

struct Switchboard {
    channel: Arc<CmChannel>,
    /// The name and port of our device. The channel serves all of the machine's.
    device: (String, u8),
    owners: Mutex<HashMap<usize, Owner>>,
}

/// A device's switchboard, and the thread that attends it.
pub(super) struct Manager {
    board: Arc<Switchboard>,
    closing: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

impl Manager {
    pub fn start(domain: &Domain) -> Result<Self> {
        let channel = Library::get().and_then(CmChannel::new).or_error()?;
        let device = (domain.info.name.clone(), domain.port.number);
        let board = Arc::new(Switchboard { channel, device, owners: Mutex::default() });
        let attended = Arc::clone(&board);
        let started = io::pipe().and_then(|(closed, closing)| {
            let attend = move || attended.attend(&closed);
            #[cfg(target_os = "linux")]
            let thread = nicless_host::process::thread::spawn_internal("nicless-cm", attend)?;
            #[cfg(not(target_os = "linux"))]
            let thread = thread::Builder::new().name("nicless-cm".into()).spawn(attend)?;
            Ok(Self { board, closing, thread: Some(thread) })
        });
        started.or_else(|error| fail!(System, "cannot start the connection thread: {error}"))
    }

    pub fn listen(&self, address: SocketAddr, backlog: Arc<Backlog>) -> Result<(Box<dyn Port>, SocketAddr)> {
        let mut id = self.board.channel.create_id().or_error()?;
        let entry = self.board.enrol(id.token, Owner::Port(backlog));
        let listening = match id.listen(address, BACKLOG as i32) {
            // The address is the device's, so this is Linux's answer to a clash that involves a wildcard.
            Err(taken) if errno(&taken) == Some(Errno::ADDRNOTAVAIL) => Err(Error::new(ErrorKind::AddressInUse, taken)),
            listening => listening.or_error(),
        };
        listening.map_err(|error| error.within(format_args!("cannot listen at {address}")))?;
        let port = id.addresses()[0].unwrap_or(address).port();
        Ok((Box::new(Listening { _id: id, _entry: entry }), SocketAddr::new(address.ip(), port)))
    }

    pub fn watch(&self, ip: IpAddr, backlog: Arc<Backlog>) -> Result<Box<dyn Port>> {
        let mut id = self.board.channel.create_id().or_error()?;
        let entry = self.board.enrol(id.token, Owner::Port(backlog));
        id.bind((ip, 0).into()).or_error()?;
        if id.device().as_ref() != Some(&self.board.device) {
            fail!(Invalid, "{ip} leads to another device");
        }
        Ok(Box::new(Listening { _id: id, _entry: entry }))
    }

    pub fn connect(
        &self,
        domain: &Domain,
        qp: &dyn Qp,
        peer: SocketAddr,
        params: &ConnParams<'_>,
    ) -> Result<Connection> {
        // An adapter has no loopback address, so this machine is reached at the adapter's own.
        let mut target = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let is_this_machine =
            target.ip().is_loopback() && !domain.has_address(target.ip()) || target.ip().is_unspecified();
        let routed = sys::source_for(target.ip()).ok().filter(|&source| domain.has_address(source));
        let alike = domain.info.addresses.iter().copied().find(|own| own.is_ipv4() == target.is_ipv4());
        let Some(source) = routed.or(alike) else {
            return Err(Error::new(
                ErrorKind::Unreachable,
                format_args!("{} has no address of the family of {peer}", domain.info.name),
            ));
        };
        if is_this_machine {
            target.set_ip(source);
        }
        let (connection, handshake) = self.board.connection(self.board.channel.create_id().or_error()?, peer, None);
        handshake.dial(&shared(qp), (source, 0).into(), target, params);
        Ok(connection)
    }
}

fn shared(qp: &dyn Qp) -> Arc<QueuePair> {
    let qp: &QueuePair = ours(qp);
    qp.domain.queue_pair(qp.raw.number).expect("it is listed until it is destroyed")
}

impl Drop for Manager {
    fn drop(&mut self) {
        // This may be the thread itself, if it held the last of a queue pair.
        let thread = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id());
        if let (false, Some(thread)) = (thread.as_ref().is_some_and(JoinHandle::is_finished), thread)
            && self.closing.write_all(&[0]).is_ok()
        {
            let _ = thread.join();
        }
    }
}

impl Switchboard {
    fn enrol(self: &Arc<Self>, token: usize, owner: Owner) -> Entry {
        lock(&self.owners).insert(token, owner);
        Entry { board: Arc::clone(self), token }
    }

    fn connection(
        self: &Arc<Self>,
        id: CmId,
        peer: SocketAddr,
        request: Option<sys::Offer>,
    ) -> (Connection, Arc<Handshake>) {
        let token = id.token;
        let handshake = Handshake::new(id, peer, request);
        let entry = self.enrol(token, Owner::Connection(Arc::downgrade(&handshake)));
        let id = Box::new(SystemId { handshake: Arc::clone(&handshake), _entry: entry });
        (Connection { id, peer, history: Arc::clone(&handshake.history) }, handshake)
    }

    fn attend(self: &Arc<Self>, closed: &PipeReader) {
        let events = self.channel.descriptor();
        let mut watched = [PollFd::new(closed, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        while matches!(rustix::event::poll(&mut watched, None), Ok(_) | Err(Errno::INTR))
            && watched[0].revents().is_empty()
            && watched[1].revents().difference(PollFlags::IN).is_empty()
        {
            if let Some(event) = self.channel.take_event() {
                self.deliver(event);
            }
        }
    }

    fn deliver(self: &Arc<Self>, mut event: CmEvent) {
        let owner = lock(&self.owners).get(&event.token).cloned();
        match (event.request.take(), owner) {
            (Some(id), Some(Owner::Port(backlog))) if id.device().as_ref() == Some(&self.device) => {
                let Some(peer) = id.addresses()[1] else { return };
                let private_data = std::mem::take(&mut event.offer.private_data);
                let call = ConnectRequest { connection: self.connection(id, peer, Some(event.offer)).0, private_data };
                backlog.add(call, BACKLOG);
            }
            (Some(mut id), _) => _ = id.reject(&[]),
            (None, Some(Owner::Connection(handshake))) => {
                handshake.upgrade().into_iter().for_each(|it| it.handle(&event))
            }
            (None, Some(Owner::Port(backlog))) if event.kind == CmEventKind::DeviceRemoval => backlog.end(removed()),
            (None, _) => {}
        }
    }
}

/// An owner's place on the switchboard.
struct Entry {
    board: Arc<Switchboard>,
    token: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // A backlog holds entries of its own, so it must drop after the lock.
        let owner = lock(&self.board.owners).remove(&self.token);
        drop(owner);
    }
}

struct Listening {
    _id: CmId,
    _entry: Entry,
}

impl Port for Listening {}

struct SystemId {
    handshake: Arc<Handshake>,
    _entry: Entry,
}

impl ConnectionId for SystemId {
    fn accept(&self, qp: &dyn Qp, params: &ConnParams<'_>) -> Result<()> {
        self.handshake.accept(&shared(qp), params)
    }

    fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.handshake.reject(private_data)
    }

    fn takes_sends(&self, qp: &dyn Qp) -> bool {
        self.handshake.takes_sends(ours(qp))
    }

    fn close(&self) {
        self.handshake.close();
    }
}

impl Drop for SystemId {
    fn drop(&mut self) {
        self.close();
    }
}
