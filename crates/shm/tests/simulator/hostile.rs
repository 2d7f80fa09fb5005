//! A real device against a peer that the test plays: another version, or one that writes nonsense.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nicless_blockq::{Consumer, Producer};
use nicless_core::{Code, Mtu, Operation, Psn, QpAttributes, QpId, QpMask, QpState, Remote, Service, Sge, Status};
use nicless_shm::Fabric;
use nicless_shm::os::{Os, Socket};
use nicless_shm::wire::control::Message;
use nicless_shm::wire::fabric::{Name, Slot, index_of};
use nicless_shm::wire::layout::{Memory, SIZE};
use nicless_shm::wire::records::{Request, Response};
use nicless_sim::{Host, attributes};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use crate::{Cluster, SEND, calm, send_datagrams, statuses};

const GUARD: u32 = 4096;
const REGION: u32 = 128 << 10;
/// The number of the host that the test plays, and its slot.
const PLAYED: usize = 1;
const OUR_SLOT: Slot = Slot(1);

/// One RC queue pair, whose peer is the first of the slot that the test holds.
struct Victim {
    cluster: Cluster,
    os: Arc<dyn Os>,
    listener: Option<Box<dyn Socket>>,
    qp: QpId,
    whole: Sge,
    guards: [Sge; 2],
}

/// The test's end of a pair of links.
struct Links {
    to_victim: Memory,
    from_victim: Memory,
    _socket: Box<dyn Socket>,
}

fn address(os: &dyn Os, slot: Slot) -> Vec<u8> {
    Name::Worker(slot).address(&Fabric::default(), os.user())
}

impl Victim {
    fn new() -> Self {
        let cluster = calm(1);
        let (host, os) = (&cluster.hosts[0], cluster.backend.kernel.os(PLAYED));
        let listener = Some(os.listen(&address(&*os, OUR_SLOT)).unwrap());
        let [before, between, after] = [GUARD, REGION, GUARD].map(|length| host.blank(length));
        let (_, whole) = host.register_again(between);
        // Its key would open the guards.
        host.device().control().deregister(host.region).unwrap();
        let (qp, psn) = (host.create_qp(Service::Rc), Psn::new(0));
        let hasty = QpAttributes { timeout: 1, retry_count: 0, rnr_retry: 0, path_mtu: Mtu::default(), ..attributes() };
        let (address, peer_qp) = (host.path(), OUR_SLOT.qp(0));
        host.make_ready(qp, QpAttributes { address, peer_qp, receive_psn: psn, send_psn: psn, ..hasty });
        Self { cluster, os, listener, qp, whole, guards: [before, after] }
    }

    fn host(&self) -> &Host {
        &self.cluster.hosts[0]
    }

    fn slot(&self) -> Slot {
        Slot::of(self.host().number(self.qp))
    }

    fn run(&mut self) {
        self.cluster.backend.attend(&mut self.cluster.hosts[0], Duration::ZERO);
    }

    fn post(&self, operation: Operation, length: u32) {
        self.host().post(self.qp, 0, operation, &[Sge { length, ..self.whole }]);
    }

    fn statuses(&mut self, count: usize) -> Vec<Status> {
        statuses(&mut self.cluster, count)
    }

    fn call(&self) -> Box<dyn Socket> {
        self.os.connect(&address(&*self.os, self.slot())).unwrap()
    }

    fn accept(&self) -> Box<dyn Socket> {
        self.listener.as_ref().unwrap().accept().unwrap()
    }

    fn open_links(&self) -> Links {
        let (socket, (mapping, file)) = (self.call(), self.os.create_memfd(2 * SIZE).unwrap());
        let [to_victim, from_victim] = Memory::of_pair(mapping).unwrap();
        socket.send(&Message::hello(OUR_SLOT, None), Some(file.as_fd())).unwrap();
        Links { to_victim, from_victim, _socket: socket }
    }

    fn accept_its_links(&self) -> Links {
        let socket = self.accept();
        let file = socket.receive().unwrap().1.unwrap();
        let [from_victim, to_victim] = Memory::of_pair(self.os.map_memfd(file.as_fd()).unwrap()).unwrap();
        from_victim.layout().accepted().store(1, Ordering::Relaxed);
        Links { to_victim, from_victim, _socket: socket }
    }

