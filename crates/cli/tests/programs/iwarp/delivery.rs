//! What a completion promises, and what a connection outlasts.

use std::time::Duration;

use super::actors::{NEAR, Place, Stage, WAYS, listening, resume, stop, wait_for_word, wait_until_stopped};
use crate::support::{Launch, wait_until};

fn number_after(word: &str, text: &str) -> u32 {
    let line = text.lines().find_map(|line| line.strip_prefix(word));
    line.unwrap_or_else(|| panic!("no {word:?} in {text:?}")).split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn what_completed_reaches_a_stopped_receiver_however_the_sender_ends() {
    need!("rdma/rdma_cma.h", "ip", "nsenter");
    let Some(stage) = Stage::new() else { return };
    let endings =
        ["send disconnect", "write destroy", "send exit", "write _exit", "send exec", "write kill", "send kill"];
    let mut pairs = Vec::new();
    for ((here, address, there), ending) in WAYS.into_iter().flat_map(|way| endings.map(|ending| (way, ending))) {
        let at = format!("{address} {}", 7000 + pairs.len());
        let receiver = listening(stage.actor(here, &format!("listen {at} accept stop count")));
        let sender = stage.actor(there, &format!("connect {at} stop {ending}")).start();
        wait_until_stopped(&receiver);
        resume(&sender);
        pairs.push((receiver, sender, format!("{ending} to {address}")));
    }
    for (receiver, sender, what) in pairs {
        let completed = number_after("completed", &sender.finish().stdout);
        resume(&receiver);
        let arrived = number_after("arrived", &receiver.finish().expect_status(0).stdout);
        assert!(0 < completed && completed <= arrived, "{what}: {completed} completed, and {arrived} arrived");
    }
}

/// After a dialogue Linux delays its ACKs, and a socket that closes with bytes unread sends only a reset.
#[test]
fn what_was_received_succeeds_although_the_receiver_dies_at_once() {
    need!("rdma/rdma_cma.h", "ip", "nsenter");
    let Some(stage) = Stage::new() else { return };
    for (here, address, there) in WAYS {
        for ending in ["kill", "_exit", "exec", "destroy"] {
            let _receiver =
                listening(stage.actor(here, &format!("listen {address} 7000 accept echo 30 receive {ending}")));
            stage.actor(there, &format!("connect {address} 7000 ping 30 burst")).succeed();
        }
    }
}

/// The kernel counts each ACK that its timer had to send, 40 ms late.
#[test]
fn a_send_that_gets_no_answer_does_not_wait_for_a_delayed_ack() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "nstat");
    const ROUNDS: usize = 40;
    let Some(stage) = Stage::new() else { return };
    let (asking, answering) = ("ping 2 tell ".repeat(ROUNDS), "echo 2 receive ".repeat(ROUNDS));
    for (here, address, there) in WAYS {
        let _server = listening(stage.actor(here, &format!("listen {address} 7000 accept {answering} await-end")));
        stage.actor(there, &format!("connect {address} 7000 {asking}")).succeed();
    }
    let counters = stage.hosts.configure(0, "nstat -asz TcpExtDelayedACKs");
    assert!(number_after("TcpExtDelayedACKs", &counters) < ROUNDS as u32 / 2, "{counters}");
}

#[test]
fn a_connection_works_in_a_sandbox_without_descriptors() {
    need!("rdma/rdma_cma.h", "ip", "nsenter");
    let Some(stage) = Stage::new() else { return };
    for (here, address, there) in WAYS {
        let receiver = listening(stage.actor(here, &format!("listen {address} 7000 accept sandbox echo 3 count")));
        stage.actor(there, &format!("connect {address} 7000 sandbox ping 3 write-all disconnect")).succeed();
        assert_eq!(number_after("arrived", &receiver.finish().expect_status(0).stdout), 200);
    }
}

/// The server also insists that each connection's events come before the next one's request.
#[test]
fn connections_one_after_another_never_run_out_of_ports() {
    need!("rdma/rdma_cma.h", "ip", "nsenter");
    let Some(stage) = Stage::new() else { return };
    for side in 0..2 {
        stage.hosts.configure(side, "echo 40000 40019 > /proc/sys/net/ipv4/ip_local_port_range");
    }
    for (here, address, there) in WAYS {
        for (client, server) in [("leads", "follows"), ("follows", "leads"), ("leads", "leads")] {
            let serving = listening(stage.actor(here, &format!("listen {address} 7000 serve 100 {server}")));
            stage.actor(there, &format!("churn {address} 7000 100 {client}")).succeed();
            serving.finish().expect_status(0);
        }
    }
}

#[test]
fn a_wildcard_listener_takes_an_address_that_comes_later() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "ss");
    let Some(stage) = Stage::new() else { return };
    stage.hosts.configure(0, "ip address flush dev cable");
    let server = listening(stage.actor(Place::Near, "listen :: 7000 accept await-end"));
    stage.hosts.configure(0, &format!("ip address add {NEAR}/24 dev cable"));
    wait_until("it listens there", || stage.hosts.configure(0, "ss -Hltn").contains(NEAR));
    stage.actor(Place::Far, &format!("connect {NEAR} 7000 disconnect")).succeed();
    server.finish().expect_status(0);
}

#[test]
#[ignore = "it must outwait every time limit, which takes 45 s"]
fn a_stopped_peer_is_waited_for_at_every_step_and_a_dead_host_is_not() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "ss", "tc");
    let (Some(stage), Some(doomed)) = (Stage::new(), Stage::new()) else { return };
    let start = |stage: &Stage, port: u16, server: &str| {
        let server = listening(stage.actor(Place::Near, &format!("listen {NEAR} {port} {server}")));
        (server, stage.actor(Place::Far, &format!("connect {NEAR} {port} stop write-all disconnect")))
    };
    let (full, mut command) = start(&stage, 7000, "accept stop count");
    let filling = command.start();
    wait_until_stopped(&full);
    resume(&filling);

    let (deaf, mut command) = start(&stage, 7001, "stop accept count");
    wait_until_stopped(&deaf);
    let asking = command.start();

    // Its reply finds the client stopped, and so gets no ready-to-receive message.
    let (replying, mut command) = start(&stage, 7002, "stop accept count");
    wait_until_stopped(&replying);
    let unready = command.start();
    wait_until("the request has come", || {
        stage.hosts.configure(0, "ss -Htn sport = :7002").split_whitespace().nth(1).is_some_and(|unread| unread != "0")
    });
    stop(&unready);
    resume(&replying);

    let (_lost, mut command) = start(&doomed, 7000, "accept stop");
    let abandoned = command.start();
    wait_for_word(&abandoned, "connected");
    doomed.hosts.configure(0, "tc qdisc add dev cable root pfifo limit 0");
    resume(&abandoned);

    std::thread::sleep(Duration::from_secs(45));
    [&full, &deaf, &unready].into_iter().for_each(resume);
    for client in [&asking, &unready] {
        wait_for_word(client, "connected");
        resume(client);
    }
    for (server, client) in [(full, filling), (deaf, asking), (replying, unready)] {
        assert_eq!(number_after("completed", &client.finish().expect_status(0).stdout), 200);
        assert_eq!(number_after("arrived", &server.finish().expect_status(0).stdout), 200);
    }
    assert_eq!(number_after("completed", &abandoned.finish().expect_complaint("answered nothing for 30 s").stdout), 0);
}
