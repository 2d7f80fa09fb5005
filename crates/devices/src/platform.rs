//! How many workers a device can afford, and the ports that they get.

use std::sync::Arc;

use nicless_core::{MAX_WORKERS, Platform, Transport};
use nicless_host::wait::reactor::Reactor;
use rustix::process::{Resource, Uid, geteuid, getrlimit};
use rustix::thread::{SecureComputingMode, sched_getaffinity, secure_computing_mode};

use crate::transports::Opener;

/// Threads that outnumber the processors must not share a lock either: its holder may be preempted.
const LEAST_WORKERS: usize = 8;
/// Each worker may have a connection to each worker of a peer. This many such peers must fit in the limit on descriptors.
const PEERS: u64 = 16;

/// A view of `reactor` for each worker that the device may ever have.
pub(crate) fn port_reactors(reactor: &Reactor) -> Arc<[Arc<Reactor>]> {
    let processors = sched_getaffinity(None).map_or(0, |allowed| allowed.count() as usize);
    (0..processors.clamp(LEAST_WORKERS, MAX_WORKERS)).map(|port| Arc::new(reactor.for_port(port as u8))).collect()
}

pub(crate) struct Process {
    reactors: Arc<[Arc<Reactor>]>,
    open: Opener,
    /// When the device was opened.
    rights: Rights,
}

#[derive(PartialEq)]
struct Rights(Option<SecureComputingMode>, Uid);

impl Rights {
    fn now() -> Self {
        Self(secure_computing_mode().ok(), geteuid())
    }
}

impl Process {
    pub(crate) fn new(reactors: Arc<[Arc<Reactor>]>, open: Opener) -> Self {
        Self { reactors, open, rights: Rights::now() }
    }
}

impl Platform for Process {
    fn most_workers(&self) -> usize {
        // A program that has given up its rights can go on with the first port, but perhaps open no other.
        if Rights::now() != self.rights {
            return 1;
        }
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        match self.reactors[0].lowest_free_descriptor() {
            Ok(in_use) if (in_use as u64) < limit / 4 => {
                ((limit / PEERS).isqrt() as usize).clamp(1, self.reactors.len())
            }
            _ => 1,
        }
    }

    fn open_port(&self, index: usize) -> Box<dyn Transport> {
        (self.open)(Arc::clone(&self.reactors[index]))
    }

    fn wake(&self, port: usize) {
        self.reactors[port].wake();
    }
}
