//! Two programs, each with one region and, unless more are added, one queue pair.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nicless_core::*;
use nicless_roce::engine::{Engine, MAX_QP, TidOptions};
use nicless_roce::wire::tid::Generation;
use nicless_roce::wire::{Body, Header, Marks, gid_of};

use crate::network::{Network, Simulated, Weather, encode};
use crate::random::Random;

pub const QKEY: u32 = 0x1111;
/// So large that the allocator maps it afresh, and only the pages that are used cost time.
const MEMORY: usize = 64 << 20;
const DEPTH: u32 = 512;

/// What is plugged in at the two ends.
#[derive(Clone, Copy)]
pub struct Devices {
    /// `None` turns TID READ off.
    pub flows: [Option<u8>; 2],
    pub link_mtu: u32,
}

impl Default for Devices {
    fn default() -> Self {
        Self { flows: [Some(4); 2], link_mtu: 65_536 }
    }
}

pub struct Host {
    pub nic: Nic,
    pub qp: QpId,
    pub number: Qpn,
    pub sent: Vec<Completion>,
    pub received: Vec<Completion>,
    pd: PdId,
    cqs: [CqId; 2],
    destination: Option<Destination>,
    memory: Vec<u64>,
    used: u64,
    key: u32,
    options: QpOptions,
}

impl Host {
    fn new(
        side: usize,
        network: &Arc<Mutex<Network>>,
        service: Service,
        receive_buffer: usize,
        devices: Devices,
    ) -> Self {
        let gid = gid_of(network.lock().unwrap().addresses[side]);
        let device = Profile {
            name: "simulated",
            guid: 1,
            protocol: Protocol::InfiniBand,
            link_layer: LinkLayer::Ethernet,
            capabilities: Capabilities::all(),
            lid: 0,
            gids: vec![GidEntry { gid, kind: GidKind::RoceV2, interface_index: 0 }],
            active_mtu: Mtu::B4096,
            port_active: true,
            max_qp: MAX_QP,
        };
        let mut engine = Engine::new(1 + side as u8, receive_buffer);
        if let Some(flows) = devices.flows[side] {
            // About to wrap.
            let first_generation = Generation::new(u32::MAX - 2);
            engine = engine.with_tid(TidOptions { flows, link_mtu: devices.link_mtu, first_generation });
        }
        let mut nic = Nic::new(
            device,
            Box::new(Simulated { engine, side, network: Arc::clone(network) }),
            Arc::new(nicless_core::Machine),
        );
        let context = nic.open_context(EventQueue::new().unwrap());
        let pd = nic.allocate_pd(context).unwrap();
        let cqs =
            [(); 2].map(|()| nic.create_cq(context, CqOptions { capacity: DEPTH, ..Default::default() }).unwrap());
        let capacity = QpCapacity { max_send_wr: DEPTH, max_recv_wr: DEPTH, max_send_sge: 32, ..Default::default() };
        let [send_cq, receive_cq] = cqs;
        let options = QpOptions { service, send_cq, receive_cq, srq: None, capacity, signal_all: true, cookie: 0 };
        let qp = nic.create_qp(pd, options).unwrap();
        let mut memory = vec![0; MEMORY / 8];
        let (start, access) = (memory.as_mut_ptr().cast::<u8>(), Access::LOCAL_WRITE | Access::REMOTE);
        // SAFETY: the memory outlives `nic`, and is borrowed only between calls to it, on one thread.
        let registration = unsafe { Registration::new(start, MEMORY, start.addr() as u64, access) };
        let (_, key) = nic.register(pd, registration.unwrap()).unwrap();
        let number = nic.query_qp(qp).unwrap().number();
        Self {
            nic,
            qp,
            number,
            sent: vec![],
            received: vec![],
            pd,
            cqs,
            destination: None,
            memory,
            used: 0,
            key,
            options,
        }
    }

    /// Makes a new queue pair the one that is used.
    fn add_qp(&mut self) {
        self.qp = self.nic.create_qp(self.pd, self.options).unwrap();
        self.number = self.nic.query_qp(self.qp).unwrap().number();
    }

    /// A region of its own over `sge`, and the same bytes under its key.
    pub fn register_again(&mut self, sge: Sge) -> (MrId, Sge) {
        let (start, access) = (self.memory.as_mut_ptr().cast::<u8>(), Access::LOCAL_WRITE | Access::REMOTE);
        // SAFETY: as for the first region, which holds all of this one.
        let registration = unsafe {
            Registration::new(start.with_addr(sge.address as usize), sge.length as usize, sge.address, access)
        };
        let (region, key) = self.nic.register(self.pd, registration.unwrap()).unwrap();
        (region, Sge { key, ..sge })
    }

