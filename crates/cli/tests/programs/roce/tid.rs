//! TID READ on real sockets. The C program checks the data, and these tests what the device counted.

use super::sockets::{compile, refusing};
use super::total;
use crate::support::{Launch, ROCE, Sandbox, TwoHosts, free_tcp_port, take_the_cores};

/// What `shapes_that_qualify` reads.
const QUALIFIED_BYTES: u64 = (3 << 19) + 2 * 4096;

/// The log of a run.
struct Counters(String);

impl Counters {
    fn of(sandbox: &Sandbox, case: &str, settings: &[(&str, &str)]) -> Self {
        let mut command = sandbox.run(compile(sandbox, "tid_read"));
        let _cores = take_the_cores();
        Self(command.arg(case).env("NICLESS_LOG", "info").envs(settings.iter().copied()).succeed().stderr)
    }

    #[track_caller]
    fn expect(&self, counts: &[(&str, u64)]) {
        counts.iter().for_each(|&(name, count)| assert_eq!(total(&self.0, name), count, "{name} in {}", self.0));
    }

    #[track_caller]
    fn expect_some(&self, names: &[&str]) {
        names.iter().for_each(|name| assert!(total(&self.0, name) > 0, "no {name} in {}", self.0));
    }
}

#[track_caller]
fn expect_conversion(sandbox: &Sandbox) {
    let placed =
        [("tid_reads", 3), ("tid_bytes_placed", QUALIFIED_BYTES), ("tid_bytes_copied", 0), ("sequence_errors", 0)];
    Counters::of(sandbox, "shapes_that_qualify", &[]).expect(&placed);
}

/// A network namespace of its own, whose loopback interface `script` has changed.
fn on_private_loopback(script: &str, check: impl FnOnce(&Sandbox)) {
    let Some(hosts) = TwoHosts::new(1500) else { return };
    hosts.configure(0, script);
    check(&hosts.user(0, ROCE).on_interface("lo"));
}

#[test]
fn reads_that_qualify_are_converted_and_the_others_are_counted_by_reason() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(ROCE);
    expect_conversion(&sandbox);
    Counters::of(&sandbox, "the_reader_sleeps", &[]).expect(&[("tid_bytes_placed", 2 << 20)]);
    Counters::of(&sandbox, "shapes_that_just_miss", &[]).expect(&[
        ("tid_reads", 0),
        ("tid_unconverted_short", 1),
        ("tid_unconverted_length", 2),
        ("tid_unconverted_alignment", 3),
    ]);
    let off = Counters::of(&sandbox, "shapes_that_qualify", &[("NICLESS_NO_TID", "1")]);
    off.expect(&[("tid_unconverted_off", 3), ("tid_bytes_copied", QUALIFIED_BYTES)]);
}

#[test]
fn ipv6_and_smaller_links_convert_them_too() {
    need!("infiniband/verbs.h", "ip");
    on_private_loopback("ip address delete 127.0.0.1/8 dev lo", expect_conversion);
    for link in ["mtu 9000", "mtu 1500", "mtu 1500 gso_max_segs 1"] {
        on_private_loopback(&format!("ip link set lo {link}"), expect_conversion);
    }
}

#[test]
fn perftest_is_converted_with_and_without_the_connection_manager() {
    need!("ib_read_bw");
    let sandbox = Sandbox::new(ROCE);
    for manager in [None, Some("-R")] {
        let (_cores, port) = (take_the_cores(), free_tcp_port());
        let command = || {
            let mut command = sandbox.run("ib_read_bw");
            command.args(["-F", "-s", "1048576", "-n", "50", "-p", &port.to_string()]).args(manager);
            command
        };
        let server = command().start();
        match manager {
            None => server.wait_until_listening(port),
            Some(_) => super::cm::wait_until_listening(&server, port),
        }
        let client = command().arg("127.0.0.1").env("NICLESS_LOG", "info").succeed();
        server.finish().expect_status(0);
        Counters(client.stderr).expect(&[("tid_reads", 50), ("tid_bytes_placed", 50 << 20)]);
    }
}

#[test]
fn strangers_loss_and_reordering_leave_the_data_right_and_in_its_sink() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(ROCE);
    let calm = Counters::of(&sandbox, "strangers_write_to_the_flow", &[]);
    calm.expect_some(&["tid_dropped_foreign", "tid_dropped_stale"]);
    calm.expect(&[("tid_reads", 41), ("tid_bytes_copied", 0)]);
    let faults = [("NICLESS_FAULT", "drop=2%,reorder=2%,duplicate=2%,corrupt=1%,seed=1")];
    let stormy = Counters::of(&sandbox, "strangers_write_to_the_flow", &faults);
    stormy.expect_some(&["tid_bytes_placed", "sequence_errors", "dropped_bad_icrc"]);
}

#[test]
fn two_hundred_queue_pairs_share_four_flows_in_turn_whatever_the_socket_buffers() {
    need!("infiniband/verbs.h");
    for sandbox in [Sandbox::new(ROCE), refusing(libc::SOL_SOCKET, libc::SO_RCVBUF, 0)] {
        let counters = Counters::of(&sandbox, "two_hundred_queue_pairs_read_at_once", &[("NICLESS_TID_FLOWS", "4")]);
        counters.expect(&[("tid_reads", 400), ("overtakers", 0), ("sequence_errors", 0)]);
        counters.expect_some(&["tid_waits"]);
    }
}

#[test]
fn error_reset_destroy_and_deregistration_free_the_flow_and_end_all_writing() {
    need!("infiniband/verbs.h");
    let counters = Counters::of(&Sandbox::new(ROCE), "reads_are_cut_short", &[("NICLESS_TID_FLOWS", "1")]);
    counters.expect(&[("tid_reads", 8), ("tid_waits", 0)]);
}

#[test]
fn behind_a_firewall_that_drops_or_rejects_reads_take_the_ordinary_path() {
    need!("infiniband/verbs.h", "ip", "nft");
    for (hook, verdict) in [("input", "drop"), ("input", "reject"), ("output", "drop")] {
        let chain = format!("add chain inet wall gate {{ type filter hook {hook} priority 0; }}");
        let script = format!("nft 'add table inet wall; {chain}; add rule inet wall gate udp dport != 4791 {verdict}'");
        on_private_loopback(&script, |sandbox| {
            let counters = Counters::of(sandbox, "shapes_that_qualify", &[]);
            counters.expect(&[("tid_bytes_placed", 0), ("tid_bytes_copied", QUALIFIED_BYTES)]);
            counters.expect_some(&["tid_fallbacks"]);
        });
    }
}
