//! A real device against a peer that the test plays: another version, or one that writes nonsense.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nicless_blockq::{Consumer, Producer};
use nicless_core::Counter;
use nicless_core::*;
use nicless_host::report::log::{self, Level};
use nicless_host::wait::reactor::Reactor;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use crate::engine::Port;
use crate::engine::link::Link;
use crate::engine::pair::LinkPair;
use crate::engine::token::Token;
use crate::io::sockets::{self, Listener, Name};
use crate::wire::control::Message;
use crate::wire::fabric::{LID, Slot, index_of};
use crate::wire::records::{Request, Response};
use crate::{CopyMode, Shm};

const GUARD: usize = 4096;
const REGION: usize = 128 << 10;

/// One RC queue pair, whose peer is the first of the slot that the test holds.
struct Victim {
    nic: Nic,
    reactor: Arc<Reactor>,
    /// The test's own place in the fabric.
    port: Port,
    listener: Option<Listener>,
    pd: PdId,
    cq: CqId,
    qp: QpId,
    memory: Arc<Allocation>,
    whole: Sge,
}

impl Victim {
    fn new() -> Self {
        static FABRICS: AtomicU32 = AtomicU32::new(0);
        log::set_level(Level::Off);
        let fabric =
            format!("test-{}-{}", std::process::id(), FABRICS.fetch_add(1, Ordering::Relaxed)).parse().unwrap();
        let port = Port {
            fabric,
            copy: CopyMode::Auto,
            witness: None,
            copier: Arc::new(crate::io::copier::Copier::new()),
            reactor: Arc::new(Reactor::new().unwrap()),
            slot: Slot(1),
            watching: false,
        };
        let mut listener = Listener::new(&port.fabric, sockets::claim(&port.fabric, Name::Process(port.slot)).unwrap());
        listener.open(&port.reactor, Token::Listener(0)).unwrap();

        let reactor = Arc::new(Reactor::new().unwrap());
        let mut nic = Nic::new(
            crate::describe(),
            Box::new(Shm::new(port.fabric.clone(), CopyMode::Auto, reactor.clone())),
            Arc::new(nicless_core::Machine),
        );
        let context = nic.open_context(EventQueue::new().unwrap());
        let pd = nic.allocate_pd(context).unwrap();
        let cq = nic.create_cq(context, CqOptions { capacity: 64, ..CqOptions::default() }).unwrap();
        let capacity =
            QpCapacity { max_send_wr: 8, max_recv_wr: 8, max_send_sge: 1, max_recv_sge: 1, ..QpCapacity::default() };
        let options = QpOptions {
            service: Service::Rc,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            capacity,
            signal_all: true,
            cookie: 0,
        };
        let qp = nic.create_qp(pd, options).unwrap();

        let memory = Allocation::new(REGION + 2 * GUARD).unwrap();
        let start = memory.bytes().split_at(GUARD).1.as_ptr();
        // SAFETY: `memory` outlives `nic`, and no reference covers it.
        let registration =
            unsafe { Registration::new(start, REGION, start as u64, Access::REMOTE | Access::LOCAL_WRITE) };
        let whole = Sge {
            address: start as u64,
            length: REGION as u32,
            key: nic.register(pd, registration.unwrap()).unwrap().1,
        };

        let address = Address { lid: LID, port: 1, ..Address::default() };
        let (access, peer_qp) = (Access::REMOTE, port.slot.qp(0));
        let attributes = QpAttributes {
            port: 1,
            access,
            address,
            peer_qp,
            timeout: 1,
            requester_depth: 4,
            responder_depth: 4,
            ..QpAttributes::default()
        };
        let to_rtr = QpMask::AV
            | QpMask::PATH_MTU
            | QpMask::DEST_QPN
            | QpMask::RQ_PSN
            | QpMask::MAX_DEST_RD_ATOMIC
            | QpMask::MIN_RNR_TIMER;
        let to_rts =
            QpMask::SQ_PSN | QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC;
        for (state, mask) in [
            (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::ACCESS_FLAGS),
            (QpState::Rtr, to_rtr),
            (QpState::Rts, to_rts),
        ] {
            nic.modify_qp(qp, &QpAttributes { state, ..attributes }, mask | QpMask::STATE).unwrap();
        }
        Self { nic, reactor, port, listener: Some(listener), pd, cq, qp, memory, whole }
    }

    fn slot(&self) -> Slot {
        Slot::of(self.nic.verbs().qp(self.qp).number())
    }

    /// Does what the progress thread would.
    fn run(&mut self) {
        let mut ready = Vec::new();
        for _ in 0..4 {
            self.reactor.wait(Some(Duration::ZERO), &mut ready).unwrap();
            ready.iter().filter(|&&token| token != Reactor::ALARM).for_each(|&token| self.nic.descriptor_ready(token));
            assert!((0..1000).any(|_| !self.nic.progress(Caller::Thread)), "it never runs out of work");
        }
    }