    /// `load` also checks the few bytes between a guard and the region.
    fn guards_are_intact(&self) -> bool {
        self.host().load(self.whole);
        self.guards.iter().all(|&guard| self.host().load(guard) == [0; GUARD as usize])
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
    let socket = victim.call();
    socket
        .send(&Message::Hello { protocol: 99, slot: OUR_SLOT, release: "7.7.7".into(), segment: None }, None)
        .unwrap();
    victim.run();
    let Some((Message::Goodbye(reason), _)) = socket.receive() else { panic!("no goodbye") };
    assert!(
        reason.contains("nicless 7.7.7 (shm protocol 99)") && reason.contains(env!("CARGO_PKG_VERSION")),
        "{reason}"
    );
}

#[test]
fn a_refused_link_fails_the_request_with_the_peers_reason_as_plain_text() {
    let mut victim = Victim::new();
    victim.post(SEND, 8);
    victim.accept().send(&Message::Goodbye("it is 7.7.7\x1b[2J".into()), None).unwrap();
    assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
    assert!(victim.host().cause(victim.qp).unwrap().to_string().ends_with("it is 7.7.7?[2J"));
}

#[test]
fn a_peer_that_has_ended_is_gone_whoever_takes_its_slot() {
    for is_slot_taken in [false, true] {
        let mut victim = Victim::new();
        drop(victim.accept_its_links());
        victim.listener.take_if(|_| !is_slot_taken);
        let newcomer = is_slot_taken.then(|| victim.open_links());
        victim.run();
        victim.post(SEND, 8);
        assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
        assert_eq!(victim.host().cause(victim.qp).unwrap().code(), Code::PeerGone);
        assert!(newcomer.is_none_or(|links| !Consumer::default().has_news(links.from_victim.layout().requests())));
    }
}

#[test]
fn datagrams_do_not_wait_long_for_a_process_whose_backlog_is_full() {
    let mut victim = Victim::new();
    let stopped = if victim.slot() == Slot(2) { Slot(3) } else { Slot(2) };
    victim.cluster.backend.kernel.change(PLAYED, |its| its.backlog = 0);
    let _listener = victim.os.listen(&address(&*victim.os, stopped)).unwrap();
    send_datagrams(victim.host(), stopped.qp(0), &[], 2);
    assert_eq!(victim.statuses(2), [Status::Success; 2]);
    assert_eq!(victim.host().counter("dropped_unreachable"), 2);
    assert!(victim.cluster.world.elapsed() < Duration::from_millis(300));
}

#[test]
fn a_count_from_the_future_acknowledges_no_read() {
    let mut victim = Victim::new();
    victim.post(Operation::Read { from: Remote::default() }, 8);
    let links = victim.accept_its_links();
    links.from_victim.layout().handled().store(5, Ordering::Release);
    assert_eq!(victim.statuses(1), [Status::RetryExceeded]);
}

#[test]
fn a_posted_receive_is_not_an_unpolled_one() {
    let mut victim = Victim::new();
    let has_unpolled = |victim: &Victim| victim.host().device().worker().verbs().has_unpolled_receives(victim.qp);
    victim.host().post_receive(victim.qp, 0, &[victim.whole]);
    assert!(!has_unpolled(&victim));
    let failed = QpAttributes { state: QpState::Error, ..QpAttributes::default() };
    victim.host().device().worker().modify_qp(victim.qp, &failed, QpMask::STATE).unwrap();
    assert!(has_unpolled(&victim));
    victim.run();
    assert_eq!(victim.host().received[0].status, Status::Flushed);
    assert!(!has_unpolled(&victim));
}

fn edgy() -> impl Strategy<Value = u32> {
    prop_oneof![4 => Just(0), 2 => Just(8), 2 => 0..64u32, 1 => Just(REGION), 1 => Just(1 << 31), 1 => Just(u32::MAX), 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn hostile_requests_touch_nothing_outside_the_region(
        requests in prop::collection::vec((1..9u8, prop_oneof![Just(0), any::<u8>()], [edgy(), edgy(), edgy(), edgy()], prop::collection::vec(edgy(), 0..12)), 1..6),
    ) {
        let mut victim = Victim::new();
        victim.host().post_receive(victim.qp, 0, &[victim.whole]);
        let links = victim.open_links();
        let (layout, to) = (links.to_victim.layout(), index_of(victim.host().number(victim.qp)));
        let mut producer = Producer::default();
        let path = (Service::Rc as u8) << 4 | Mtu::default() as u8;
        let mut send = |request: Request, before_end: u32, body: &[u32]| {
            let address = (victim.whole.address + REGION as u64).wrapping_sub(before_end.into());
            let target = [address.as_bytes(), victim.whole.key.as_bytes()].concat();
            let target = if request.kind == Request::SEND { &[][..] } else { &target };
            write(&mut producer, layout.requests(), &[request.as_bytes(), target, body.as_bytes()]);
        };
        // A good one first, so that the rest may take the fast path too.
        send(Request { kind: Request::WRITE, path, to, length: 4, psn: 0, ..Request::default() }, 4, &[0x0707_0707]);
        for (kind, flags, [length, offset, psn, before_end], body) in requests {
            let length = if length == 8 { 4 * body.len() as u32 } else { length };
            send(Request { kind, flags, path, to, length, offset, psn: psn.wrapping_add(1), ..Request::default() }, before_end, &body);
        }
        victim.run();
        prop_assert!(layout.handled().load(Ordering::Acquire) > 0 || victim.host().counter("links_corrupt") > 0);
        prop_assert!(victim.guards_are_intact());
    }

    #[test]
    fn hostile_responses_end_every_request_and_touch_nothing_outside_it(
        responses in prop::collection::vec((0..9u16, 0..8u16, 0..4u32, prop::collection::vec(edgy(), 0..12)), 1..6),
        handled in edgy(),
    ) {
        let mut victim = Victim::new();
        victim.post(Operation::Read { from: Remote::default() }, 8);
        victim.post(Operation::Write { to: Remote::default(), immediate: None }, REGION);
        victim.post(Operation::Read { from: Remote::default() }, REGION);
        let links = victim.accept_its_links();
        let layout = links.from_victim.layout();
        let mut producer = Producer::default();
        for (kind, code, request, body) in responses {
            write(&mut producer, layout.responses(), &[Response { kind, code, request, detail: 0 }.as_bytes(), body.as_bytes()]);
        }
        layout.handled().store(handled.into(), Ordering::Release);
        victim.run();
        drop(links);
        victim.listener = None;
        prop_assert_eq!(victim.statuses(3).len(), 3);
        prop_assert!(victim.guards_are_intact());
    }
}
