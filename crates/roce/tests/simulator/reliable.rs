//! Random RC traffic in both directions, with what the common workload lacks: wrong keys, a cut cable, every
//! MTU and PSNs that wrap. Each message arrives once, whole and in order, or fails with the right status.

use std::time::Duration;

use nicless_core::{Mtu, Psn, QpAttributes, Service, Status};
use nicless_sim::workload::{Mix, Plan, exchange};
use nicless_sim::{Conditions, Random, attributes, for_seeds};

use crate::pair::Pair;

/// Returns whether the retries ran out although the peer was there.
fn scenario(seed: u64) -> bool {
    let mut random = Random::new(seed);
    let (conditions, path_mtu) = (Conditions::draw(&mut random), random.pick(&Mtu::ALL));
    let psns = [(); 2].map(|()| Psn::new(random.below(60).wrapping_neg()));
    let (depth, min_rnr_timer) = (random.pick(&[1, 2, 16]), random.pick(&[1, 6, 12]));
    let both = [0, 1].map(|side| QpAttributes {
        path_mtu,
        min_rnr_timer,
        send_psn: psns[side],
        receive_psn: psns[1 - side],
        requester_depth: depth,
        responder_depth: depth,
        ..attributes()
    });
    let mut pair = Pair::new(seed, conditions, Service::Rc, both);
    let mix = Mix { most_requests: 24, unit: path_mtu.bytes(), has_bad_keys: true, has_large: false };
    let mut plans = [[0, 1], [1, 0]].map(|sides| {
        Plan::draw(&mut random, &pair.hosts, sides.map(|side| (side, pair.qps[side])), 1 + sides[0] as u32, mix)
    });
    exchange(&mut pair, &mut random, &mut plans, |cluster, random| {
        if random.below(200) == 0 {
            cluster.world.set_isolated(0, true);
        }
    });
    // Stragglers must do no harm either.
    pair.run_for(Duration::from_millis(10));

    plans.iter_mut().for_each(|plan| plan.check_end(&pair.hosts));
    let (errors, has_bad_key) = (plans.each_ref().map(Plan::error), plans.iter().any(Plan::has_bad_key));
    let cable_is_cut = pair.world.is_partitioned(0, 1);
    for status in errors.into_iter().flatten() {
        match status {
            Status::RemoteAccess | Status::Flushed if has_bad_key => {}
            Status::RetryExceeded if has_bad_key || cable_is_cut || conditions.loss > 0 => {}
            Status::Flushed if errors.contains(&Some(Status::RetryExceeded)) => {}
            _ => panic!("{status:?} in {conditions:?}: {} / {}", pair.cause(0), pair.cause(1)),
        }
    }
    errors != [None; 2] && !has_bad_key && !cable_is_cut
}

#[test]
fn ten_thousand_seeds_with_loss_duplication_and_reordering() {
    let mut gave_up = 0;
    for_seeds(10_000, |seed| gave_up += u32::from(scenario(seed)));
    // Eight tries in a row can be lost, but an engine that fails to recover would pass that way too.
    assert!(gave_up <= 5, "{gave_up} seeds ran out of retries");
}
