//! The `roce` transport in the simulator: the real [`Port`](nicless_roce::port::Port), with its engine and
//! its connection manager, on simulated UDP sockets.

mod network;
mod sockets;
mod transport;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use network::{FIRST_FLOW_PORT, Machine, Network};
use nicless_core::{GidEntry, GidKind, Mtu, Profile, Transport};
use nicless_roce::wire::{MOST_OVERHEAD, gid_of};

use crate::{Backend, World};

#[derive(Clone)]
pub struct Roce(Arc<Mutex<Network>>);

impl Roce {
    /// The result must be dropped before a device runs.
    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Roce {
    const CAN_GIVE_UP: bool = true;

    fn new(world: &World) -> Self {
        Self(Arc::new(Mutex::new(Network::new(world))))
    }

    fn create_device(&mut self, index: usize) -> (Profile, Box<dyn Transport>) {
        let (address, link_mtu) = (self.address(index), self.network().link_mtu);
        let gids = vec![GidEntry { gid: gid_of(address), kind: GidKind::RoceV2, interface_index: 0 }];
        let mtu = Mtu::ALL.into_iter().rfind(|mtu| mtu.bytes() + MOST_OVERHEAD <= link_mtu).unwrap_or(Mtu::B256);
        let profile = nicless_roce::describe(1 + index as u64, gids, mtu);
        let transport = transport::Simulated::new(self, index, profile.guid);
        (profile, Box::new(transport))
    }

    fn address(&self, index: usize) -> IpAddr {
        self.network().machine(index).address
    }
}
