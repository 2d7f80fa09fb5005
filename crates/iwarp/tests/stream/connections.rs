//! The order of connection events, and the time limits, in virtual time.

use std::net::SocketAddr;
use std::time::Duration;

use nicless_core::{CmEventKind, Operation, Status, Tag};
use nicless_iwarp::transport::Errno;
use nicless_iwarp::wire::{Enhanced, ReadyKinds, Role, Setup};
use nicless_sim::iwarp::{Tcp, TcpConditions};
use nicless_sim::{Backend, Cluster, Connection};

use crate::peer::{PORT, create_cluster};

fn listening() -> (Cluster<Tcp>, SocketAddr) {
    let mut conditions = TcpConditions::CLEAR;
    conditions.path.needs_crc = true;
    let cluster = create_cluster(0, conditions, 2);
    cluster.hosts[1].listen(PORT);
    let address = (cluster.hosts[1].address, PORT).into();
    (cluster, address)
}

fn connected() -> (Cluster<Tcp>, SocketAddr, [Connection; 2]) {
    let (mut cluster, address) = listening();
    let ends = cluster.connect(0, 1, PORT).unwrap();
    (cluster, address, ends)
}

/// The event's status, and how many ms have passed since the beginning.
fn await_kind(cluster: &mut Cluster<Tcp>, host: usize, kind: CmEventKind) -> (i32, u128) {
    (cluster.await_event(host, |event| event.kind == kind).status, cluster.world.elapsed().as_millis())
}

#[test]
fn a_port_without_a_listener_is_tried_for_half_a_second() {
    let (mut cluster, address) = listening();
    cluster.hosts[0].connect((address.ip(), PORT + 1).into());
    assert_eq!(await_kind(&mut cluster, 0, CmEventKind::Rejected), (-Errno::CONNREFUSED.raw_os_error(), 500));
}

#[test]
fn a_host_that_does_not_acknowledge_the_request_is_unreachable_after_20_s() {
    let (mut cluster, address) = listening();
    cluster.world.set_isolated(1, true);
    cluster.hosts[0].connect(address);
    assert_eq!(await_kind(&mut cluster, 0, CmEventKind::Unreachable), (-Errno::TIMEDOUT.raw_os_error(), 20_000));
}

/// As siw's, the reply grants one kind of ready-to-receive, so the initiator pauses after it.
#[test]
fn a_reply_may_come_in_the_same_turn_as_room_for_the_request() {
    let mut cluster = create_cluster(0, TcpConditions::CLEAR, 1);
    let address = (cluster.backend.address(1), PORT).into();
    cluster.backend.listen(1, address);
    cluster.world.change_conditions(|network| network.back_pressure = 100);
    cluster.hosts[0].connect(address);
    cluster.world.change_conditions(|network| network.back_pressure = 0);
    let enhanced = Some(Enhanced { ird: 1, ord: 1, ready: Some(ReadyKinds::WRITE) });
    let reply = Setup { revision: 2, markers: false, crc: false, rejected: false, enhanced, private_data: Vec::new() };
    cluster.backend.inject(0, &reply.encode(Role::Responder));
    assert_eq!(await_kind(&mut cluster, 0, CmEventKind::Established), (0, 100));
}

#[test]
fn a_stopped_listener_is_waited_for() {
    let (mut cluster, address) = listening();
    cluster.set_paused(1, true);
    cluster.hosts[0].connect(address);
    cluster.run_for(Duration::from_secs(3600));
    cluster.set_paused(1, false);
    let request = cluster.await_event(1, |event| event.kind == CmEventKind::ConnectRequest);
    cluster.hosts[1].accept(request.id);
    assert_eq!(await_kind(&mut cluster, 0, CmEventKind::Established), (0, 3_600_000));
}

#[test]
fn a_connection_that_sends_no_request_is_closed_after_5_s() {
    let (mut cluster, address) = listening();
    let _socket = cluster.backend.connect(2, (cluster.backend.address(2), PORT).into(), address);
    assert!(cluster.run_until(Duration::from_secs(60), |hosts| hosts[1].counter("dropped_stranger") == 1));
    assert_eq!(cluster.world.elapsed().as_millis(), 5000);
}

#[test]
fn a_disconnect_waits_2_s_for_a_stopped_peer() {
    let (mut cluster, _, [client, _]) = connected();
    cluster.set_paused(1, true);
    cluster.hosts[0].disconnect(client.id);
    assert_eq!(await_kind(&mut cluster, 0, CmEventKind::Disconnected), (0, 2000));
}

#[test]
fn a_queue_pair_fails_when_the_peers_host_has_been_silent_for_30_s() {
    let (mut cluster, _, [client, _]) = connected();
    cluster.world.set_isolated(1, true);
    cluster.hosts[0].post(client.qp, 0, Operation::Send { tag: Tag::None }, &[]);
    let (_, milliseconds) = await_kind(&mut cluster, 0, CmEventKind::Disconnected);
    assert!((30_000..=35_000).contains(&milliseconds), "{milliseconds}");
    assert!(cluster.hosts[0].cause(client.qp).unwrap().to_string().contains("answered nothing"));
    assert_eq!(cluster.hosts[0].sent[0].status, Status::Flushed);
}

#[test]
fn a_request_does_not_overtake_the_end_of_the_connection_before_it() {
    let (mut cluster, address, [client, _]) = connected();
    cluster.set_paused(1, true);
    cluster.hosts[0].disconnect(client.id);
    cluster.hosts[0].connect(address);
    cluster.run_for(Duration::from_millis(1));
    cluster.set_paused(1, false);
    cluster.run_for(Duration::from_millis(1));
    let kinds: Vec<_> = cluster.hosts[1].cm_events.iter().map(|event| event.kind).collect();
    assert_eq!(kinds, [CmEventKind::Disconnected, CmEventKind::ConnectRequest]);
}
