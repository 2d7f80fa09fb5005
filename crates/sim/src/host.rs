//! One program and its device: a domain, two completion queues, memory, and what has completed.
#![allow(unsafe_code)]

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use nicless_core::*;

use crate::device::Device;
use crate::memory::Memory;
use crate::world::World;

/// Of each queue, unless [`Host::create_qp_with`] says otherwise.
pub const DEPTH: u32 = 512;
pub const QKEY: u32 = 0x1111_1111;

/// The methods panic where the device refuses. To see a refusal, go through [`Self::device`].
pub struct Host {
    // Dropped before `memory`.
    device: Device,
    memory: Memory,
    pub index: usize,
    /// Where the connection manager finds it.
    pub address: IpAddr,
    pub context: ContextId,
    pub pd: PdId,
    pub send_cq: CqId,
    pub receive_cq: CqId,
    /// What [`Self::poll`] has taken, oldest first.
    pub sent: Vec<Completion>,
    pub received: Vec<Completion>,
    pub cm_events: Vec<CmEvent>,
    /// As after SIGSTOP: the cluster does not run it. See [`crate::Cluster::set_paused`].
    pub(crate) is_paused: bool,
    pub(crate) channel: Arc<CmChannel>,
    world: World,
}

impl Host {
    pub fn new(world: &World, index: usize, address: IpAddr, profile: Profile, transport: Box<dyn Transport>) -> Self {
        let device = Device::new(profile, transport, world.environment());
        let context = device.control().open_context(Arc::default());
        let pd = device.control().allocate_pd(context).unwrap();
        let create_cq = || device.control().create_cq(context, CqOptions { capacity: DEPTH, ..Default::default() });
        let (send_cq, receive_cq) = (create_cq().unwrap(), create_cq().unwrap());
        // SAFETY: both fields are private, and `device` is declared first.
        let memory = unsafe { Memory::new(&device, pd) };
        let ((sent, received, cm_events), channel, world) = (Default::default(), Arc::default(), world.clone());
        let is_paused = false;
        Self {
            device,
            memory,
            index,
            address,
            context,
            pd,
            send_cq,
            receive_cq,
            sent,
            received,
            cm_events,
            is_paused,
            channel,
            world,
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A region of its own over `buffer`, and the same bytes under that region's key.
    pub fn register_again(&self, buffer: Sge) -> (MrId, Sge) {
        // SAFETY: both fields are private, and `device` is declared first.
        unsafe { self.memory.register_again(&self.device, self.pd, buffer) }
    }

    /// Every request is signalled.
    pub fn create_qp(&self, service: Service) -> QpId {
        self.create_qp_with(service, |_| ())
    }

    pub fn create_qp_with(&self, service: Service, change: impl FnOnce(&mut QpOptions)) -> QpId {
        let capacity =
            QpCapacity { max_send_wr: DEPTH, max_recv_wr: DEPTH, max_send_sge: 2, max_recv_sge: 2, max_inline_data: 0 };
        let Self { send_cq, receive_cq, .. } = *self;
        let mut options = QpOptions { service, send_cq, receive_cq, srq: None, capacity, signal_all: true, cookie: 0 };
        change(&mut options);
        self.device.control().create_qp(self.pd, options).unwrap()
    }

    pub fn inspect<T>(&self, qp: QpId, look: impl FnOnce(&Qp) -> T) -> T {
        look(self.device.worker().verbs().qp(qp))
    }

    pub fn number(&self, qp: QpId) -> Qpn {
        self.inspect(qp, Qp::number)
    }

    /// Why the queue pair has failed, if it has.
    pub fn cause(&self, qp: QpId) -> Option<Fault> {
        self.inspect(qp, |qp| qp.cause().cloned())
    }

    /// By the name that users see.
    pub fn counter(&self, name: &str) -> u64 {
        let worker = self.device.worker();
        worker.verbs().counters().by_name().find(|counter| counter.0 == name).map_or(0, |counter| counter.1)
    }

    /// What a peer's queue pair or address handle needs to reach this host.
    pub fn path(&self) -> Address {
        let worker = self.device.worker();
        let profile = worker.verbs().profile();
        let route = GlobalRoute { gid: profile.gids[0].gid, ..GlobalRoute::default() };
        let route = (profile.link_layer == LinkLayer::Ethernet).then_some(route);
        Address { route, lid: profile.lid, port: limits::PORT, ..Address::default() }
    }

    /// Takes a new queue pair to RTS without the connection manager; only to RTR, if `attributes.state` says so.
    pub fn make_ready(&self, qp: QpId, attributes: QpAttributes) {
        use QpMask as M;
        let path = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
        let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
        let [init, rtr, rts] = match self.inspect(qp, Qp::service) {
            Service::Rc => [M::ACCESS_FLAGS, path | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER, retries],
            Service::Uc => [M::ACCESS_FLAGS, path, M::empty()],
            Service::Ud => [M::QKEY, M::empty(), M::empty()],
        };
        let steps =
            [(QpState::Init, init | M::PKEY_INDEX | M::PORT), (QpState::Rtr, rtr), (QpState::Rts, rts | M::SQ_PSN)];
        for (state, mask) in steps.into_iter().take(if attributes.state == QpState::Rtr { 2 } else { 3 }) {
            self.device.worker().modify_qp(qp, &QpAttributes { state, ..attributes }, mask | M::STATE).unwrap();
        }
    }

    pub fn post(&self, qp: QpId, wr_id: u64, operation: Operation, list: &[Sge]) {
        let (flags, payload) = (SendFlags::empty(), Payload::Registered(list));
        self.try_post(qp, &SendRequest { wr_id, operation, flags, payload, destination: None }).unwrap();
    }

    pub fn try_post(&self, qp: QpId, request: &SendRequest<'_>) -> Result<(), Refusal> {
        self.world.trace(self.index, format_args!("posts {} {:?}", request.wr_id, request.operation));
        self.device.worker().post_sends(qp, |poster| poster.push(*request))
    }

    pub fn post_receive(&self, qp: QpId, wr_id: u64, list: &[Sge]) {
        self.device.worker().post_receive(qp, wr_id, list).unwrap();
    }

    /// Runs the transport once, and takes all completions and connection events. Returns whether it had work.
    pub fn poll(&mut self, caller: Caller) -> bool {
        let worked = self.device.worker().progress(caller);
        for (cq, list) in [(self.send_cq, &mut self.sent), (self.receive_cq, &mut self.received)] {
            self.device.worker().take_completions(cq, usize::MAX, |completion| {
                self.world.trace(self.index, format_args!("{completion:?}"));
                list.push(completion);
            });
        }
        while let Some(mut event) = self.channel.pop() {
            self.device.connections().note_taken(&mut event);
            self.world.trace(self.index, format_args!("{:?}, status {}", event.kind, event.status));
            self.cm_events.push(event);
        }
        worked
    }
}

impl Deref for Host {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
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
