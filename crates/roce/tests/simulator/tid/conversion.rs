//! Which READs are converted, what the wire then shows, and how they keep their place among other requests.

use std::time::Duration;

use nicless_core::{Atomic, QpState, Remote, Tag};

use super::*;

#[test]
fn each_rule_holds_on_both_sides_of_its_boundary() {
    let cases: [(&[(u64, u32)], &str); 13] = [
        (&[(0, SEGMENT - PAGE)], "tid_unconverted_short"),
        (&[(0, SEGMENT)], "tid_unconverted_short"),
        (&[(0, SEGMENT + 1)], "tid_unconverted_length"),
        (&[(0, SHORTEST - 1)], "tid_unconverted_length"),
        (&[(0, SHORTEST)], "tid_reads"),
        (&[(0, SHORTEST + 1)], "tid_unconverted_length"),
        (&[(1, SHORTEST)], "tid_unconverted_alignment"),
        (&[(4095, SHORTEST)], "tid_unconverted_alignment"),
        (&[(0, SEGMENT), (0, PAGE)], "tid_reads"),
        (&[(0, SEGMENT), (2048, PAGE)], "tid_unconverted_alignment"),
        (&[(0, SEGMENT - 1), (0, PAGE + 1)], "tid_unconverted_alignment"),
        (&[(0, 3 * PAGE); 32], "tid_reads"),
        (&[(0, 9 * MIB)], "tid_reads"),
    ];
    for (shape, counter) in cases {
        let mut pair = calm(large_packets(), Devices::default());
        let read = Read::prepare(&mut pair, 0, shape).post(&mut pair);
        pair.finish(1);
        read.check(&pair);
        let (converted, length) = (u64::from(counter == "tid_reads"), u64::from(read.source.length));
        assert_eq!(
            counters(&pair, [counter, "tid_reads", "tid_bytes_placed", "tid_bytes_copied"]),
            [1, converted, converted * length, (1 - converted) * length],
            "{shape:?}"
        );
    }
}

#[test]
fn segments_are_asked_for_several_at_once_in_packets_as_large_as_the_link_allows() {
    for (link_mtu, path_mtu, payload) in
        [(1500, Mtu::B1024, 1024), (9000, Mtu::B4096, 8192), (65_536, Mtu::B256, 61_440)]
    {
        let both = [QpAttributes { path_mtu, requester_depth: 1, ..attributes() }; 2];
        let mut pair = calm(both, Devices { link_mtu, ..Devices::default() });
        let read = Read::aligned(&mut pair, 0, 2 * SEGMENT + PAGE);
        assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_requests") > 0));
        assert_eq!(counters(&pair, ["tid_requests", "tid_bytes_placed"]), [2, 0]);
        pair.finish(1);
        read.check(&pair);
        let asked: Vec<_> = requests(&pair).iter().map(|request| (request.source.length, request.payload)).collect();
        assert_eq!(asked, [SEGMENT, SEGMENT, PAGE].map(|length| (length, payload)));
    }
}

#[test]
fn reads_posted_at_once_to_a_responder_in_rtr_are_all_converted() {
    let [ours, theirs] = large_packets();
    let mut pair = calm([ours, QpAttributes { state: QpState::Rtr, ..theirs }], Devices::default());
    let reads: Vec<_> = (0..128).map(|id| Read::aligned(&mut pair, id, SHORTEST)).collect();
    pair.finish(128);
    reads.iter().for_each(|read| read.check(&pair));
    assert_eq!(counters(&pair, ["tid_reads", "tid_bytes_copied", "retransmitted_packets"]), [128, 0, 0]);
}

#[test]
fn an_end_without_it_sees_only_standard_packets() {
    for (flows, reason) in [([Some(4), None], "tid_unconverted_peer"), ([None, Some(4)], "tid_unconverted_off")] {
        let mut pair = calm(large_packets(), Devices { flows, ..Devices::default() });
        let reads = [0, 1].map(|id| Read::aligned(&mut pair, id, MIB));
        pair.finish(2);
        reads.iter().for_each(|read| read.check(&pair));
        assert_eq!(counters(&pair, [reason, "tid_reads"]), [2, 0]);
        for header in &pair.network().sent {
            assert!(matches!(header.body, Body::ReadRequest(_) | Body::ReadResponse { .. }), "{header:?}");
            let sender = usize::from(header.destination == pair.number(0));
            assert_eq!(
                (header.marks.negotiates, header.marks.wants_receipt),
                (sender == 0 && flows[0].is_some(), false)
            );
        }
    }
}

