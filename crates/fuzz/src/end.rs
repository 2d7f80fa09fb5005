//! One end of a connection: a device, a queue pair, and a region between guard bytes.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use nicless_core::*;
use nicless_host::memory::mapping::Mapping;

use crate::script::Bytes;

pub const REGION: u32 = 1 << 20;
pub const QKEY: u32 = 0x1111_1111;
/// The captures start here too.
const FIRST_PSN: u32 = 0x100;
const GUARD: usize = 4096;
const DEPTH: u32 = 64;

pub struct End {
    pub nic: Nic,
    pub qp: QpId,
    pub whole: Sge,
    pd: PdId,
    cq: CqId,
    region: Option<MrId>,
    destination: Option<Destination>,
    /// The requests and receives that have yet to complete.
    open: BTreeSet<u64>,
    posted: u64,
    memory: Mapping,
}

impl End {
    pub fn new(device: Profile, transport: impl Transport + 'static, service: Service) -> Self {
        let mut nic = Nic::new(device, Box::new(transport), std::sync::Arc::new(nicless_core::Machine));
        let context = nic.open_context(EventQueue::new().unwrap());
        let pd = nic.allocate_pd(context).unwrap();
        let cq = nic.create_cq(context, CqOptions { capacity: 2 * DEPTH, ..Default::default() }).unwrap();
        let capacity =
            QpCapacity { max_send_wr: DEPTH, max_recv_wr: DEPTH, max_send_sge: 2, max_recv_sge: 2, max_inline_data: 0 };
        let options =
            QpOptions { service, send_cq: cq, receive_cq: cq, srq: None, capacity, signal_all: true, cookie: 0 };
        let qp = nic.create_qp(pd, options).unwrap();
        let memory = Mapping::private(REGION as usize + 2 * GUARD).unwrap();
        let start = memory.bytes().split_at(GUARD).1.as_ptr();
        // SAFETY: `memory` is dropped after `nic`, and no reference covers it.
        let registration = unsafe { Registration::new(start, REGION as usize, start as u64, ALL) };
        let (region, key) = nic.register(pd, registration.unwrap()).unwrap();
        let (whole, region) = (Sge { address: start as u64, length: REGION, key }, Some(region));
        Self { nic, qp, whole, pd, cq, region, destination: None, open: BTreeSet::new(), posted: 0, memory }
    }

    /// Goes over to memory that a peer may map, and that has no guards.
    pub fn publish_memory(&mut self) {
        let allocation = Allocation::new(REGION as usize).unwrap();
        // SAFETY: no reference covers it.
        let registration = unsafe { Registration::of_allocation(Arc::clone(&allocation), ALL) };
        let (region, key) = self.nic.register(self.pd, registration.unwrap()).unwrap();
        self.whole = Sge { address: allocation.bytes().as_ptr() as u64, length: REGION, key };
        self.region = Some(region);
    }

    pub fn number(&self) -> Qpn {
        self.nic.verbs().qp(self.qp).number()
    }

    pub fn connect(&mut self, address: Address, peer_qp: Qpn) {
        use QpMask as M;
        let (psn, address) = (Psn::new(FIRST_PSN), Address { port: limits::PORT, ..address });
        let attributes = QpAttributes {
            access: Access::REMOTE,
            port: limits::PORT,
            qkey: QKEY,
            path_mtu: Mtu::B1024,
            timeout: 14,
            retry_count: 2,
            rnr_retry: 2,
            min_rnr_timer: 1,
            receive_psn: psn,
            send_psn: psn,
            requester_depth: 4,
            responder_depth: 4,
            address,
            peer_qp,
            ..QpAttributes::default()
        };
        let path = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN;
        let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
        let [init, rtr, rts] = match self.nic.verbs().qp(self.qp).service() {
            Service::Rc => [M::ACCESS_FLAGS, path | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER, retries],
            Service::Uc => [M::ACCESS_FLAGS, path, M::empty()],
            Service::Ud => [M::QKEY, M::empty(), M::empty()],
        };
        for (state, mask) in
            [(QpState::Init, init | M::PKEY_INDEX | M::PORT), (QpState::Rtr, rtr), (QpState::Rts, rts | M::SQ_PSN)]
        {
            self.nic.modify_qp(self.qp, &QpAttributes { state, ..attributes }, mask | M::STATE).unwrap();
        }
        self.destination =
            self.nic.create_ah(self.pd, address).ok().map(|ah| Destination { ah, qp: peer_qp, qkey: QKEY });
    }

