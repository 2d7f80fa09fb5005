//! Loss, foreign packets and firewalls on a flow.

use std::collections::BTreeMap;
use std::time::Duration;

use nicless_core::{Caller, Psn, QpMask, QpState};
use nicless_roce::wire::tid::Generation;
use nicless_roce::wire::{Header, Marks, Path, Reth};
use nicless_sim::for_seeds;

use super::*;

/// Sends the flow something that it must not take: junk, or a response that is right but for one thing.
fn intrude(pair: &mut Pair, random: &mut Random) {
    let is_request = |header: &&Header| matches!(header.body, Body::TidRequest(_));
    let latest = pair.network().sent.iter().rev().filter(is_request).nth(random.below(3) as usize).copied();
    let Some(Header { psn, body: Body::TidRequest(request), .. }) = latest else { return };
    let (path, destination) = (pair.path_to(0), pair.number(0));
    let length = request.source.length.min(request.payload.into());
    let response = |generation| {
        let body = Body::TidResponse { generation, last: length == request.source.length };
        Header { service: Service::Rc, destination, psn, marks: Marks::PLAIN, body }
            .to_packet(&vec![0xee; length as usize])
    };
    let (right, stale) = (request.generation, Generation::new(request.generation.get().wrapping_sub(1 << 20)));
    let (mut network, port) = (pair.network(), request.port);
    match random.below(4) {
        0 => network.carry_to(path, port, response(stale), |_| ()),
        1 => network.carry_to(Path { source: path.destination, ..path }, port, response(right), |_| ()),
        2 => network.carry_to(path, port, response(right), |packet| packet[19] ^= 1),
        _ => network
            .carry_to(path, port, vec![0xee; 65_507], |packet| packet.truncate(random.pick(&[0, 7, 900, 65_507]))),
    }
}

fn scenario(seed: u64, totals: &mut BTreeMap<&'static str, u64>) {
    let mut random = Random::new(seed);
    let (link_mtu, path_mtu) =
        random.pick(&[(1500, Mtu::B1024), (9000, Mtu::B4096), (65_536, Mtu::B1024), (65_536, Mtu::B4096)]);
    let (psn, depth) = (Psn::new(random.below(600).wrapping_neg()), random.pick(&[1, 2, 16]));
    let both = QpAttributes { path_mtu, send_psn: psn, receive_psn: psn, requester_depth: depth, ..attributes() };
    let (devices, conditions) =
        (Devices { flows: [Some(2); 2], link_mtu, receive_buffer: None }, Conditions::draw(&mut random));
    let mut pair = Pair::with(seed, conditions, Service::Rc, [both; 2], devices);
    pair.network().flow_capacity = Some(random.pick(&[212_992, 8 << 20]));
    let mut reads = Vec::new();
    // The timeout is long, so that probes leave bad luck no chance.
    let qps: Vec<_> =
        (0..1 + random.below(3)).map(|_| pair.add_connection([QpAttributes { timeout: 18, ..both }; 2])).collect();
    for id in 0..qps.len() as u64 + u64::from(random.below(4)) {
        pair.qps[0] = qps[id as usize % qps.len()];
        let (head, tail) = (PAGE * (1 + random.below(40)), PAGE * (64 + random.below(30)));
        let skew = if random.percent(15) { 8 } else { 0 };
        reads.push(Read::prepare(&mut pair, id, &[(skew, head), (0, tail)]).post(&mut pair));
    }
    let (mut checked, intrusions, began) = (0, random.pick(&[0, 10, 60]), pair.world.now());
    while checked < reads.len() {
        assert!(pair.world.now() < began + Duration::from_secs(600), "stuck in {conditions:?}");
        let limit = pair.world.now() + Duration::from_secs(1);
        pair.world.next_moment(limit);
        if random.percent(intrusions) {
            intrude(&mut pair, &mut random);
        }
        pair.run_for(Duration::ZERO);
        reads.iter().for_each(|read| read.check_so_far(&pair));
        // A queue pair that has never been answered sends no probes, and has only its eight tries.
        if pair.world.now() > began + Duration::from_secs(6) {
            pair.world.change_conditions(|network| network.loss = 0);
        }
        // Right at the completion, and the sink is then the program's again.
        while let Some(done) = pair.hosts[0].sent.get(checked) {
            let read = &reads[done.wr_id as usize];
            read.check(&pair);
            read.sink.iter().for_each(|&sge| _ = pair.hosts[0].fill(sge, &vec![0; sge.length as usize]));
            checked += 1;
        }
    }
    intrude(&mut pair, &mut random);
    pair.run_for(Duration::from_millis(10));
    let (us, blank) = (&pair.hosts[0], vec![0; MIB as usize]);
    let is_blank = |&sge: &Sge| us.load(sge) == blank[..sge.length as usize];
    assert!(reads.iter().flat_map(|read| &read.sink).all(is_blank), "written after the completion");
    assert_eq!(pair.busy_flows(), 0);
    let worker = us.device().worker();
    worker.verbs().counters().by_name().for_each(|(name, count)| *totals.entry(name).or_default() += count);
}

