//! UCX's own benchmark, with no transport but ours to choose.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{counted, expect_carried};
use crate::support::{Launch, ROCE, SHM, Sandbox, free_tcp_port, take_the_cores, wait_until};

const ITERATIONS: u64 = 20;
/// Each test with its message size.
const TESTS: [(&str, u64); 9] = [
    ("tag_lat", 8),
    ("tag_lat -E sleep", 8),
    ("tag_bw", 1 << 20),
    ("ucp_put_lat", 8),
    ("ucp_put_bw", 100_000),
    ("ucp_get", 100_000),
    ("ucp_fadd", 8),
    ("ucp_cswap", 8),
    ("ucp_am_bw", 4000),
];

fn perftest(transport: &'static str, ucx_transports: &str) {
    need!("ucx_perftest");
    let sandbox = Sandbox::new(transport);
    let line = |(index, (test, size))| format!("test{index} -t {test} -s {size} -n {ITERATIONS} -w 1\n");
    std::fs::write(sandbox.path("batch"), TESTS.into_iter().enumerate().map(line).collect::<String>()).unwrap();
    let (_cores, port) = (take_the_cores(), free_tcp_port());
    let start = |peer| {
        counted(&sandbox, &format!("ucx_perftest {peer} -p {port} -f -b batch")).env("UCX_TLS", ucx_transports).start()
    };
    let server = start("");
    server.wait_until_listening(port);
    let client = start("127.0.0.1").finish().expect_status(0);
    assert_eq!(client.stdout.matches(" test").count(), TESTS.len(), "{}", client.stdout);
    let bytes = TESTS.iter().map(|(_, size)| size * ITERATIONS).sum();
    expect_carried(&[&client, &server.finish().expect_status(0)], bytes);
}

/// UCX sets up its RC connections over UD.
#[test]
fn rc_verbs() {
    [SHM, ROCE].into_iter().for_each(|transport| perftest(transport, "rc_verbs,ud_verbs:aux"));
}

#[test]
fn ud_verbs() {
    [SHM, ROCE].into_iter().for_each(|transport| perftest(transport, "ud_verbs"));
}

/// UCX sleeps after arming, without another poll. A pause between its poll and its arming must not lose the event.
#[test]
fn a_sleeping_server_that_is_paused_now_and_then_finishes() {
    need!("ucx_perftest");
    let sandbox = Sandbox::new(SHM);
    let (_cores, port) = (take_the_cores(), free_tcp_port().to_string());
    let start = |arguments: &[&str]| {
        let mut command = sandbox.run("ucx_perftest");
        command.args(arguments).args(["-p", &port]).env("UCX_TLS", "rc_verbs,ud_verbs:aux").start()
    };
    let server = start(&[]);
    server.wait_until_listening(port.parse().unwrap());
    let client = start(&["127.0.0.1", "-t", "tag_lat", "-E", "sleep", "-n", "3000", "-w", "1", "-f"]);
    let pid = Pid::from_raw(server.pid().cast_signed()).unwrap();
    let is_connected = || std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("nicless-link");
    wait_until("the two have met", is_connected);
    for _ in 0..40 {
        for (signal, pause) in [(Signal::STOP, 70), (Signal::CONT, 2)] {
            kill_process(pid, signal).unwrap();
            std::thread::sleep(Duration::from_millis(pause));
        }
    }
    client.finish().expect_status(0);
    server.finish().expect_status(0);
}
