//! shm in the simulator: the real engine and real shared memory, on a simulated kernel.
//!
//! shm loses and repeats nothing, so the world's conditions mean other things here. Late messages are
//! late wake-ups, `loss` is that of `process_vm_readv`, and `back_pressure` makes sockets small and memfds scarce.

mod kernel;
mod socket;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

pub use kernel::{Circumstances, Kernel};
use nicless_core::{Caller, Profile, Transport};
use nicless_shm::{Config, CopyMode, Fabric};
use rustix::io::Errno;

use crate::{Backend, Host, Random, World};

/// How soon the progress thread notices that a program has stopped polling.
const TICK: Duration = Duration::from_millis(1);

/// Each host is a process of one machine, in the default fabric.
pub struct Shm {
    pub kernel: Kernel,
    /// That of the devices still to be created.
    pub copy: CopyMode,
    world: World,
    random: Random,
}

impl Backend for Shm {
    fn new(world: &World) -> Self {
        Self { kernel: Kernel::new(world), copy: CopyMode::Auto, world: world.clone(), random: world.fork_random() }
    }

    fn create_device(&mut self, index: usize) -> (Profile, Box<dyn Transport>) {
        let (conditions, random) = (self.world.conditions(), &mut self.random);
        self.kernel.change(index, |its| {
            its.refused_pulls = (2 * conditions.loss, random.pick(&[Errno::FAULT, Errno::FAULT, Errno::PERM]));
            its.has_memfds = !random.percent(conditions.back_pressure);
            if random.percent(3 * conditions.back_pressure) {
                its.socket_room = random.pick(&[1, 2, 5]);
            }
        });
        // The progress thread starts, and looks once before it sleeps.
        self.world.wake_by(index, self.world.now() + TICK);
        let config = Config::new(Fabric::default(), self.copy, None);
        (nicless_shm::describe(), Box::new(nicless_shm::Shm::with_os(&config, self.kernel.os(index))))
    }

    fn address(&self, index: usize) -> IpAddr {
        Ipv4Addr::new(127, 0, 0, 1 + index as u8).into()
    }

    fn run(&mut self, host: &mut Host, caller: Caller) -> bool {
        if caller == Caller::Poller {
            // The thread may have seen the polling, and then traffic does not wake it.
            if self.random.percent(30) {
                host.device().worker().watch(false);
                self.world.wake_by(host.index, self.world.now() + TICK);
            }
            return host.poll(caller);
        }
        let worked = self.step(host);
        // It may lose its processor before it can go on.
        let is_preempted = worked && self.random.percent(40);
        if is_preempted {
            self.world.send_reliably(host.index);
        }
        worked && !is_preempted
    }
}

impl Shm {
    /// One turn of the progress thread. Returns false once it may sleep.
    fn step(&self, host: &mut Host) -> bool {
        let ready = self.kernel.ready(host.index);
        ready.iter().for_each(|&token| host.device().worker().descriptor_ready(0, token));
        let worked = host.poll(Caller::Thread);
        host.device().worker().watch(!worked);
        worked || host.poll(Caller::Thread) || !ready.is_empty()
    }

    /// For a host outside a cluster: lets `span` pass, and then runs it until it has nothing to do.
    ///
    /// # Panics
    /// If that is never.
    pub fn attend(&self, host: &mut Host, span: Duration) {
        let end = self.world.now() + span;
        while self.world.next_event(end).is_some() {}
        assert!((0..10_000).any(|_| !self.step(host)), "it never runs out of work");
    }
}

impl crate::Cluster<Shm> {
    /// As SIGKILL does: the host's sockets close, and none of its code runs again.
    pub fn kill(&mut self, host: usize) {
        self.set_paused(host, true);
        self.backend.kernel.kill(host);
    }
}