#[test]
fn data_is_right_and_stays_in_its_sink_whatever_else_arrives() {
    let mut totals = BTreeMap::new();
    for_seeds(200, |seed| scenario(seed, &mut totals));
    if std::env::var_os("SEED").is_none() {
        let met =
            ["tid_dropped_stale", "tid_dropped_foreign", "dropped_bad_icrc", "tid_waits", "tid_fallbacks", "probes"];
        assert!(met.iter().all(|name| totals.contains_key(name)), "{totals:?}");
        assert!(totals["tid_bytes_placed"] > totals["tid_bytes_copied"], "{totals:?}");
    }
}

#[test]
fn light_loss_is_repaired_on_the_flow() {
    for_seeds(20, |seed| {
        let (conditions, devices) =
            (Conditions { loss: 1, ..Conditions::default() }, Devices { link_mtu: 1500, ..Devices::default() });
        let mut pair = Pair::with(seed, conditions, Service::Rc, [attributes(); 2], devices);
        let read = Read::aligned(&mut pair, 0, MIB);
        pair.finish(1);
        read.check(&pair);
        let [losses, copied] = counters(&pair, ["sequence_errors", "tid_bytes_copied"]);
        assert!(losses > 0 && copied == 0, "{losses} losses, {copied} bytes copied");
    });
}

#[test]
fn behind_a_firewall_reads_complete_without_a_retry_and_the_flow_is_tried_again_later() {
    for (timeout, retry_count) in [(14, 7), (1, 0), (0, 0)] {
        let mut pair =
            calm(large_packets().map(|both| QpAttributes { timeout, retry_count, ..both }), Devices::default());
        pair.network().flow_mtu = 0;
        let reads = [0, 1, 2, 3, 4, 5].map(|id| Read::aligned(&mut pair, id, MIB));
        pair.run_for(Duration::from_millis(100));
        reads.iter().for_each(|read| read.check(&pair));
        let [fallbacks, skipped, timeouts] =
            counters(&pair, ["tid_fallbacks", "tid_unconverted_unreachable", "timeouts"]);
        assert!(fallbacks > 0 && (fallbacks + skipped, timeouts) == (6, 0));
        pair.network().flow_mtu = usize::MAX;
        pair.run_for(Duration::from_secs(1));
        let read = Read::aligned(&mut pair, 6, MIB);
        pair.finish(7);
        read.check(&pair);
        assert_eq!(pair.hosts[0].counter("tid_bytes_placed"), MIB.into());
    }
}

#[test]
fn a_flow_that_closes_in_mid_read_leaves_the_rest_to_the_ordinary_path() {
    let mut pair = calm(large_packets(), Devices::default());
    let read = Read::aligned(&mut pair, 0, 4 * MIB);
    assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_bytes_placed") > 0));
    pair.network().flow_mtu = 0;
    pair.finish(1);
    read.check(&pair);
    let [placed, copied] = counters(&pair, ["tid_bytes_placed", "tid_bytes_copied"]);
    assert!(copied > 0 && placed + copied == u64::from(4 * MIB));
}

#[test]
fn a_route_narrower_than_its_links_gets_packets_of_the_path_mtu() {
    let mut pair = calm([attributes(); 2], Devices { link_mtu: 9000, ..Devices::default() });
    pair.network().flow_mtu = 1472;
    let read = Read::aligned(&mut pair, 0, MIB);
    pair.finish(1);
    read.check(&pair);
    assert_eq!((requests(&pair).last().unwrap().payload, pair.hosts[0].counter("tid_bytes_copied")), (1024, 0));
}

