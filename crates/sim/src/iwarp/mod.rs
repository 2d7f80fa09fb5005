//! The iwarp transport, whole but for the port mapper, on a simulated TCP.

mod tcp;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use nicless_core::{CmId, Profile, Refusal, Transport, Verbs};
use nicless_host::interface::{Interface, Link};
use nicless_iwarp::transport::{Accepted, Errno, Event, Network, Poller};
use nicless_iwarp::{Iwarp, describe_link};

use self::tcp::End;
pub use self::tcp::{Flow, Tcp, TcpConditions, TcpSocket};
use crate::{Backend, World};

impl Backend for Tcp {
    fn new(world: &World) -> Self {
        Self::with(world, TcpConditions::draw(&mut world.fork_random()))
    }

    fn create_device(&mut self, host: usize) -> (Profile, Box<dyn Transport>) {
        let (name, addresses) = (Interface::default(), vec![self.address(host)]);
        let link = Link { name, index: 2, mtu: 1500, running: true, hardware_address: [0; 6], addresses };
        let (bound, listeners, events) = Default::default();
        let ports = Ports { tcp: self.clone(), host, bound, listeners, events };
        let sockets = Sockets { tcp: self.clone(), host, watched: BTreeMap::new() };
        (describe_link(&link), Box::new(Iwarp::on(Interface::default(), ports, sockets)))
    }

    fn address(&self, host: usize) -> IpAddr {
        Ipv4Addr::new(192, 0, 2, 1 + host as u8).into()
    }
}

/// In place of an epoll set.
struct Sockets {
    tcp: Tcp,
    host: usize,
    /// By token, with whether each awaits room.
    watched: BTreeMap<u32, (End, bool)>,
}

impl Poller for Sockets {
    type Socket = TcpSocket;

    fn add(&mut self, socket: &TcpSocket, token: u32) -> io::Result<()> {
        self.await_room(socket, token, false);
        Ok(())
    }

    /// A socket that is ready already wakes a thread that sleeps on the set.
    fn await_room(&mut self, socket: &TcpSocket, token: u32, wanted: bool) {
        self.watched.insert(token, (socket.end, wanted));
        if self.tcp.readiness(socket.end, wanted).is_some() {
            self.tcp.wake_now(self.host);
        }
    }

    fn remove(&mut self, socket: &TcpSocket) {
        self.watched.retain(|_, (end, _)| *end != socket.end);
    }

    fn find_ready(&mut self, mut visit: impl FnMut(u32, bool)) {
        for (&token, &(end, awaits_room)) in &self.watched {
            self.tcp.readiness(end, awaits_room).into_iter().for_each(|is_readable| visit(token, is_readable));
        }
    }

    fn wake_by(&self, due: Instant) {
        self.tcp.world.wake_by(self.host, due);
    }
}

/// One host's TCP ports.
struct Ports {
    tcp: Tcp,
    host: usize,
    bound: BTreeMap<CmId, SocketAddr>,
    /// With whether each is accepting.
    listeners: BTreeMap<CmId, bool>,
    events: VecDeque<Event>,
}

impl Network for Ports {
    type Poller = Sockets;

    fn bind(&mut self, _: &Verbs, id: CmId, address: SocketAddr, _: bool) -> Result<u16, Refusal> {
        let mut wanted = if address.port() == 0 { 32768..=60999 } else { address.port()..=address.port() };
        let port = wanted.find(|&port| self.bound.values().all(|taken| taken.port() != port));
        let port = port.ok_or_else(|| Refusal::system(format_args!("bind {address}"), Errno::ADDRINUSE))?;
        self.bound.insert(id, (self.tcp.address(self.host), port).into());
        Ok(port)
    }

    fn listen(&mut self, _: &Verbs, id: CmId) -> Result<(), Refusal> {
        self.tcp.listen(self.host, self.bound[&id]);
        self.listeners.insert(id, true);
        Ok(())
    }

    fn set_accepting(&mut self, listener: CmId, on: bool) {
        self.listeners.insert(listener, on);
        self.tcp.wake_now(self.host);
    }

    fn accept(&mut self, listener: CmId, socket: usize) -> Option<Result<Accepted<TcpSocket>, Errno>> {
        (socket == 0).then(|| self.tcp.accept(self.bound[&listener]).ok_or(Errno::AGAIN))
    }

    fn descriptor_limit(&self) -> u64 {
        1024
    }

    fn connect(&mut self, _: &Verbs, _: CmId, [local, peer]: [SocketAddr; 2]) -> Result<TcpSocket, Errno> {
        Ok(self.tcp.connect(self.host, local, peer))
    }

    fn bind_again(&mut self, _: CmId, _: SocketAddr) -> bool {
        true
    }

    fn release(&mut self, id: CmId) {
        if let (Some(address), Some(_)) = (self.bound.remove(&id), self.listeners.remove(&id)) {
            self.tcp.stop_listening(address);
        }
    }

    /// No descriptor shows a waiting connection here, so each run of the host looks for one.
    fn run_timers(&mut self, _: &mut Verbs) {
        let called = self.listeners.iter().filter(|&(id, &accepts)| accepts && self.tcp.has_caller(self.bound[id]));
        self.events.extend(called.map(|(&id, _)| Event::Incoming(id)));
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }
}
