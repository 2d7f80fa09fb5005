//! Packets that no sound peer would send.

use std::time::Duration;

use nicless_core::{Atomic, Operation, Qpn, Rejection, Service, Status, Tag};
use nicless_roce::wire::{Aeth, Body, Header, Part, Path, Reth, Syndrome, UDP_PORT};
use nicless_sim::{Conditions, QKEY, Random, attributes, for_seeds, remote};

use crate::pair::Pair;

#[test]
fn each_kind_of_bad_packet_has_its_counter_and_leaves_the_connection_whole() {
    let mut pair = Pair::calm(|_| ());
    let (target, path) = (pair.hosts[1].blank(4), pair.path_to(1));
    let good = pair
        .header(0, Body::Write { part: Part::ONLY, target: Reth { at: remote(target), length: 4 }, immediate: None });
    let packet = good.to_packet(b"evil");
    let with = |at: usize, byte: u8| [&packet[..at], &[byte], &packet[at + 1..]].concat();
    type Spoil = fn(&mut Vec<u8>);
    let unharmed: Spoil = |_| ();
    let cases: [(&str, Path, Vec<u8>, Spoil); 10] = [
        ("dropped_bad_length", path, packet.clone(), |packet| packet.truncate(15)),
        ("dropped_bad_length", path, packet[..20].to_vec(), unharmed),
        ("dropped_bad_length", path, good.to_packet(&[1; 9000]), unharmed),
        ("dropped_bad_icrc", path, packet.clone(), |packet| packet[28] ^= 1),
        ("dropped_bad_header", path, with(0, 0x40), unharmed),
        ("dropped_bad_header", path, with(1, 1), unharmed),
        ("dropped_wrong_pkey", path, with(3, 0), unharmed),
        ("dropped_unknown_qp", path, Header { destination: Qpn::new(7), ..good }.to_packet(b"evil"), unharmed),
        ("dropped_wrong_service", path, Header { service: Service::Uc, ..good }.to_packet(b"evil"), unharmed),
        ("dropped_wrong_address", Path { source: path.destination, ..path }, packet.clone(), unharmed),
    ];
    for (counter, path, packet, spoil) in cases {
        let before = pair.hosts[1].counter(counter);
        pair.network().carry_to(path, UDP_PORT, packet, spoil);
        pair.run_for(Duration::from_millis(1));
        assert_eq!(pair.hosts[1].counter(counter), before + 1, "{counter}");
    }
    assert!(pair.network().sent.is_empty() && pair.hosts[1].load(target) == [0; 4]);
    let local = pair.hosts[0].store(b"good");
    pair.post(0, 0, Operation::Write { to: remote(target), immediate: None }, local);
    assert_eq!((pair.finish(1), pair.hosts[1].load(target)), (Status::Success, b"good".to_vec()));
}

#[test]
fn a_reserved_rc_opcode_in_sequence_is_an_invalid_request() {
    let mut pair = Pair::calm(|_| ());
    let mut packet = pair.header(0, Body::Send { part: Part::ONLY, tag: Tag::None }).to_packet(&[]);
    packet[0] = 0x1f;
    let path = pair.path_to(1);
    pair.network().carry(path, packet);
    pair.run_for(Duration::from_millis(1));
    let invalid = Syndrome::Rejected(Rejection::InvalidRequest);
    assert!(matches!(pair.network().sent[0].body, Body::Acknowledge(aeth) if aeth.syndrome == invalid));
}

/// Well-sealed nonsense from the peer's address, at PSNs that count, amid real traffic.
#[test]
fn nonsense_neither_panics_nor_hangs_nor_writes_outside_its_buffers() {
    for_seeds(3000, |seed| {
        let mut random = Random::new(seed);
        let service = random.pick(&[Service::Rc, Service::Rc, Service::Uc, Service::Ud]);
        let mut pair = Pair::new(seed, Conditions::default(), service, [attributes(); 2]);
        let far = remote(pair.hosts[0].blank(4096));
        let victim = &pair.hosts[1];
        let (open, secret) = (victim.blank(4096), victim.blank(4096));
        let operations = match service {
            Service::Rc => vec![Operation::Read { from: far }, Operation::Write { to: far, immediate: None }],
            _ => vec![Operation::Send { tag: Tag::None }],
        };
        for id in 0..6 {
            pair.post_receive(1, id, open);
            pair.post(1, id, random.pick(&operations), open);
        }
        for _ in 0..30 {
            let part = Part { first: random.percent(70), last: random.percent(70) };
            let length = random.pick(&[0, 1, 8, 1024, 1024, 1028, 4096]);
            let at = remote(open);
            let target = Reth { at, length: random.pick(&[length, 2048, 1 << 31, u32::MAX]) };
            let syndrome = random.pick(&[Syndrome::ACK, Syndrome::OutOfSequence, Syndrome::NotReady { timer: 1 }]);
            let aeth = Aeth { syndrome, messages: 0 };
            let body = random.pick(&[
                Body::Send { part, tag: Tag::None },
                Body::Write { part, target, immediate: None },
                Body::ReadRequest(target),
                Body::ReadResponse { part, aeth },
                Body::Acknowledge(aeth),
                Body::Atomic { at, atomic: Atomic::FetchAdd { add: 1 } },
                Body::AtomicAcknowledge { aeth, original: 1 },
                Body::Datagram { qkey: QKEY, source: Qpn::new(9), immediate: None },
                Body::Congestion,
                Body::Receipt,
            ]);
            let (near, any) = (random.below(26).wrapping_sub(2), random.u64() as u32);
            let header = Header { service, ..pair.header(random.pick(&[0, 1, near, near, any]), body) };
            let packet = header.to_packet(&random.bytes(if seed % 2 == 0 { length } else { 0 }));
            let path = pair.path_to(1);
            pair.network().carry(path, packet);
            pair.run_for(Duration::from_micros(random.pick(&[0, 0, 0, 10])));
        }
        assert!(pair.run_until(Duration::from_secs(60), |hosts| hosts[1].sent.len() == 6));
        pair.hosts[1].load(open);
        assert!(pair.hosts[1].load(secret) == [0; 4096]);
    });
}
