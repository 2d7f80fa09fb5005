//! The iWARP port mapper, against the iwpmd that `tests/iwarp/card.py` plays.

use super::actors::{NEAR, Place, Stage, listening, resume, stop, wait_for_word};
use crate::support::{Launch, wait_until};

const NEAR_IPV6: &str = "fd47:91::1";

fn answers(stage: &Stage, place: Place, question: &str) -> String {
    stage.card(place, &format!("ask {question}")).succeed().stdout.trim().into()
}

#[test]
fn a_client_connects_where_the_mapper_says_or_else_to_the_plain_port() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    for (place, address, manner) in [
        (Place::Far, NEAR, "moves"),
        (Place::Far, NEAR_IPV6, "moves"),
        (Place::Loopback, "127.0.0.2", "moves"),
        (Place::Far, NEAR, "slow"),
        (Place::Far, NEAR, "loses"),
        (Place::Far, NEAR, "rejects"),
        (Place::Far, NEAR, "drops"),
    ] {
        let card = listening(stage.card(Place::Near, &format!("listen irdma {address} 7000 accept {manner}")));
        stage.actor(place, &format!("churn {address} 7000 2 follows")).succeed();
        if !matches!(manner, "rejects" | "drops") {
            wait_for_word(&card, "acknowledged");
        }
    }
}

#[test]
fn the_mapper_answers_for_listeners_and_only_on_their_interface() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    let _hidden = listening(stage.actor(Place::Loopback, "listen 0.0.0.0 7002 accept"));
    assert_eq!(answers(&stage, Place::Loopback, "127.0.0.9 7002 7003"), "7002 None");
    let probe = format!(
        "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.connect(('{NEAR}', 3935)); s.send(bytes(64)); s.recv(1)"
    );
    stage.hosts.configure(1, &format!("timeout 60 python3 -c \"{probe}\" 2>&1 | grep refused"));

    let mut command = stage.actor(Place::Near, &format!("listen :: 7000 listen {NEAR} 7001 reject"));
    command.env("NICLESS_LOG", "info");
    let server = listening(command);
    wait_until("both listen", || server.stdout().lines().count() == 2);
    stage.card(Place::Far, &format!("garble {NEAR}")).succeed();
    assert_eq!(answers(&stage, Place::Far, &format!("{NEAR} 7000 7001 7002")), "7000 7001 None");
    assert_eq!(answers(&stage, Place::Far, &format!("{NEAR_IPV6} 7000 7001")), "7000 None");
    stage.card(Place::Far, &format!("connect irdma {NEAR} 7000")).succeed();
    server.finish().expect_status(0).expect_complaint("dropped_port_mapper=5");
}

#[test]
fn any_process_that_runs_answers_for_all() {
    need!("rdma/rdma_cma.h", "ss", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    let server = |port| listening(stage.actor(Place::Near, &format!("listen {NEAR} {port} accept")));
    let listeners = || answers(&stage, Place::Far, &format!("{NEAR} 7000 7001 7002"));
    let first = server(7000);
    stop(&first);
    let second = server(7001);
    assert_eq!(listeners(), "7000 7001 None");

    // The first cannot get the second's socket now, and binds a newer one.
    stop(&second);
    let inodes = || -> Vec<String> {
        let sockets = stage.hosts.configure(0, "ss -Hlune sport = :3935");
        sockets.split_whitespace().filter(|word| word.starts_with("ino:")).map(String::from).collect()
    };
    let before = inodes();
    resume(&first);
    wait_until("it has taken over", || inodes().iter().any(|inode| !before.contains(inode)));
    assert_eq!(listeners(), "7000 7001 None");

    resume(&second);
    let mut all = [first, second, server(7002)];
    wait_until("all hold one socket", || inodes().len() == 1);
    for running in 0..all.len() {
        let others = || all.iter().enumerate().filter(|&(index, _)| index != running).map(|(_, other)| other);
        others().for_each(stop);
        assert_eq!(listeners(), "7000 7001 7002");
        others().for_each(resume);
    }
    all[2].kill();
    assert_eq!(listeners(), "7000 7001 None");
}

#[test]
fn a_listener_beside_iwpmd_leaves_it_the_port_and_is_reached() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    let _iwpmd = listening(stage.card(Place::Near, "listen irdma 127.0.0.1 7000 accept rejects"));
    let server = listening(stage.actor(Place::Near, &format!("listen {NEAR} 7000 accept await-end")));
    assert_eq!(answers(&stage, Place::Far, &format!("{NEAR} 7000")), "None");
    stage.actor(Place::Far, &format!("connect {NEAR} 7000 disconnect")).succeed();
    server.finish().expect_status(0);
}
