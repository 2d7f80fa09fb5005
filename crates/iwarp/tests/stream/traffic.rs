//! Seeded runs between two devices: every operation in both directions, and then damage.

use std::time::Duration;

use nicless_core::{CmEventKind, ConnectOptions, Fault, Operation, QpId, Service, Sge, Tag};
use nicless_iwarp::wire::{ReadyKinds, Role};
use nicless_sim::iwarp::{Tcp, TcpConditions};
use nicless_sim::workload::{self, Mix, Plan};
use nicless_sim::{Cluster, LATENCY, Random, for_seeds, remote};

use crate::peer::{Dialogue, PORT, create_cluster};

type Ends = [(usize, QpId); 2];

/// Host 0 connects to host 1, with a random read depth.
fn connect(seed: u64, conditions: TcpConditions) -> (Cluster<Tcp>, Ends) {
    let mut cluster = create_cluster(seed, conditions, 2);
    let depth = Some(1 + Random::new(seed).below(4) as u8);
    let options = ConnectOptions { requester_depth: depth, responder_depth: depth, ..ConnectOptions::default() };
    let [client, server] = [0, 1].map(|host| &cluster.hosts[host]);
    server.listen(PORT);
    let active = client.connect_with((server.address, PORT).into(), client.create_qp(Service::Rc), options);
    let request = cluster.await_event(1, |event| event.kind == CmEventKind::ConnectRequest);
    let ends = [active, cluster.hosts[1].accept(request.id)].map(|end| (end.host, end.qp));
    ends.iter().for_each(|end| _ = cluster.await_event(end.0, |event| event.kind == CmEventKind::Established));
    (cluster, ends)
}

fn draw_plans(cluster: &Cluster<Tcp>, random: &mut Random, [a, b]: Ends, unit: u32) -> [Plan; 2] {
    let mix = Mix { most_requests: 24, unit, has_bad_keys: false, has_large: false };
    [([a, b], 1), ([b, a], 2)].map(|(ends, number)| Plan::draw(random, &cluster.hosts, ends, number, mix))
}

/// Flips one bit of what is on its way to the initiator, more likely near the front.
fn damage(tcp: &Tcp, random: &mut Random) {
    tcp.flow(0, |flow| {
        if !flow.unread.is_empty() {
            let reach = 1 + random.below(flow.unread.len() as u32);
            flow.unread[random.below(reach) as usize] ^= 1 << random.below(8);
        }
    });
}

#[test]
fn the_random_workload_has_no_wrong_byte_and_no_hang() {
    assert_eq!(workload::check_seeds::<Tcp>(300).1, 0);
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    workload::check_replay::<Tcp>(20);
}

#[test]
fn everything_arrives_intact_and_in_order_however_the_stream_is_split() {
    for_seeds(120, |seed| {
        let random = &mut Random::new(seed);
        let (piece, unit) = [(1, 40), (7, 120), (3000, 8000), (100_000, 60_000)][seed as usize % 4];
        let (mut cluster, ends) = connect(seed, TcpConditions { cuts: 100, piece, ..TcpConditions::draw(random) });
        let mut plans = draw_plans(&cluster, random, ends, unit);
        workload::exchange(&mut cluster, random, &mut plans, |_, _| ());
        for plan in &mut plans {
            plan.check_end(&cluster.hosts);
            assert_eq!(plan.error(), None);
        }
    });
}