    fn connect(&mut self, mut attributes: QpAttributes) {
        use QpMask as M;
        let service = self.nic.query_qp(self.qp).unwrap().service();
        let path = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
        let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
        let [init, rtr, rts] = match service {
            Service::Rc => [M::ACCESS_FLAGS, path | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER, retries],
            Service::Uc => [M::ACCESS_FLAGS, path, M::empty()],
            Service::Ud => [M::QKEY, M::empty(), M::empty()],
        };
        let steps =
            [(QpState::Init, init | M::PKEY_INDEX | M::PORT), (QpState::Rtr, rtr), (QpState::Rts, rts | M::SQ_PSN)];
        let stays_in_rtr = attributes.state == QpState::Rtr;
        for (state, mask) in steps.into_iter().take(if stays_in_rtr { 2 } else { 3 }) {
            attributes.state = state;
            self.nic.modify_qp(self.qp, &attributes, mask | M::STATE).unwrap();
        }
        let ah = self.nic.create_ah(self.pd, attributes.address).unwrap();
        self.destination = Some(Destination { ah, qp: attributes.peer_qp, qkey: QKEY });
    }

    /// Fresh registered memory with these contents, and a zero word on either side.
    pub fn store(&mut self, bytes: &[u8]) -> Sge {
        self.store_at(self.used + 8, bytes)
    }

    /// The same, `skew` bytes into a page.
    pub fn store_in_pages(&mut self, skew: u64, bytes: &[u8]) -> Sge {
        let start = self.memory.as_ptr().addr() as u64;
        self.store_at((start + self.used + 8).next_multiple_of(4096) + skew - start, bytes)
    }

    fn store_at(&mut self, offset: u64, bytes: &[u8]) -> Sge {
        self.used = (offset + bytes.len() as u64).next_multiple_of(8) + 8;
        zerocopy::IntoBytes::as_mut_bytes(&mut self.memory[..])[offset as usize..][..bytes.len()]
            .copy_from_slice(bytes);
        Sge { address: self.memory.as_ptr().addr() as u64 + offset, length: bytes.len() as u32, key: self.key }
    }

    pub fn blank(&mut self, length: u32) -> Sge {
        self.store(&vec![0; length as usize])
    }

    pub fn clear(&mut self, sge: Sge) {
        let offset = sge.address as usize - self.memory.as_ptr().addr();
        zerocopy::IntoBytes::as_mut_bytes(&mut self.memory[..])[offset..][..sge.length as usize].fill(0);
    }

    /// What is in memory from [`Self::store`], whose neighbours must be untouched.
    pub fn load(&self, sge: Sge) -> &[u8] {
        let offset = sge.address as usize - self.memory.as_ptr().addr();
        let all = &zerocopy::IntoBytes::as_bytes(&self.memory[..])[offset - 8..][..sge.length as usize + 16];
        assert_eq!([all.first_chunk(), all.last_chunk()], [Some(&[0; 8]); 2], "a stray write");
        &all[8..all.len() - 8]
    }

    /// Posts `local` as two pieces, so that packets straddle them.
    pub fn post(&mut self, wr_id: u64, operation: Operation, local: Sge) {
        let head = Sge { length: local.length / 3, ..local };
        let tail = Sge { address: local.address + u64::from(head.length), length: local.length - head.length, ..local };
        self.post_list(wr_id, operation, &[head, tail]);
    }

    pub fn post_list(&mut self, wr_id: u64, operation: Operation, list: &[Sge]) {
        let (payload, destination) = (Payload::Registered(list), self.destination);
        let request = SendRequest { wr_id, operation, flags: SendFlags::empty(), payload, destination };
        self.nic.send_batch(self.qp).unwrap().push(&request).unwrap();
    }

    pub fn post_receive(&mut self, wr_id: u64, into: Sge) {
        self.nic.post_receive(self.qp, wr_id, &[into]).unwrap();
    }

    pub fn poll(&mut self) {
        self.nic.progress(Caller::Poller);
        self.nic.take_completions(self.cqs[0], usize::MAX, |completion| self.sent.push(completion));
        self.nic.take_completions(self.cqs[1], usize::MAX, |completion| self.received.push(completion));
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.nic.verbs().counters().by_name().find(|counter| counter.0 == name).map_or(0, |counter| counter.1)
    }

