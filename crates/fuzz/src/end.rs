//! One end of a connection: a device, a queue pair, and a region between guard bytes.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use nicless_core::*;
use nicless_sim::{Host, QKEY, attributes, split};

use crate::script::Bytes;

pub const REGION: u32 = 1 << 20;
/// The captures start here too.
const FIRST_PSN: u32 = 0x100;
const GUARD: u32 = 4096;

pub struct End {
    pub host: Host,
    pub qp: QpId,
    pub whole: Sge,
    /// The first region, with its guards.
    guarded: Sge,
    region: Option<MrId>,
    destination: Option<Destination>,
    /// The requests and receives that have yet to complete.
    open: BTreeSet<u64>,
    posted: u64,
}

impl End {
    pub fn of(host: Host, service: Service) -> Self {
        let qp = host.create_qp_with(service, |options| {
            (options.capacity.max_send_wr, options.capacity.max_recv_wr) = (64, 64);
        });
        let guarded = host.blank_in_pages(0, REGION + 2 * GUARD);
        let (region, whole) = host.register_again(Sge { length: REGION, ..tail(guarded, REGION + GUARD) });
        // Its key would open the guards.
        host.device().control().deregister(host.region).unwrap();
        Self { host, qp, whole, guarded, region: Some(region), destination: None, open: BTreeSet::new(), posted: 0 }
    }

    /// Goes over to memory that a peer may map, and that has no guards.
    pub fn publish_memory(&mut self) {
        let allocation = Allocation::new(REGION as usize).unwrap();
        // SAFETY: no reference covers it.
        let registration =
            unsafe { Registration::of_allocation(Arc::clone(&allocation), Access::REMOTE | Access::LOCAL_WRITE) };
        let (region, key) = self.host.device().control().register(self.host.pd, registration.unwrap()).unwrap();
        self.whole = Sge { address: allocation.bytes().as_ptr() as u64, length: REGION, key };
        self.region = Some(region);
    }

    pub fn number(&self) -> Qpn {
        self.host.number(self.qp)
    }

    pub fn connect(&mut self, address: Address, peer_qp: Qpn) {
        let (psn, address) = (Psn::new(FIRST_PSN), Address { port: limits::PORT, ..address });
        let hasty = QpAttributes { retry_count: 2, rnr_retry: 2, min_rnr_timer: 1, ..attributes() };
        self.host.make_ready(self.qp, QpAttributes { receive_psn: psn, send_psn: psn, address, peer_qp, ..hasty });
        let handle = self.host.device().control().create_ah(self.host.pd, address);
        self.destination = handle.ok().map(|_| Destination { address, qp: peer_qp, qkey: QKEY });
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
        let (whole, halves) = ([tail(self.whole, length)], split(tail(self.whole, length)));
        let payload = Payload::Registered(if choices.u8() & 1 == 0 { &whole } else { &halves });
        let flags = SendFlags::from_bits_truncate(choices.u8());
        let request = SendRequest { wr_id: self.posted, operation, flags, payload, destination: self.destination };
        if self.host.try_post(self.qp, &request).is_ok() {
            self.open.insert(self.posted);
        }
        self.posted += 1;
    }

    pub fn post_receive(&mut self, mut choices: Bytes<'_>) {
        let list = split(tail(self.whole, length(&mut choices)));
        if self.host.device().worker().post_receive(self.qp, self.posted, &list).is_ok() {
            self.open.insert(self.posted);
        }
        self.posted += 1;
    }

    pub fn deregister(&mut self) {
        self.region.take().inspect(|&region| self.host.device().control().deregister(region).unwrap());
    }

    pub fn fail(&mut self) {
        let attributes = QpAttributes { state: QpState::Error, ..QpAttributes::default() };
        self.host.device().worker().modify_qp(self.qp, &attributes, QpMask::STATE).unwrap();
    }

    pub fn is_sending(&self) -> bool {
        self.host.inspect(self.qp, |qp| qp.sends().head() != qp.sends().tail())
    }

    /// Checks that everything completes exactly once, and that no stray byte was written.
    pub fn finish(&mut self) {
        self.host.cause(self.qp).inspect(|cause| crate::expect_plain(&cause.to_string()));
        self.fail();
        self.host.poll(Caller::Poller);
        let mut completions = self.host.sent.iter().chain(&self.host.received);
        assert_eq!(completions.find(|done| !self.open.remove(&done.wr_id)), None);
        assert!(self.open.is_empty(), "{:?} never completed", self.open);
        self.host.device().control().destroy_qp(self.qp).unwrap();
        for guard in [Sge { length: GUARD, ..self.guarded }, tail(self.guarded, GUARD)] {
            assert!(self.host.bytes(guard).as_source().to_vec() == [0; GUARD as usize], "a stray write");
        }
    }

    /// Gives the memory's last bytes a value that shows in a guard.
    pub fn colour(&self) {
        self.host.fill(tail(self.guarded, 2 * GUARD), &[0xc0; GUARD as usize]);
    }
}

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
