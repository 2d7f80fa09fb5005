//! Random UC and UD traffic: what is delivered is whole, and on a perfect network all is.

use std::time::Duration;

use nicless_core::{Grh, Mtu, Operation, QpAttributes, Service, Status, Tag};
use nicless_roce::wire::{Body, Header, Marks, Path};
use nicless_sim::{Conditions, QKEY, Random, attributes, for_seeds};

use crate::pair::Pair;

fn scenario(seed: u64, service: Service) {
    let mut random = Random::new(seed);
    let is_perfect = random.percent(25);
    let conditions = if is_perfect { Conditions::default() } else { Conditions::draw(&mut random) };
    let path_mtu = random.pick(&Mtu::ALL);
    let (longest, skipped) = if service == Service::Ud { (4096, size_of::<Grh>()) } else { (3 * path_mtu.bytes(), 0) };
    let mut pair = Pair::new(seed, conditions, service, [QpAttributes { path_mtu, ..attributes() }; 2]);
    let [sender, receiver] = pair.both();
    let lengths: Vec<_> = (0..random.below(200)).map(|_| random.below(longest + 1)).collect();
    let messages: Vec<_> = lengths.into_iter().map(|length| random.bytes(length)).collect();
    let buffers: Vec<_> = messages.iter().map(|_| receiver.blank(longest + skipped as u32)).collect();
    for (id, (message, &buffer)) in (0..).zip(messages.iter().zip(&buffers)) {
        pair.post_receive(1, id, buffer);
        let local = sender.store(message);
        pair.post(0, id, Operation::Send { tag: Tag::Immediate(id as u32) }, local);
    }
    assert!(pair.run_until(Duration::from_secs(60), |hosts| hosts[0].sent.len() == messages.len()));
    pair.run_for(Duration::from_millis(10));

    let [sender, receiver] = pair.both();
    assert!(sender.sent.iter().chain(&receiver.received).all(|done| done.status == Status::Success));
    for done in &receiver.received {
        let Tag::Immediate(id) = done.tag() else { panic!("{done:?}") };
        assert!(receiver.load(buffers[done.wr_id as usize])[skipped..done.length as usize] == messages[id as usize]);
        assert!(!is_perfect || done.wr_id == id.into());
    }
    assert!(!is_perfect || receiver.received.len() == messages.len());
}

#[test]
fn uc_delivers_only_whole_messages() {
    for_seeds(300, |seed| scenario(seed, Service::Uc));
}

#[test]
fn ud_delivers_only_whole_messages() {
    for_seeds(300, |seed| scenario(seed, Service::Ud));
}

#[test]
fn a_peer_that_gives_no_receipts_is_waited_for_only_once() {
    let mut pair = Pair::of(Service::Ud);
    pair.world.set_isolated(1, true);
    let local = pair.hosts[0].blank(8);
    (0..500).for_each(|id| pair.post(0, id, Operation::Send { tag: Tag::None }, local));
    assert!(!pair.run_until(Duration::from_millis(90), |hosts| hosts[0].sent.len() > 128));
    assert!(pair.run_until(Duration::from_millis(20), |hosts| hosts[0].sent.len() == 500));
}

#[test]
fn receipts_from_one_peer_do_not_bring_a_pause_for_another_in_every_cycle() {
    let mut pair = Pair::of(Service::Ud);
    let (local, began) = (pair.hosts[0].blank(8), pair.world.now());
    for loss in [100, 0].repeat(20) {
        pair.world.change_conditions(|network| network.loss = loss);
        for _ in 0..200 {
            pair.post(0, 0, Operation::Send { tag: Tag::None }, local);
            while pair.hosts[0].sent.pop().is_none() {
                pair.run_for(Duration::from_micros(50));
            }
        }
    }
    // 400 ms of sending leave room for hold-offs of 100, 200 and 400 ms, each after one pause.
    let pauses = ((pair.world.now() - began).as_millis() - 350) / 100;
    assert_eq!(pauses, 3);
}

#[test]
fn datagram_for_an_address_that_is_no_gid_is_dropped_without_a_receipt() {
    let mut pair = Pair::of(Service::Ud);
    let buffer = pair.hosts[1].blank(100);
    pair.post_receive(1, 0, buffer);
    let body = Body::Datagram { qkey: QKEY, source: pair.number(0), immediate: None };
    let marks = Marks { wants_receipt: true, ..Marks::PLAIN };
    let header = Header { service: Service::Ud, marks, ..pair.header(0, body) };
    let path = pair.path_to(1);
    let stray = if path.source.is_ipv4() { "192.0.2.3" } else { "2001:db8::3" }.parse().unwrap();
    pair.network().machine(1).address = stray;
    pair.network().carry(Path { destination: stray, ..path }, header.to_packet(b"lost"));
    pair.run_for(Duration::from_millis(20));
    assert_eq!((pair.hosts[1].counter("dropped_wrong_address"), pair.hosts[1].received.len()), (1, 0));
    assert_eq!(pair.network().sent, []);
}

#[test]
fn a_receiver_that_polls_holds_no_receipt_back() {
    let mut pair = Pair::of(Service::Uc);
    let [local, buffer] = [0, 1].map(|side| pair.hosts[side].blank(3000));
    for id in 0..500 {
        pair.post_receive(1, id, buffer);
        pair.post(0, id, Operation::Send { tag: Tag::None }, local);
    }
    assert!(pair.run_until(Duration::from_millis(80), |hosts| hosts[1].received.len() == 500));
}

#[test]
fn a_bad_request_fails_only_after_those_before_it_have_succeeded() {
    for service in [Service::Uc, Service::Ud] {
        let mut pair =
            Pair::new(0, Conditions { back_pressure: 100, ..Conditions::default() }, service, [attributes(); 2]);
        let good = pair.hosts[0].blank(8);
        for local in [good, good, nicless_core::Sge { key: !good.key, ..good }, good] {
            pair.post(0, 0, Operation::Send { tag: Tag::None }, local);
        }
        assert!(!pair.run_until(Duration::from_millis(1), |hosts| !hosts[0].sent.is_empty()));
        pair.world.change_conditions(|network| network.back_pressure = 0);
        pair.finish(4);
        let statuses: Vec<_> = pair.hosts[0].sent.iter().map(|done| done.status).collect();
        assert_eq!(statuses, [Status::Success, Status::Success, Status::LocalProtection, Status::Flushed]);
    }
}
