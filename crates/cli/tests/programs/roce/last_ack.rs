//! Processes that `_exit`, `exec` or are killed right after a completion.

use super::sockets::compile;
use crate::support::{Launch, ROCE, SHM, Sandbox, TwoHosts, take_the_cores, wait_until};

#[test]
fn a_message_that_the_receiver_has_seen_succeeds_however_it_leaves() {
    need!("infiniband/verbs.h");
    for sandbox in [ROCE, SHM].map(Sandbox::new) {
        let (program, _cores) = (compile(&sandbox, "last_ack"), take_the_cores());
        for case in ["the_receiver_leaves_on_a_completion", "the_receiver_leaves_on_an_event"] {
            sandbox.run(&program).arg(case).succeed();
        }
    }
}

/// Runs a case on a host whose link to the other has `rate`, and loses nothing.
fn behind_a_slow_link(rate: &str, case: &str) -> Option<TwoHosts> {
    let (hosts, link, far) = (TwoHosts::new(1500)?, TwoHosts::LINK, TwoHosts::ADDRESSES[1]);
    // Packets that wait for ARP have little room.
    hosts.configure(0, &format!("ip neighbour add {far} lladdr 02:00:00:00:00:01 dev {link}"));
    hosts.configure(0, &format!("tc qdisc add dev {link} root tbf rate {rate} burst 128k limit 64m"));
    let sandbox = hosts.user(0, ROCE);
    sandbox.run(compile(&sandbox, "last_ack")).arg(case).env("FAR_HOST", format!("::ffff:{far}")).succeed();
    Some(hosts)
}

#[test]
fn completed_uc_sends_outlive_their_process() {
    need!("infiniband/verbs.h", "ip", "tc");
    const PACKETS: u32 = 3 * 4096;
    let Some(hosts) = behind_a_slow_link("100mbit", "the_sender_leaves_when_its_uc_sends_have_completed") else {
        return;
    };
    wait_until("every packet has crossed the link", || {
        let report = hosts.configure(0, &format!("tc -s qdisc show dev {}", TwoHosts::LINK));
        let sent = report.split_once(" pkt").and_then(|(before, _)| before.rsplit(' ').next()?.parse::<u32>().ok());
        sent.expect("tc reports the packets sent") >= PACKETS
    });
}

#[test]
fn an_ack_does_not_wait_for_room_in_the_socket() {
    need!("infiniband/verbs.h", "ip", "tc");
    behind_a_slow_link("10kbit", "the_receiver_leaves_while_its_socket_is_full");
}
