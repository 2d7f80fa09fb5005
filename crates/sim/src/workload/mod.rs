//! One random workload for every transport: hosts connect through the connection manager, exchange
//! SENDs, WRITEs, READs and atomics while the network misbehaves, and disconnect.

mod plan;

use std::time::Duration;

use nicless_core::{CmEvent, CmEventKind, Status};
pub use plan::{Mix, Plan};

use crate::{Backend, Cluster, Conditions, Connection, Host, Random, World, for_seeds};

const PORT: u16 = 7471;
/// Longer than all retries together.
const HANG: Duration = Duration::from_secs(120);

/// Runs the seeds below `count`, or those that `SEED` names, and returns how many there were and how
/// many of them lost a connection to bad luck.
///
/// # Panics
/// At a wrong byte, a wrong completion or a hang.
pub fn check_seeds<B: Backend>(count: u64) -> (u64, u64) {
    let (mut seeds, mut gave_up) = (0, 0);
    for_seeds(count, |seed| {
        seeds += 1;
        gave_up += u64::from(!run(&mut create_cluster::<B>(seed), seed));
    });
    // Every retry of a message can be lost, but a transport that fails to recover would pass that way too.
    assert!(gave_up <= 1 + seeds / 2000, "{gave_up} of {seeds} seeds ran out of retries");
    (seeds, gave_up)
}

/// Checks that each seed below `count` gives the same trace twice, and not that of the seed before.
pub fn check_replay<B: Backend>(count: u64) {
    let mut earlier = String::new();
    for_seeds(count, |seed| {
        let [first, second] = [(); 2].map(|()| {
            let mut cluster = create_cluster::<B>(seed);
            cluster.world.record_trace();
            run(&mut cluster, seed);
            cluster.world.take_trace()
        });
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert!(first == second, "the traces part at {difference:#?}");
        assert!(first != earlier, "the seed makes no difference");
        earlier = first;
    });
}

fn create_cluster<B: Backend>(seed: u64) -> Cluster<B> {
    let mut random = Random::new(!seed);
    Cluster::new(World::new(seed, Conditions::draw(&mut random)), random.pick(&[2, 2, 2, 3]))
}

/// Returns false if a connection ran out of retries.
fn run<B: Backend>(cluster: &mut Cluster<B>, seed: u64) -> bool {
    let mut random = Random::new(seed);
    let may_give_up = B::CAN_GIVE_UP && cluster.world.conditions().loss > 0;
    let count = cluster.hosts.len();
    cluster.hosts.iter().for_each(|host| _ = host.listen(PORT));
    let mut connections = Vec::new();
    for _ in 0..random.pick(&[1, 1, 2, 3]) {
        let client = random.below(count as u32) as usize;
        match cluster.connect(client, (client + 1) % count, PORT) {
            Ok(ends) => connections.push(ends),
            Err(event) if may_give_up && event.kind == CmEventKind::Unreachable => return false,
            Err(event) => panic!("no connection: {event:?}"),
        }
    }

    let mix =
        Mix { most_requests: 16, unit: random.pick(&[64, 256, 1024, 4096]), has_bad_keys: false, has_large: true };
    let directions = connections.iter().flat_map(|&[a, b]| [[a, b], [b, a]].map(|it| it.map(|end| (end.host, end.qp))));
    let mut plans: Vec<_> =
        directions.zip(1..).map(|(ends, number)| Plan::draw(&mut random, &cluster.hosts, ends, number, mix)).collect();
    exchange(cluster, &mut random, &mut plans, disturb);
    connections.iter().for_each(|&ends| disconnect(cluster, &mut random, ends));
    // Stragglers must do no harm either.
    cluster.run_for(Duration::from_millis(10));

    plans.iter_mut().for_each(|plan| plan.check_end(&cluster.hosts));
    let errors: Vec<_> = plans.iter().filter_map(Plan::error).collect();
    let is_bad_luck = |status: &Status| may_give_up && matches!(status, Status::RetryExceeded | Status::Flushed);
    assert!(errors.iter().all(is_bad_luck), "{errors:?} in {:?}", cluster.world.conditions());
    errors.is_empty()
}

/// Posts the plans a few requests at a time, with `meddle` in between, and runs until all are done.
pub fn exchange<B: Backend>(
    cluster: &mut Cluster<B>,
    random: &mut Random,
    plans: &mut [Plan],
    mut meddle: impl FnMut(&mut Cluster<B>, &mut Random),
) {
    let check = |plans: &mut [Plan], hosts: &[Host]| {
        plans.iter_mut().for_each(|plan| plan.check_progress(hosts));
        plans.iter().all(Plan::is_done)
    };
    while plans.iter_mut().map(|plan| plan.post_some(random, &cluster.hosts)).filter(|is_posted| !is_posted).count() > 0
    {
        cluster.run_until(Duration::from_micros(random.pick(&[0, 15, 100, 3000])), |hosts| check(plans, hosts));
        meddle(cluster, random);
    }
    assert!(cluster.run_until(HANG, |hosts| check(plans, hosts)), "a hang in {:?}", cluster.world.conditions());
}

/// Now and then cuts a host off or pauses it, for less than a connection's retries last.
fn disturb<B: Backend>(cluster: &mut Cluster<B>, random: &mut Random) {
    let (host, span) =
        (random.below(cluster.hosts.len() as u32) as usize, Duration::from_millis(random.pick(&[1, 40])));
    let set: fn(&mut Cluster<B>, usize, bool) = match random.below(30) {
        0 => |cluster, host, on| cluster.world.set_isolated(host, on),
        1 => Cluster::set_paused,
        _ => return,
    };
    set(cluster, host, true);
    cluster.run_for(span);
    set(cluster, host, false);
}

/// Either end begins, or both do. Each must hear of it, and get back a receive that it has left posted.
fn disconnect<B: Backend>(cluster: &mut Cluster<B>, random: &mut Random, ends: [Connection; 2]) {
    ends.iter().for_each(|end| cluster.hosts[end.host].post_receive(end.qp, 0, &[]));
    let begins = random.pick(&[[true, false], [false, true], [true, true]]);
    ends.iter().zip(begins).filter(|it| it.1).for_each(|(end, _)| cluster.hosts[end.host].disconnect(end.id));
    // An end that has begun is heard last, since a transport may wait for the other to follow.
    for side in if begins[0] { [1, 0] } else { [0, 1] } {
        let end = ends[side];
        cluster.await_event(end.host, |event: &CmEvent| event.id == end.id && event.kind == CmEventKind::Disconnected);
        cluster.hosts[end.host].disconnect(end.id);
    }
    cluster.run_for(Duration::ZERO);
    for end in ends {
        let (host, number) = (&cluster.hosts[end.host], cluster.hosts[end.host].number(end.qp));
        let spare = host.received.iter().rfind(|done| done.qp == number).map(|done| (done.wr_id, done.status));
        assert_eq!(spare, Some((0, Status::Flushed)));
        host.device().control().destroy_qp(end.qp).unwrap();
        host.device().connections().destroy_cm_id(end.id).unwrap();
    }
}