#[test]
fn a_dead_peer_or_a_source_that_goes_fails_the_read_as_it_would_any_other() {
    for status in [Status::RetryExceeded, Status::RemoteAccess] {
        let mut pair = calm(large_packets(), Devices::default());
        let mut read = Read::prepare(&mut pair, 0, &[(0, 4 * MIB)]);
        let region;
        (region, read.source) = pair.hosts[1].register_again(read.source);
        read.post(&mut pair);
        assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_bytes_placed") > 0));
        match status {
            Status::RetryExceeded => pair.world.set_isolated(1, true),
            _ => pair.hosts[1].device().control().deregister(region).unwrap(),
        }
        assert_eq!((pair.finish(1), pair.busy_flows()), (status, 0));
    }
}

#[test]
fn a_peer_that_is_slower_than_the_timeout_is_asked_for_nothing_twice() {
    let mut pair = calm(large_packets(), Devices::default());
    let read = Read::aligned(&mut pair, 0, 4 * MIB);
    assert!(pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_bytes_placed") > 0));
    for _ in 0..200 {
        pair.world.skip(Duration::from_millis(1));
        pair.hosts[0].poll(Caller::Poller);
    }
    pair.finish(1);
    read.check(&pair);
    assert_eq!(counters(&pair, ["timeouts", "retransmitted_packets", "tid_bytes_copied"]), [2, 0, 0]);
}

#[test]
fn a_bad_key_amid_loss_never_hangs() {
    for_seeds(100, |seed| {
        let conditions = Conditions { loss: 5, reordering: 5, back_pressure: 40, ..Conditions::default() };
        let mut pair = Pair::new(seed, conditions, Service::Rc, large_packets());
        for id in 0..4 {
            let mut read = Read::prepare(&mut pair, id, &[(0, SHORTEST)]);
            read.source.key ^= u32::from(id == 2);
            read.post(&mut pair);
        }
        assert_eq!((pair.finish(4), pair.busy_flows()), (Status::Flushed, 0));
    });
}

#[test]
fn a_request_of_an_unsound_shape_is_dropped() {
    let mut pair = calm([attributes(); 2], Devices { link_mtu: 9000, ..Devices::default() });
    let at = remote(pair.hosts[1].blank(MIB));
    let good =
        Request { source: Reth { at, length: 8192 }, generation: Generation::new(1), port: 50_000, payload: 4096 };
    let lengths = [1000, SHORTEST, u32::MAX].map(|length| Request { source: Reth { at, length }, ..good });
    let payloads = [0, 512, 1028, 9216].map(|payload| Request { payload, ..good });
    for request in lengths.into_iter().chain(payloads).chain([Request { port: 0, ..good }]) {
        assert_eq!(pair.inject(pair.header(0, Body::TidRequest(request)), &[]), []);
    }
    assert_eq!(pair.hosts[1].counter("dropped_bad_header"), 8);
    assert_eq!(pair.inject(pair.header(0, Body::TidRequest(good)), &[]).len(), 2);
}

#[test]
fn a_read_that_is_flushed_leaves_nothing_foreign_in_its_sink() {
    for_seeds(50, |seed| {
        let mut random = Random::new(seed);
        let conditions = Conditions { loss: 10, reordering: 10, ..Conditions::default() };
        let mut pair = Pair::new(seed, conditions, Service::Rc, large_packets());
        let reads = [0, 1].map(|id| Read::aligned(&mut pair, id, 2 * MIB));
        pair.run_until(Duration::from_secs(1), |hosts| hosts[0].counter("tid_requests") > 0);
        for _ in 0..1 + random.below(10) {
            intrude(&mut pair, &mut random);
            pair.run_for(Duration::from_micros(10));
        }
        let (qp, error) = (pair.qps[0], QpAttributes { state: QpState::Error, ..attributes() });
        pair.hosts[0].device().worker().modify_qp(qp, &error, QpMask::STATE).unwrap();
        assert_eq!(pair.finish(2), Status::Flushed);
        reads.iter().for_each(|read| read.check_so_far(&pair));
    });
}
