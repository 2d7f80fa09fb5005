//! The kernel's TCP, and the port mapper, behind the transport's [`Network`].

mod mapper;
mod poller;
mod ports;
mod socket;
mod sys;
mod tap;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use nicless_core::{CmId, CmIdEntry, Code, Profile, Refusal, SideTable, Verbs};
use nicless_host::explain;
use nicless_host::interface::Interface;
use nicless_host::wait::reactor::{Interest, Reactor};
use nicless_pcap::Capture;
use rustix::io::Errno;

use self::mapper::{Queries, Service};
use self::poller::Epoll;
use self::ports::Binding;
use self::socket::TcpSocket;
use crate::transport::{Accepted, Event, Iwarp, Network, device};

/// The device as `interface` is now. Nothing stays open.
pub fn describe(interface: &Interface) -> Result<Profile, Refusal> {
    Ok(device::describe_link(&interface.look_up()?))
}

pub struct Kernel {
    interface: Interface,
    reactor: Arc<Reactor>,
    capture: Option<Arc<Capture>>,
    bindings: SideTable<CmIdEntry, Binding>,
    /// By the token of their sockets in the reactor.
    listeners: BTreeMap<u64, CmId>,
    /// Our part in the host's port mapper, while we have a listener.
    mapper: Option<Service>,
    queries: Queries,
    events: VecDeque<Event>,
}

impl Iwarp<Kernel> {
    /// For the device that [`describe`] gave for `interface`. Nothing opens yet.
    pub fn new(interface: Interface, reactor: Arc<Reactor>) -> Self {
        let kernel = Kernel {
            interface: interface.clone(),
            reactor: Arc::clone(&reactor),
            capture: None,
            bindings: SideTable::default(),
            listeners: BTreeMap::new(),
            mapper: None,
            queries: Queries::default(),
            events: VecDeque::new(),
        };
        Self::on(interface, kernel, Epoll::new(reactor))
    }

    /// With `--pcap`.
    pub fn tapped(mut self, capture: Option<Arc<Capture>>) -> Self {
        self.network.capture = capture;
        self
    }
}

impl Kernel {
    fn sockets_of(&self, id: CmId) -> impl Iterator<Item = &TcpSocket> {
        self.bindings.get(id).into_iter().flat_map(Binding::sockets)
    }
}

impl Network for Kernel {
    type Poller = Epoll;

    fn bind(&mut self, verbs: &Verbs, id: CmId, address: SocketAddr, implicit: bool) -> Result<u16, Refusal> {
        let binding = Binding::new(verbs, &self.interface, id, address, implicit)?;
        let port = binding.port();
        self.bindings.insert(id, binding);
        Ok(port)
    }

    fn listen(&mut self, verbs: &Verbs, id: CmId) -> Result<(), Refusal> {
        let binding = self.bindings.get_mut(id).expect("the core binds before it listens");
        let places = binding.stop_sharing(&self.interface)?;
        binding.listen(verbs, id, &self.reactor)?;
        binding.names = mapper::announce(verbs.profile(), &places);
        self.listeners.insert(id.index().into(), id);
        self.mapper = self.mapper.take().or_else(|| Service::join(verbs.profile(), &self.reactor));
        Ok(())
    }

    fn set_accepting(&mut self, listener: CmId, on: bool) {
        let interest = if on { Interest::IN } else { Interest::empty() };
        self.sockets_of(listener).for_each(|socket| _ = self.reactor.modify(socket, listener.index().into(), interest));
    }

    fn accept(&mut self, listener: CmId, socket: usize) -> Option<Result<Accepted<TcpSocket>, Errno>> {
        Some(self.sockets_of(listener).nth(socket)?.accept(self.capture.clone()))
    }

    fn descriptor_limit(&self) -> u64 {
        socket::descriptor_limit()
    }

    fn connect(&mut self, verbs: &Verbs, id: CmId, [local, peer]: [SocketAddr; 2]) -> Result<TcpSocket, Errno> {
        let bound = self.bindings.get_mut(id).and_then(|binding| binding.take_socket(local));
        let socket = bound.map_or_else(|| TcpSocket::bound(local, false), Ok)?;
        socket.prepare(local, verbs.cm_id(id).options().type_of_service);
        socket.connect(peer, self.capture.clone())
    }

    fn bind_again(&mut self, id: CmId, local: SocketAddr) -> bool {
        self.bindings.get_mut(id).is_some_and(|binding| binding.bind_again(local))
    }

    fn release(&mut self, id: CmId) {
        if self.listeners.remove(&id.index().into()).is_some() {
            self.sockets_of(id).for_each(|socket| self.reactor.remove(socket));
            self.mapper.take_if(|_| self.listeners.is_empty());
        }
        self.bindings.remove(id);
    }

    fn ask_port_mapper(&mut self, verbs: &mut Verbs, id: CmId, ends: [SocketAddr; 2]) -> bool {
        let waits = self.queries.begin(verbs, id, ends, &self.reactor);
        if waits {
            self.queries.take_answers(verbs, &self.reactor, &mut self.events);
        }
        waits
    }

    fn end_query(&mut self, id: CmId) {
        self.queries.end(id, &self.reactor);
    }

    fn addresses_changed(&mut self, verbs: &Verbs) {
        for &id in self.listeners.values() {
            if let Some(Err(why)) = self.bindings.get_mut(id).map(|binding| binding.listen(verbs, id, &self.reactor)) {
                explain!(Warn, Code::SystemError, "{why}");
            }
        }
    }

    fn descriptor_ready(&mut self, verbs: &mut Verbs, token: u64) {
        match token {
            mapper::ANSWERS => self.queries.take_answers(verbs, &self.reactor, &mut self.events),
            mapper::REQUESTS => self.mapper.iter().for_each(|mapper| mapper.answer_requests(verbs)),
            mapper::MEMBERS => self.mapper.iter_mut().for_each(|mapper| mapper.read_members(verbs)),
            _ => self.events.extend(self.listeners.get(&token).copied().map(Event::Incoming)),
        }
    }

    fn run_timers(&mut self, verbs: &mut Verbs) {
        self.mapper.iter_mut().for_each(|mapper| mapper.run_timer(verbs));
        self.queries.run_timers(verbs, &self.reactor, &mut self.events);
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }
}
