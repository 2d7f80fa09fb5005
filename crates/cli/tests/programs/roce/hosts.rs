//! Between two network namespaces.

use super::total;
use crate::behaviour::{compile, expect_nearly_all, tally};
use crate::stock::{Ends, converse, perftest, pingpongs};
use crate::support::{Launch, ROCE, TwoHosts, take_the_cores};

/// Tests within one process never touch the link, so only the others run.
fn behaviour(hosts: &TwoHosts) {
    let sandbox = hosts.administrator(0, ROCE);
    let suite = compile(&sandbox);
    let everything_that_crosses =
        ["atomic.", "builder.", "error.", "retry.", "srq.", "transfer.", "unreliable.", "window."];
    for (gid, names) in [("0", &everything_that_crosses[..]), ("1", &["transfer.send_sizes/send/", "unreliable."])] {
        let mut command = sandbox.run(&suite);
        command.args(["--peer-netns", &hosts.namespace(1), "--gid", gid]);
        expect_nearly_all(tally(command.args(names.iter().map(|name| format!("{name}*/processes")))));
    }
}

fn everything(hosts: Option<TwoHosts>, active_mtu: &str) {
    let Some(hosts) = hosts else { return };
    behaviour(&hosts);
    let [server, client] = [0, 1].map(|side| hosts.user(side, ROCE));
    let ends = Ends { server: &server, client: &client, address: TwoHosts::ADDRESSES[0] };
    pingpongs(ends);
    perftest(ends, false);
    let report = converse(ends, "ib_write_bw", &["-n", "5"]);
    assert!(report.contains(active_mtu), "{report}");
}

#[test]
fn at_mtu_1500() {
    need!("infiniband/verbs.h", "ibv_rc_pingpong", "ib_send_bw", "ip");
    everything(TwoHosts::new(1500).map(TwoHosts::without_offload), "1024[B]");
}

#[test]
fn at_mtu_9000() {
    need!("infiniband/verbs.h", "ibv_rc_pingpong", "ib_send_bw", "ip");
    everything(TwoHosts::new(9000), "4096[B]");
}

#[test]
fn data_stays_right_when_one_packet_in_a_hundred_is_dropped() {
    need!("infiniband/verbs.h", "ip", "nft");
    let Some(hosts) = TwoHosts::new(1500).map(TwoHosts::without_offload) else { return };
    for side in 0..2 {
        let rule = format!("iifname {} udp dport 4791 numgen random mod 100 0 drop", TwoHosts::LINK);
        let chain = "add chain inet loss input { type filter hook input priority 0; }";
        hosts.configure(side, &format!("nft 'add table inet loss; {chain}; add rule inet loss input {rule}'"));
    }
    let sandbox = hosts.administrator(0, ROCE);
    let mut suite = sandbox.run(compile(&sandbox));
    suite.args([
        "--peer-netns",
        &hosts.namespace(1),
        "transfer.*_sizes/*/rc/processes",
        "transfer.read_sizes/*/processes",
    ]);
    suite.args(["transfer.both_directions*/processes", "transfer.mixed*/processes", "atomic.*/processes"]);
    let _cores = take_the_cores();
    let log = suite.env("NICLESS_LOG", "info").succeed().stderr;
    assert!(total(&log, "retransmitted_packets") > 0, "{log}");
}