    pub fn cause(&self) -> String {
        self.nic.query_qp(self.qp).unwrap().cause().map(Fault::to_string).unwrap_or_default()
    }
}

pub fn remote(sge: Sge) -> Remote {
    Remote { address: sge.address, key: sge.key }
}

/// Attributes that both ends can share, with PSNs about to wrap.
pub fn attributes() -> QpAttributes {
    let psn = Psn::new(0x00ff_fffe);
    QpAttributes {
        access: Access::REMOTE,
        port: limits::PORT,
        qkey: QKEY,
        path_mtu: Mtu::B1024,
        timeout: 14,
        retry_count: 7,
        rnr_retry: QpAttributes::RNR_RETRY_FOR_EVER,
        min_rnr_timer: 12,
        receive_psn: psn,
        send_psn: psn,
        requester_depth: 4,
        responder_depth: 4,
        ..QpAttributes::default()
    }
}

pub struct Pair {
    pub hosts: [Host; 2],
    network: Arc<Mutex<Network>>,
}

impl Pair {
    /// The sizes of socket, of which the seed picks one.
    pub const SOCKETS: [usize; 3] = [20_000, 425_984, 8 << 20];

    pub fn new(seed: u64, weather: Weather, service: Service, attributes: [QpAttributes; 2]) -> Self {
        Self::with(seed, weather, service, attributes, Devices::default())
    }

    pub fn with(
        seed: u64,
        weather: Weather,
        service: Service,
        attributes: [QpAttributes; 2],
        devices: Devices,
    ) -> Self {
        let network = Arc::new(Mutex::new(Network::new(seed, weather)));
        let receive_buffer = Random::new(seed).pick(&Self::SOCKETS);
        let hosts = [0, 1].map(|side| Host::new(side, &network, service, receive_buffer, devices));
        let mut pair = Self { hosts, network };
        pair.connect(attributes);
        pair
    }

    /// Connects two new queue pairs, which the hosts use from now on.
    pub fn add_connection(&mut self, attributes: [QpAttributes; 2]) -> QpId {
        self.hosts.iter_mut().for_each(Host::add_qp);
        self.connect(attributes);
        self.hosts[0].qp
    }

    fn connect(&mut self, attributes: [QpAttributes; 2]) {
        let hosts = &mut self.hosts;
        for side in [0, 1] {
            let gid = hosts[1 - side].nic.verbs().profile().gids[0].gid;
            let route = Some(GlobalRoute { gid, ..GlobalRoute::default() });
            let address = Address { route, port: limits::PORT, ..Address::default() };
            hosts[side].connect(QpAttributes { address, peer_qp: hosts[1 - side].number, ..attributes[side] });
        }
    }

    /// An RC pair on a perfect network, whose first host has the attributes that `change` leaves.
    pub fn calm(change: impl FnOnce(&mut QpAttributes)) -> Self {
        nicless_host::report::log::set_level(nicless_host::report::log::Level::Off);
        let mut both = [attributes(); 2];
        change(&mut both[0]);
        Self::new(1, Weather::default(), Service::Rc, both)
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    /// Returns whether `done` came true within `span` of virtual time.
    pub fn run_until(&mut self, span: Duration, done: impl Fn(&[Host; 2]) -> bool) -> bool {
        let limit = self.network().now + span;
        while !done(&self.hosts) && self.network().now < limit {
            self.network().jump(limit);
            self.hosts.iter_mut().for_each(Host::poll);
        }
        done(&self.hosts)
    }

    pub fn run_for(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Runs until the first host has `count` send completions, and returns the status of the last.
    pub fn finish(&mut self, count: usize) -> Status {
        assert!(self.run_until(Duration::from_secs(60), |hosts| hosts[0].sent.len() >= count), "nothing completes");
        self.hosts[0].sent[count - 1].status
    }

    /// The header of an RC packet for the second host, `packets` after the first PSN.
    pub fn header(&self, packets: u32, body: Body) -> Header {
        let (destination, psn) = (self.hosts[1].number, attributes().send_psn + packets);
        Header { service: Service::Rc, destination, psn, marks: Marks::PLAIN, body }
    }

    /// Sends a packet to the second host in the first one's name, and returns the answers.
    pub fn inject(&mut self, header: Header, payload: &[u8]) -> Vec<Header> {
        let (path, before) = (self.network.lock().map(|network| (network.path_to(1), network.sent.len()))).unwrap();
        self.network().carry(path, encode(&header, payload), |_| ());
        self.run_for(Duration::from_millis(1));
        self.network().sent[before..].to_vec()
    }
}
