//! Two hosts of the simulator with connected queue pairs, into whose dialogue a test can put packets.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;
use std::time::Duration;

use nicless_core::*;
use nicless_roce::wire::{Body, Header, Marks, Path};
use nicless_sim::roce::{Network, Roce};
use nicless_sim::{Backend, Cluster, Conditions, Host, QKEY, World, attributes, split};

/// What is plugged in at the two ends.
#[derive(Clone, Copy)]
pub struct Devices {
    /// `None` turns TID READ off.
    pub flows: [Option<u8>; 2],
    pub link_mtu: u32,
    /// `None` leaves it to the seed.
    pub receive_buffer: Option<usize>,
}

impl Default for Devices {
    fn default() -> Self {
        Self { flows: [Some(4); 2], link_mtu: 65_536, receive_buffer: None }
    }
}

pub struct Pair {
    cluster: Cluster<Roce>,
    service: Service,
    /// The queue pairs that are in use.
    pub qps: [QpId; 2],
}

impl Pair {
    pub fn new(seed: u64, conditions: Conditions, service: Service, attributes: [QpAttributes; 2]) -> Self {
        Self::with(seed, conditions, service, attributes, Devices::default())
    }

    pub fn with(
        seed: u64,
        conditions: Conditions,
        service: Service,
        attributes: [QpAttributes; 2],
        devices: Devices,
    ) -> Self {
        let world = World::new(seed, conditions);
        let backend = Roce::new(&world);
        let mut network = backend.network();
        network.link_mtu = devices.link_mtu;
        network.receive_buffer = devices.receive_buffer.unwrap_or(network.receive_buffer);
        (0..2).for_each(|side| network.machine(side).flows = devices.flows[side]);
        drop(network);
        let cluster = Cluster::with_backend(backend, world, 2);
        let qps = connect(&cluster, service, attributes);
        Self { cluster, service, qps }
    }

    /// On a perfect network, with large sockets.
    pub fn calm_with(service: Service, attributes: [QpAttributes; 2], devices: Devices) -> Self {
        let devices = Devices { receive_buffer: devices.receive_buffer.or(Some(8 << 20)), ..devices };
        Self::with(1, Conditions::default(), service, attributes, devices)
    }

    pub fn of(service: Service) -> Self {
        Self::calm_with(service, [attributes(); 2], Devices::default())
    }

    /// An RC pair whose first host has the attributes that `change` leaves.
    pub fn calm(change: impl FnOnce(&mut QpAttributes)) -> Self {
        let mut both = [attributes(); 2];
        change(&mut both[0]);
        Self::calm_with(Service::Rc, both, Devices::default())
    }

    /// Connects two new queue pairs, which are used from now on, and returns the first host's.
    pub fn add_connection(&mut self, attributes: [QpAttributes; 2]) -> QpId {
        self.qps = connect(&self.cluster, self.service, attributes);
        self.qps[0]
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.backend.network()
    }

    pub fn both(&self) -> [&Host; 2] {
        [&self.hosts[0], &self.hosts[1]]
    }

    pub fn number(&self, side: usize) -> Qpn {
        self.hosts[side].number(self.qps[side])
    }

    pub fn cause(&self, side: usize) -> String {
        self.hosts[side].cause(self.qps[side]).map(|fault| fault.to_string()).unwrap_or_default()
    }

    pub fn busy_flows(&self) -> u32 {
        self.network().machine(0).busy_flows
    }

    pub fn path_to(&self, side: usize) -> Path {
        self.network().path(1 - side, side)
    }

    /// Posts `local` as two pieces, so that packets straddle them.
    pub fn post(&self, side: usize, wr_id: u64, operation: Operation, local: Sge) {
        let peer = || Destination { address: self.hosts[1 - side].path(), qp: self.number(1 - side), qkey: QKEY };
        let (list, destination) = (split(local), (self.service == Service::Ud).then(peer));
        let (flags, payload) = (SendFlags::empty(), Payload::Registered(&list));
        self.hosts[side]
            .try_post(self.qps[side], &SendRequest { wr_id, operation, flags, payload, destination })
            .unwrap();
    }

    pub fn post_receive(&self, side: usize, wr_id: u64, into: Sge) {
        self.hosts[side].post_receive(self.qps[side], wr_id, &[into]);
    }

    /// Runs until the first host has `count` send completions, and returns the status of the last.
    pub fn finish(&mut self, count: usize) -> Status {
        assert!(self.run_until(Duration::from_secs(60), |hosts| hosts[0].sent.len() >= count), "nothing completes");
        self.hosts[0].sent[count - 1].status
    }

    /// The header of an RC packet for the second host, `packets` after the first PSN.
    pub fn header(&self, packets: u32, body: Body) -> Header {
        let (destination, psn) = (self.number(1), attributes().send_psn + packets);
        Header { service: Service::Rc, destination, psn, marks: Marks::PLAIN, body }
    }

    /// Sends a packet to the second host in the first one's name, and returns the answers.
    pub fn inject(&mut self, header: Header, payload: &[u8]) -> Vec<Header> {
        let (path, before) = (self.path_to(1), self.network().sent.len());
        self.network().carry(path, header.to_packet(payload));
        self.run_for(Duration::from_millis(1));
        self.network().sent[before..].to_vec()
    }
}

fn connect(cluster: &Cluster<Roce>, service: Service, attributes: [QpAttributes; 2]) -> [QpId; 2] {
    let qps = [0, 1].map(|side| cluster.hosts[side].create_qp_with(service, |qp| qp.capacity.max_send_sge = 32));
    cluster.join([(0, qps[0]), (1, qps[1])], attributes);
    qps
}

impl Deref for Pair {
    type Target = Cluster<Roce>;

    fn deref(&self) -> &Cluster<Roce> {
        &self.cluster
    }
}

impl DerefMut for Pair {
    fn deref_mut(&mut self) -> &mut Cluster<Roce> {
        &mut self.cluster
    }
}
