//! Hosts on one network, and the loop that runs them.

use std::net::IpAddr;
use std::time::Duration;

use nicless_core::{Caller, Profile, QpAttributes, QpId, Transport};
use nicless_host::report::log::{self, Level};

use crate::host::Host;
use crate::world::World;

/// More events than this without a tick of the clock are a livelock.
const MOST_EVENTS_AT_ONCE: u32 = 1_000_000;

/// A transport's part in the simulator: its real code, with the [`World`] in place of the kernel.
///
/// A host runs only when the world wakes it, as a progress thread would. So a transport announces
/// each message with [`World::send_datagram`], [`World::send_reliably`] or [`World::wake_at`], and its
/// timers with [`World::wake_by`]. A wake-up that it forgets shows as a hang.
pub trait Backend {
    /// Whether a lost message can end a connection, by using up its retries.
    const CAN_GIVE_UP: bool = false;

    fn new(world: &World) -> Self;

    /// The device of host number `index`.
    fn create_device(&mut self, index: usize) -> (Profile, Box<dyn Transport>);

    /// Where the connection manager finds that host.
    fn address(&self, index: usize) -> IpAddr;

    /// Runs a host once, and returns whether it had work.
    fn run(&mut self, host: &mut Host, caller: Caller) -> bool {
        host.poll(caller)
    }
}

pub struct Cluster<B> {
    pub hosts: Vec<Host>,
    pub backend: B,
    pub world: World,
}

impl<B: Backend> Cluster<B> {
    pub fn new(world: World, hosts: usize) -> Self {
        Self::with_backend(B::new(&world), world, hosts)
    }

    pub fn with_backend(backend: B, world: World, hosts: usize) -> Self {
        log::set_level(Level::Off);
        let mut cluster = Self { hosts: Vec::new(), backend, world };
        (0..hosts).for_each(|_| cluster.add_host());
        cluster
    }

    pub fn add_host(&mut self) {
        let host = self.create_host(self.hosts.len());
        self.hosts.push(host);
    }

    /// Replaces a host's program and device, as if its process had been killed and another started.
    pub fn restart(&mut self, index: usize) {
        self.hosts[index] = self.create_host(index);
    }

    fn create_host(&mut self, index: usize) -> Host {
        let (profile, transport) = self.backend.create_device(index);
        Host::new(&self.world, index, self.backend.address(index), profile, transport)
    }

    /// Joins two new queue pairs, each given with its host, without the connection manager.
    pub fn join(&self, ends: [(usize, QpId); 2], attributes: [QpAttributes; 2]) {
        for side in [0, 1] {
            let ((host, qp), (peer, peer_qp)) = (ends[side], ends[1 - side]);
            let (address, peer_qp) = (self.hosts[peer].path(), self.hosts[peer].number(peer_qp));
            self.hosts[host].make_ready(qp, QpAttributes { address, peer_qp, ..attributes[side] });
        }
    }

    /// Stops a host, as SIGSTOP would, or lets it go on.
    pub fn set_paused(&mut self, host: usize, is_paused: bool) {
        self.world.trace(host, format_args!("paused: {is_paused}"));
        self.hosts[host].is_paused = is_paused;
        self.world.wake_at(host, self.world.now());
    }

    /// Returns whether `done` came true within `span` of virtual time.
    pub fn run_until(&mut self, span: Duration, mut done: impl FnMut(&[Host]) -> bool) -> bool {
        let limit = self.world.now() + span;
        // The programs poll once, for whatever their own calls have completed.
        (0..self.hosts.len()).for_each(|index| self.run_host(index, Caller::Poller));
        let (mut moment, mut events) = (self.world.now(), 0);
        while !done(&self.hosts) {
            let Some(index) = self.world.next_event(limit) else { return false };
            events = if std::mem::replace(&mut moment, self.world.now()) == moment { events + 1 } else { 0 };
            assert!(events < MOST_EVENTS_AT_ONCE, "host {index} never runs out of work");
            self.run_host(index, Caller::Thread);
        }
        true
    }

    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// A device that has worked is run again, until it finds nothing to do.
    fn run_host(&mut self, index: usize, caller: Caller) {
        if self.hosts.get_mut(index).is_some_and(|host| !host.is_paused && self.backend.run(host, caller)) {
            self.world.wake_at(index, self.world.now());
        }
    }
}

impl<B> Drop for Cluster<B> {
    fn drop(&mut self) {
        eprint!("{}", self.world.take_trace());
    }
}
