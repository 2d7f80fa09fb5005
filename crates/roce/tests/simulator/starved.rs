//! Processes that wait for a processor: they are not flooded, and do not blame their peers.

use std::time::Duration;

use nicless_core::{Caller, Operation, QpAttributes, QpId, Service, Status};
use nicless_sim::{attributes, remote};

use crate::pair::{Devices, Pair};

const SMALL_SOCKET: usize = 20_000;
/// How many short packets the budget for such a socket holds.
const BUDGET: usize = 15;

/// `count` queue pairs that have each been answered once, on a device with a socket of this size.
fn connections(count: usize, socket: usize, timeout: u8) -> (Pair, Vec<QpId>) {
    let both = [QpAttributes { timeout, ..attributes() }; 2];
    let mut pair = Pair::calm_with(Service::Rc, both, Devices { receive_buffer: Some(socket), ..Devices::default() });
    let all: Vec<_> = (0..count).map(|_| pair.add_connection(both)).collect();
    write_on(&mut pair, &all);
    assert_eq!(pair.finish(count), Status::Success);
    pair.hosts[0].sent.clear();
    pair.network().sent.clear();
    (pair, all)
}

fn write_on(pair: &mut Pair, all: &[QpId]) {
    let (local, to) = (pair.hosts[0].blank(8), remote(pair.hosts[1].blank(8)));
    for &qp in all {
        pair.qps[0] = qp;
        pair.post(0, 0, Operation::Write { to, immediate: None }, local);
    }
}

#[test]
fn a_silent_peer_is_sent_ever_less_and_all_goes_on_when_it_is_back() {
    let (mut pair, all) = connections(400, SMALL_SOCKET, 18);
    pair.world.change_conditions(|network| network.loss = 100);
    write_on(&mut pair, &all);
    pair.run_for(Duration::from_millis(900));
    // One budget at once, and one more after 32, 96, 224 and 480 ms.
    let probes = pair.hosts[0].counter("probes") as usize;
    assert_eq!(((pair.network().sent.len() - probes).div_ceil(BUDGET), probes), (5, 64));
    pair.world.change_conditions(|network| network.loss = 0);
    pair.finish(all.len());
    assert!(pair.hosts[0].sent.iter().all(|done| done.status == Status::Success));
}

#[test]
fn queue_pairs_without_a_timeout_recover_although_probes_are_rationed() {
    let (mut pair, all) = connections(200, 8 << 20, 0);
    pair.world.change_conditions(|network| network.loss = 100);
    write_on(&mut pair, &all);
    pair.run_for(Duration::from_secs(5));
    pair.world.change_conditions(|network| network.loss = 0);
    assert_eq!(pair.finish(all.len()), Status::Success);
}

#[test]
fn no_timeout_counts_while_answers_may_lie_unread() {
    let (mut pair, all) = connections(1, SMALL_SOCKET, 14);
    pair.world.change_conditions(|network| network.loss = 100);
    write_on(&mut pair, &all);
    pair.world.skip(Duration::from_secs(1));
    for behind in [true, false] {
        pair.network().behind = behind;
        pair.hosts[0].poll(Caller::Poller);
        assert_eq!(pair.hosts[0].counter("timeouts"), u64::from(!behind));
    }
}
