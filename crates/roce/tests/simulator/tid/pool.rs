//! Many queue pairs and few flows.

use std::time::Duration;

use nicless_core::{QpMask, QpState};

use super::*;

fn one_flow() -> Pair {
    calm(large_packets(), Devices { flows: [Some(1); 2], ..Devices::default() })
}

#[test]
fn two_hundred_queue_pairs_take_four_flows_in_turn() {
    for capacity in [8 << 20, 212_992] {
        let mut pair = calm(large_packets(), Devices::default());
        pair.network().flow_capacity = Some(capacity);
        let qps: Vec<_> = (0..200).map(|_| pair.add_connection(large_packets())).collect();
        // They negotiate first, so that they then join the queue in the order of posting.
        let scrap = Read::prepare(&mut pair, 0, &[(0, SHORTEST)]);
        for &qp in &qps {
            pair.qps[0] = qp;
            pair.hosts[0].post(pair.qps[0], 0, Operation::Read { from: remote(scrap.source) }, &scrap.sink);
        }
        pair.finish(200);
        pair.hosts[0].sent.clear();
        let reads: Vec<_> = (0..)
            .zip(qps)
            .map(|(id, qp)| {
                pair.qps[0] = qp;
                Read::aligned(&mut pair, id, SHORTEST)
            })
            .collect();
        pair.finish(200);
        reads.iter().for_each(|read| read.check(&pair));
        assert_eq!(counters(&pair, ["tid_reads", "tid_bytes_copied"]), [400, 0]);
        assert!(pair.hosts[0].counter("tid_waits") >= 196 && pair.busy_flows() == 0);
        let (requests, is_first) = (requests(&pair), |at| reads.iter().position(|read| remote(read.source) == at));
        assert!(requests.iter().filter_map(|request| is_first(request.source.at)).eq(0..200), "somebody overtook");
        assert!(requests.iter().all(|request| request.source.length as usize <= capacity / 2));
    }
}

#[test]
fn a_small_socket_is_asked_for_whole_responses() {
    let mut pair = calm(large_packets(), Devices::default());
    pair.network().flow_capacity = Some(212_992);
    let read = Read::aligned(&mut pair, 0, MIB);
    pair.finish(1);
    read.check(&pair);
    let lengths: Vec<_> = requests(&pair).iter().map(|request| request.source.length).collect();
    assert_eq!(lengths, [vec![60 << 10; 17], vec![PAGE]].concat());
}

#[test]
fn neither_a_stream_of_reads_nor_a_huge_one_keeps_a_flow_from_others() {
    for lengths in [&[MIB; 16][..], &[16 * MIB]] {
        let mut pair = one_flow();
        let mut reads: Vec<_> = (0..).zip(lengths).map(|(id, &length)| Read::aligned(&mut pair, id, length)).collect();
        pair.add_connection(large_packets());
        reads.push(Read::aligned(&mut pair, 99, MIB));
        pair.finish(reads.len());
        reads.iter().for_each(|read| read.check(&pair));
        assert!(pair.hosts[0].sent.iter().take(lengths.len().min(3)).any(|done| done.wr_id == 99));
        assert_eq!(pair.hosts[0].counter("tid_bytes_copied"), 0);
    }
}

#[test]
fn a_flow_or_a_place_in_the_queue_is_freed_by_error_reset_destroy_and_deregistration() {
    for (ending, victim) in ["error", "reset", "destroy", "deregister"].into_iter().flat_map(|end| [(end, 0), (end, 1)])
    {
        let mut pair = one_flow();
        let all = [0, 1, 2].map(|id| {
            let qp = pair.add_connection(large_packets());
            let mut read = Read::prepare(&mut pair, id, &[(0, 3 * MIB)]);
            let region;
            (region, read.sink[0]) = pair.hosts[0].register_again(read.sink[0]);
            (qp, region, read.post(&mut pair))
        });
        assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_bytes_placed") > 0));
        let ((qp, region, read), us) = (&all[victim], &pair.hosts[0]);
        let state = if ending == "error" { QpState::Error } else { QpState::Reset };
        match ending {
            "destroy" => drop(us.device().control().destroy_qp(*qp).unwrap()),
            "deregister" => us.device().control().deregister(*region).unwrap(),
            _ => us.device().worker().modify_qp(*qp, &QpAttributes { state, ..attributes() }, QpMask::STATE).unwrap(),
        }
        let left = us.load(read.sink[0]);
        pair.run_for(Duration::from_millis(20));
        all.iter().filter(|(other, ..)| other != qp).for_each(|(.., read)| read.check(&pair));
        assert!(pair.hosts[0].load(read.sink[0]) == left, "written after {ending}");
        let status = pair.hosts[0].sent.iter().find(|done| done.wr_id == read.id).map(|done| done.status);
        let expected = [("error", Status::Flushed), ("deregister", Status::LocalProtection)];
        assert_eq!(status, expected.into_iter().find(|case| case.0 == ending).map(|case| case.1));
        assert_eq!((pair.busy_flows(), pair.hosts[0].counter("tid_bytes_copied")), (0, 0));
    }
}

#[test]
fn what_one_queue_pair_left_in_a_flow_stays_out_of_the_next_ones_sink() {
    let mut pair = one_flow();
    let next = pair.qps[0];
    Read::aligned(&mut pair, 0, MIB);
    pair.finish(1);
    let first = pair.add_connection(large_packets());
    Read::aligned(&mut pair, 1, 4 * MIB);
    assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_bytes_placed") > MIB.into()));
    pair.hosts[0].device().control().destroy_qp(first).unwrap();
    pair.run_for(Duration::from_millis(1));
    pair.world.set_isolated(1, true);
    pair.qps[0] = next;
    let read = Read::aligned(&mut pair, 2, MIB);
    assert_eq!(pair.finish(2), Status::RetryExceeded);
    assert!(pair.hosts[0].counter("tid_dropped_stale") > 0);
    assert!(pair.hosts[0].load(read.sink[0]).iter().all(|&byte| byte == 0));
}

#[test]
fn a_silent_peer_loses_its_flow_to_those_that_wait() {
    for timeout in [0, 14] {
        let mut pair = one_flow();
        pair.add_connection(large_packets().map(|both| QpAttributes { timeout, ..both }));
        Read::aligned(&mut pair, 0, MIB);
        pair.finish(1);
        pair.hosts[1].device().control().destroy_qp(pair.qps[1]).unwrap();
        Read::aligned(&mut pair, 1, MIB);
        pair.add_connection(large_packets());
        let read = Read::aligned(&mut pair, 2, MIB);
        pair.run_for(Duration::from_millis(200));
        read.check(&pair);
        assert_eq!(counters(&pair, ["tid_reads", "tid_waits", "tid_fallbacks"]), [3, 1, 1]);
    }
}

#[test]
fn without_a_socket_the_read_is_an_ordinary_one() {
    let mut pair = one_flow();
    pair.network().flow_capacity = None;
    let read = Read::aligned(&mut pair, 0, MIB);
    pair.finish(1);
    read.check(&pair);
    assert_eq!((counters(&pair, ["tid_unconverted_no_socket", "tid_reads"]), pair.busy_flows()), ([1, 0], 0));
}