    /// Posts a request that ends where both regions do, so that any excess meets a guard.
    pub fn post(&mut self, mut choices: Bytes<'_>, longest: u32, theirs: Sge) {
        let (kind, length) = (choices.u8() % 8, length(&mut choices).min(longest));
        let length = if kind >= 6 { 8 } else { length };
        let at = Remote { address: tail(theirs, length).address, key: theirs.key };
        let operation = match kind {
            0 => Operation::Send { tag: Tag::None },
            1 => Operation::Send { tag: choices.pick(&[Tag::Immediate(1), Tag::Invalidate(theirs.key)]) },
            2 => Operation::Write { to: at, immediate: None },
            3 => Operation::Write { to: at, immediate: Some(2) },
            4 | 5 => Operation::Read { from: at },
            6 => Operation::Atomic { at, atomic: Atomic::FetchAdd { add: 1 } },
            _ => Operation::Atomic { at, atomic: Atomic::CompareSwap { compare: 0, swap: 1 } },
        };
        let (whole, halves) = ([tail(self.whole, length)], halves(tail(self.whole, length)));
        let payload = Payload::Registered(if choices.u8() & 1 == 0 { &whole } else { &halves });
        let flags = SendFlags::from_bits_truncate(choices.u8());
        let request = SendRequest { wr_id: self.posted, operation, flags, payload, destination: self.destination };
        if self.nic.send_batch(self.qp).is_ok_and(|mut batch| batch.push(&request).is_ok()) {
            self.open.insert(self.posted);
        }
        self.posted += 1;
    }

    pub fn post_receive(&mut self, mut choices: Bytes<'_>) {
        if self.nic.post_receive(self.qp, self.posted, &halves(tail(self.whole, length(&mut choices)))).is_ok() {
            self.open.insert(self.posted);
        }
        self.posted += 1;
    }

    pub fn deregister(&mut self) {
        self.region.take().inspect(|&region| self.nic.deregister(region).unwrap());
    }

    pub fn fail(&mut self) {
        let attributes = QpAttributes { state: QpState::Error, ..QpAttributes::default() };
        self.nic.modify_qp(self.qp, &attributes, QpMask::STATE).unwrap();
    }

    pub fn is_sending(&self) -> bool {
        let sends = self.nic.verbs().qp(self.qp).sends();
        sends.head() != sends.tail()
    }

    /// Checks that everything completes exactly once, and that no stray byte was written.
    pub fn finish(&mut self) {
        self.nic.verbs().qp(self.qp).cause().inspect(|cause| crate::expect_plain(&cause.to_string()));
        self.fail();
        self.nic.take_completions(self.cq, usize::MAX, |done| assert!(self.open.remove(&done.wr_id), "{done:?}"));
        assert!(self.open.is_empty(), "{:?} never completed", self.open);
        self.nic.destroy_qp(self.qp).unwrap();
        for start in [0, GUARD + REGION as usize] {
            assert!(self.memory.bytes().get(start, GUARD).unwrap().as_source().to_vec() == [0; GUARD], "a stray write");
        }
    }

    /// Gives the memory's last bytes a value that shows in a guard.
    pub fn colour(&self) {
        self.memory.bytes().split_at(REGION as usize).1.copy_from([0xc0; GUARD][..].into());
    }
}

const ALL: Access = Access::REMOTE.union(Access::LOCAL_WRITE);

/// The choice of a length at which a READ becomes a TID READ.
pub const PAST_A_SEGMENT: u8 = 8;

/// Mostly short, as short inputs run fast; and on either side of the sizes where paths change.
fn length(choices: &mut Bytes<'_>) -> u32 {
    let base = choices.pick(&[0, 0, 0, 1000, 2000, 4000, 16_300, 65_400, (256 + 4) << 10, REGION - 255]);
    base + u32::from(choices.u8())
}

pub fn tail(whole: Sge, length: u32) -> Sge {
    Sge { address: whole.address + u64::from(whole.length - length), length, ..whole }
}

fn halves(whole: Sge) -> [Sge; 2] {
    [Sge { length: whole.length / 3, ..whole }, tail(whole, whole.length - whole.length / 3)]
}