#[test]
fn a_peer_that_echoes_the_reserved_bit_gets_no_offer() {
    let mut pair = calm(large_packets(), Devices { flows: [Some(4), None], ..Devices::default() });
    pair.network().echoes = true;
    let read = Read::aligned(&mut pair, 0, MIB);
    pair.finish(1);
    read.check(&pair);
    assert_eq!(pair.hosts[0].counter("tid_unconverted_peer"), 1);
}

#[test]
fn it_is_given_up_where_small_packets_arrive_one_by_one() {
    for (link_mtu, merges, converted) in [(1500, false, 1), (1500, true, 2), (9000, false, 2)] {
        let mut pair = calm([attributes(); 2], Devices { link_mtu, ..Devices::default() });
        pair.network().merges = merges;
        for id in 0..2 {
            let read = Read::aligned(&mut pair, id, 3 * MIB);
            pair.finish(id as usize + 1);
            read.check(&pair);
        }
        assert_eq!(counters(&pair, ["tid_reads", "tid_unconverted_unmerged"]), [converted, 2 - converted]);
    }
}

#[test]
fn path_mtus_that_differ_are_not_hidden() {
    let mut pair = calm([attributes(), large_packets()[1]], Devices::default());
    Read::aligned(&mut pair, 0, MIB);
    assert_ne!(pair.finish(1), Status::Success);
    assert!(pair.cause(0).contains("path MTU"), "{}", pair.cause(0));
}

#[test]
fn a_programs_own_atomic_at_the_last_address_is_no_offer() {
    let mut pair = calm(large_packets(), Devices::default());
    let (at, atomic) = (Remote { address: u64::MAX, key: 0 }, Atomic::CompareSwap { compare: 0, swap: 1 });
    let result = pair.hosts[0].blank(8);
    pair.post(0, 0, Operation::Atomic { at, atomic }, result);
    assert_eq!(pair.finish(1), Status::RemoteInvalidRequest);
}

#[test]
fn it_sees_the_write_before_it_and_completes_between_its_neighbours() {
    let mut pair = calm(large_packets(), Devices::default());
    let first = Read::aligned(&mut pair, 0, MIB);
    let mut second = Read::prepare(&mut pair, 2, &[(0, MIB)]);
    let [us, peer] = pair.both();
    let (data, note, mailbox) = (us.store(&peer.load(second.source)), us.store(b"done"), peer.blank(4));
    second.source = peer.blank(MIB);
    pair.post_receive(1, 0, mailbox);
    pair.post(0, 1, Operation::Write { to: remote(second.source), immediate: None }, data);
    let reads = [first, second.post(&mut pair), Read::aligned(&mut pair, 3, PAGE), Read::aligned(&mut pair, 4, MIB)];
    pair.post(0, 5, Operation::Send { tag: Tag::None }, note);
    assert_eq!(pair.finish(6), Status::Success);
    reads.iter().for_each(|read| read.check(&pair));
    assert!(pair.hosts[0].sent.iter().map(|done| done.wr_id).eq(0..6));
    assert_eq!(counters(&pair, ["tid_reads", "retransmitted_packets"]), [3, 0]);
}

#[test]
fn a_bad_key_fails_its_own_read_and_not_the_one_before() {
    for culprit in [0, 2] {
        let mut pair = calm(large_packets(), Devices::default());
        let reads = [0, 1, 2, 3].map(|id| {
            let mut read = Read::prepare(&mut pair, id, &[(0, SHORTEST)]);
            read.source.key ^= u32::from(id == culprit as u64);
            read.post(&mut pair)
        });
        assert_eq!((pair.finish(culprit + 1), pair.finish(4)), (Status::RemoteAccess, Status::Flushed));
        reads[..culprit].iter().for_each(|read| read.check(&pair));
    }
}

/// The checksum of what was overwritten cannot be right, so this one ends on the ordinary path.
#[test]
fn sges_that_overlap_leave_the_last_ones_bytes() {
    let mut pair = calm(large_packets(), Devices::default());
    let mut read = Read::prepare(&mut pair, 0, &[(0, SHORTEST), (0, PAGE), (0, PAGE)]);
    read.sink[2] = read.sink[1];
    let read = read.post(&mut pair);
    assert_eq!(pair.finish(1), Status::Success);
    assert!(pair.hosts[0].load(read.sink[2]) == NOISE[(SHORTEST + PAGE) as usize..][..PAGE as usize]);
}
