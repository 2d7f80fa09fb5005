//! Random traffic, with late wake-ups, full rings, refused pulls, and stopped and killed peers.

use std::time::Duration;

use nicless_core::{Code, Status};
use nicless_sim::shm::Shm;
use nicless_sim::workload::{self, Mix, Plan};
use nicless_sim::{Conditions, Random, World, for_seeds};

use crate::{Cluster, join};

/// Several rings' worth, on both sides of the size from which payloads go by rendezvous.
const FLOOD: Mix = Mix { most_requests: 40, unit: 20 << 10, has_bad_keys: false, has_large: true };

#[test]
fn connections_carry_every_byte() {
    workload::check_seeds::<Shm>(200);
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    workload::check_replay::<Shm>(20);
}

fn cluster_of(seed: u64) -> (Cluster, Random) {
    let mut random = Random::new(seed);
    (Cluster::new(World::new(seed, Conditions::draw(&mut random)), 2), random)
}

#[test]
fn a_flood_waits_for_a_peer_that_stops_for_longer_than_all_retries() {
    let mut fallen_back = 0;
    for_seeds(30, |seed| {
        let (mut cluster, mut random) = cluster_of(seed);
        let ([a, b], looped) = (join(&cluster, [0, 1]), join(&cluster, [0, 0]));
        let draw = |(ends, number)| Plan::draw(&mut random, &cluster.hosts, ends, number, FLOOD);
        let mut plans = [([a, b], 1), ([b, a], 2), (looped, 3)].map(draw);
        workload::exchange(&mut cluster, &mut random, &mut plans, |cluster, random| {
            if random.percent(20) {
                let host = random.pick(&[0, 1]);
                cluster.set_paused(host, true);
                cluster.run_for(Duration::from_millis(random.pick(&[1, 1, 700])));
                cluster.set_paused(host, false);
            }
        });
        for plan in &mut plans {
            plan.check_end(&cluster.hosts);
            assert_eq!(plan.error(), None);
        }
        fallen_back += cluster.hosts[0].counter("loans_fallen_through");
    });
    assert!(fallen_back > 0 || std::env::var_os("SEED").is_some(), "no pull was ever refused");
}

#[test]
fn requests_to_a_killed_peer_have_arrived_or_fail() {
    let mut failures = 0;
    for_seeds(40, |seed| {
        let (mut cluster, mut random) = cluster_of(seed);
        let ends = join(&cluster, [0, 1]);
        let mut plans = [Plan::draw(&mut random, &cluster.hosts, ends, 1, FLOOD)];
        workload::exchange(&mut cluster, &mut random, &mut plans, |cluster, random| {
            if random.percent(25) {
                cluster.kill(1);
            }
        });
        plans[0].check_end(&cluster.hosts);
        if let Some(status) = plans[0].error() {
            let cause = cluster.hosts[0].cause(ends[0].1).unwrap();
            assert_eq!((status, cause.code()), (Status::RetryExceeded, Code::PeerGone), "{cause}");
            failures += 1;
        }
    });
    assert!(failures > 0 || std::env::var_os("SEED").is_some(), "no peer died in time");
}