    fn post(&mut self, operation: Operation, length: u32) {
        let list = [Sge { length, ..self.whole }];
        let request = SendRequest {
            wr_id: 0,
            operation,
            flags: SendFlags::empty(),
            payload: Payload::Registered(&list),
            destination: None,
        };
        self.nic.send_batch(self.qp).unwrap().push(&request).unwrap();
    }

    fn statuses(&mut self, count: usize) -> Vec<Status> {
        let (mut statuses, began) = (Vec::new(), Instant::now());
        while statuses.len() < count {
            assert!(began.elapsed() < Duration::from_secs(20), "only {statuses:?}");
            self.run();
            self.nic.take_completions(self.cq, count, |completion| statuses.push(completion.status));
        }
        statuses
    }

    fn accept_its_link(&mut self) -> Link {
        let socket = self.listener.as_mut().unwrap().accept().unwrap();
        let (hello, file) = Message::receive(&socket).unwrap();
        LinkPair::accept(&self.port, socket, hello, file).unwrap().inbound
    }

    fn guards_are_intact(&self) -> bool {
        let all = self.memory.bytes().as_source().to_vec();
        all[..GUARD].iter().chain(&all[GUARD + REGION..]).all(|&byte| byte == 0)
    }
}

fn write(producer: &mut Producer, ring: nicless_blockq::Ring<'_>, parts: &[&[u8]]) {
    let record = parts.concat();
    producer.reserve(ring, record.len()).unwrap().copy_from(record[..].into());
    producer.push(record.len());
    producer.publish(ring);
}

#[test]
fn another_version_is_told_both_versions() {
    let mut victim = Victim::new();
    let (socket, _) = sockets::connect(&victim.port.fabric, Name::Process(victim.slot())).unwrap();
    Message::Hello { protocol: 99, slot: Slot(1), release: "7.7.7".into(), segment: None }.send(&socket, None).unwrap();
    victim.run();
    let Some((Message::Goodbye(reason), _)) = Message::receive(&socket) else { panic!("no goodbye") };
    assert!(
        reason.contains("nicless 7.7.7 (shm protocol 99)") && reason.contains(env!("CARGO_PKG_VERSION")),
        "{reason}"
    );
}

#[test]
fn a_refused_link_fails_the_request_with_the_peers_reason_as_plain_text() {
    let mut victim = Victim::new();
    victim.post(Operation::Send { tag: Tag::None }, 8);
    Message::Goodbye("it is 7.7.7\x1b[2J".into())
        .send(&victim.listener.as_mut().unwrap().accept().unwrap(), None)
        .unwrap();
    assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
    assert!(victim.nic.verbs().qp(victim.qp).cause().unwrap().to_string().ends_with("it is 7.7.7?[2J"));
}

#[test]
fn a_peer_that_has_ended_is_gone_whoever_takes_its_slot() {
    for is_slot_taken in [false, true] {
        let mut victim = Victim::new();
        drop(victim.accept_its_link());
        if !is_slot_taken {
            victim.listener = None;
        }
        let newcomer = is_slot_taken
            .then(|| LinkPair::connect(&victim.port, Name::Process(victim.slot()), victim.slot()).unwrap());
        victim.run();
        victim.post(Operation::Send { tag: Tag::None }, 8);
        assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
        assert_eq!(victim.nic.verbs().qp(victim.qp).cause().unwrap().code(), Code::PeerGone);
        assert!(newcomer.is_none_or(|pair| !Consumer::default().has_news(pair.inbound.memory.layout().requests())));
    }
}

#[test]
fn datagrams_do_not_wait_long_for_a_process_whose_backlog_is_full() {
    let mut victim = Victim::new();
    let (fabric, stopped) = (&victim.port.fabric, if victim.slot() == Slot(2) { Slot(3) } else { Slot(2) });
    let listener = sockets::claim(fabric, Name::Process(stopped)).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let _caller = sockets::connect(fabric, Name::Process(stopped)).unwrap();

    let (nic, connected) = (&mut victim.nic, victim.qp);
    let options = QpOptions { service: Service::Ud, ..*nic.verbs().qp(connected).options() };
    let (qp, attributes) = (nic.create_qp(victim.pd, options).unwrap(), *nic.verbs().qp(connected).attributes());
    for (state, mask) in [
        (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::QKEY),
        (QpState::Rtr, QpMask::empty()),
        (QpState::Rts, QpMask::SQ_PSN),
    ] {
        nic.modify_qp(qp, &QpAttributes { state, ..attributes }, mask | QpMask::STATE).unwrap();
    }
    let ah = nic.create_ah(victim.pd, attributes.address).unwrap();
    let request = SendRequest {
        wr_id: 0,
        operation: Operation::Send { tag: Tag::None },
        flags: SendFlags::empty(),
        payload: Payload::Registered(&[]),
        destination: Some(Destination { ah, qp: stopped.qp(0), qkey: 0 }),
    };
    (0..2).for_each(|_| nic.send_batch(qp).unwrap().push(&request).unwrap());
    assert_eq!(victim.statuses(2), [Status::Success; 2]);
    assert_eq!(victim.nic.verbs().counters()[Counter::DroppedUnreachable], 2);
}