#[test]
fn after_a_reset_what_has_completed_has_arrived_and_the_rest_is_flushed() {
    let mut interrupted = 0;
    for_seeds(100, |seed| {
        let random = &mut Random::new(seed);
        let (mut cluster, ends) = connect(seed, TcpConditions::draw(random));
        let (mut plans, mut turns) = (draw_plans(&cluster, random, ends, 4096), 0..random.below(4));
        workload::exchange(&mut cluster, random, &mut plans, |cluster, _| {
            if turns.next().is_none() {
                cluster.backend.reset();
            }
        });
        cluster.backend.reset();
        ends.iter().for_each(|end| _ = cluster.await_event(end.0, |event| event.kind == CmEventKind::Disconnected));
        plans.iter_mut().for_each(|plan| plan.check_end(&cluster.hosts));
        interrupted += usize::from(plans.iter().any(|plan| plan.error().is_some()));
        assert_eq!(ends.map(|(host, qp)| cluster.hosts[host].cause(qp)), [None, None]);
    });
    assert!(interrupted > 50, "{interrupted}");
}

#[test]
fn with_a_crc_no_damaged_byte_is_placed() {
    let mut caught = 0;
    for_seeds(100, |seed| {
        let random = &mut Random::new(seed);
        let mut conditions = TcpConditions { cuts: 100, piece: 3000, ..TcpConditions::draw(random) };
        conditions.path.needs_crc = true;
        let (mut cluster, [(_, qp), (_, peer_qp)]) = connect(seed, conditions);
        let [us, peer] = [0, 1].map(|host| &cluster.hosts[host]);
        let longest = random.pick(&[200, 600, 40_000, 300_000]);
        let fill = |_| -> (Sge, Vec<u8>) {
            let length = random.below(longest);
            let data = random.bytes(length);
            let (source, target) = (peer.store(&data), us.blank(length));
            match random.below(3) {
                0 => us.post(qp, 0, Operation::Read { from: remote(source) }, &[target]),
                1 => peer.post(peer_qp, 0, Operation::Write { to: remote(target), immediate: None }, &[source]),
                _ => {
                    us.post_receive(qp, 0, &[target]);
                    peer.post(peer_qp, 0, Operation::Send { tag: Tag::None }, &[source]);
                }
            }
            (target, data)
        };
        let (contents, tcp): (Vec<_>, _) = ((0..12).map(fill).collect(), cluster.backend.clone());
        cluster.run_for(LATENCY * random.below(2));
        cluster.run_until(Duration::from_secs(1), |_| tcp.flow(0, |flow| !flow.unread.is_empty()));
        damage(&tcp, random);
        cluster.run_for(Duration::from_secs(1));
        caught += usize::from(cluster.hosts[0].cause(qp).is_some_and(|fault| fault.to_string().contains("CRC")));
        for (target, data) in contents {
            assert!(cluster.hosts[0].load(target).iter().zip(data).all(|(found, sent)| [0, sent].contains(found)));
        }
    });
    assert!(caught > 80, "{caught}");
}

/// Valid traffic with a few header bytes changed reaches far more checks than noise does.
#[test]
fn garbage_ends_the_stream_or_is_harmless() {
    let mut failures = 0;
    for_seeds(600, |seed| {
        let random = &mut Random::new(seed);
        let (mut cluster, ends @ [(_, qp), _]) = connect(seed, TcpConditions::CLEAR);
        let mut plans = draw_plans(&cluster, random, ends, 40);
        for _ in 0..12 {
            plans.iter_mut().for_each(|plan| _ = plan.post_some(random, &cluster.hosts));
            if random.percent(50) {
                damage(&cluster.backend, random);
            }
            cluster.run_for(LATENCY);
        }
        if cluster.hosts[0].cause(qp).is_some() {
            failures += 1;
            assert!(cluster.hosts[0].inspect(qp, |qp| qp.sends().head() == qp.sends().tail()), "a request hangs");
        }
    });
    assert!(failures > 100, "{failures}");
}

#[test]
fn noise_is_answered_with_one_terminate() {
    for_seeds(200, |seed| {
        let mut device = Dialogue::new(Role::Responder, Some(ReadyKinds::SEND), seed % 2 == 0);
        assert_eq!(device.tell(&Random::new(seed).bytes(140_000)).len(), 1);
        assert!(matches!(device.cause(), Some(Fault::Connection(_) | Fault::RemoteKey(_))));
    });
}