#[test]
fn a_count_from_the_future_acknowledges_no_read() {
    let mut victim = Victim::new();
    victim.post(Operation::Read { from: Remote::default() }, 8);
    let link = victim.accept_its_link();
    link.memory.layout().handled().store(5, Ordering::Release);
    assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
}

#[test]
fn a_posted_receive_is_not_an_unpolled_one() {
    let mut victim = Victim::new();
    victim.nic.post_receive(victim.qp, 0, &[victim.whole]).unwrap();
    assert!(!victim.nic.verbs().has_unpolled_receives(victim.qp));
    victim
        .nic
        .modify_qp(victim.qp, &QpAttributes { state: QpState::Error, ..QpAttributes::default() }, QpMask::STATE)
        .unwrap();
    assert!(victim.nic.verbs().has_unpolled_receives(victim.qp));
    assert_eq!(victim.statuses(1), [Status::Flushed]);
    assert!(!victim.nic.verbs().has_unpolled_receives(victim.qp));
}

fn edgy() -> impl Strategy<Value = u32> {
    prop_oneof![4 => Just(0), 2 => Just(8), 2 => 0..64u32, 1 => Just(REGION as u32), 1 => Just(1 << 31), 1 => Just(u32::MAX), 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn hostile_requests_touch_nothing_outside_the_region(
        requests in prop::collection::vec((1..9u8, prop_oneof![Just(0), any::<u8>()], [edgy(), edgy(), edgy(), edgy()], prop::collection::vec(edgy(), 0..12)), 1..6),
    ) {
        let mut victim = Victim::new();
        victim.nic.post_receive(victim.qp, 0, &[victim.whole]).unwrap();
        let link = LinkPair::connect(&victim.port, Name::Process(victim.slot()), victim.slot()).unwrap().outbound;
        let to = index_of(victim.nic.verbs().qp(victim.qp).number());
        let mut producer = Producer::default();
        let path = (Service::Rc as u8) << 4 | Mtu::default() as u8;
        let mut send = |request: Request, before_end: u32, body: &[u32]| {
            let address = (victim.whole.address + REGION as u64).wrapping_sub(before_end.into());
            let target = [address.as_bytes(), victim.whole.key.as_bytes()].concat();
            let target = if request.kind == Request::SEND { &[][..] } else { &target };
            write(&mut producer, link.memory.layout().requests(), &[request.as_bytes(), target, body.as_bytes()]);
        };
        // A good one first, so that the rest may take the short way too.
        send(Request { kind: Request::WRITE, path, to, length: 4, psn: 0, ..Request::default() }, 4, &[0x0707_0707]);
        for (kind, flags, [length, offset, psn, before_end], body) in requests {
            let length = if length == 8 { 4 * body.len() as u32 } else { length };
            send(Request { kind, flags, path, to, length, offset, psn: psn.wrapping_add(1), ..Request::default() }, before_end, &body);
        }
        victim.run();
        prop_assert!(link.memory.layout().handled().load(Ordering::Acquire) > 0 || victim.nic.verbs().counters()[Counter::LinksCorrupt] > 0);
        prop_assert!(victim.guards_are_intact());
    }

    #[test]
    fn hostile_responses_end_every_request_and_touch_nothing_outside_it(
        responses in prop::collection::vec((0..9u16, 0..8u16, 0..4u32, prop::collection::vec(edgy(), 0..12)), 1..6),
        handled in edgy(),
    ) {
        let mut victim = Victim::new();
        victim.post(Operation::Read { from: Remote::default() }, 8);
        victim.post(Operation::Write { to: Remote::default(), immediate: None }, REGION as u32);
        victim.post(Operation::Read { from: Remote::default() }, REGION as u32);
        let link = victim.accept_its_link();
        let mut producer = Producer::default();
        for (kind, code, request, body) in responses {
            write(&mut producer, link.memory.layout().responses(), &[Response { kind, code, request, detail: 0 }.as_bytes(), body.as_bytes()]);
        }
        link.memory.layout().handled().store(handled.into(), Ordering::Release);
        victim.run();
        drop(link);
        victim.listener = None;
        prop_assert_eq!(victim.statuses(3).len(), 3);
        prop_assert!(victim.guards_are_intact());
    }
}
