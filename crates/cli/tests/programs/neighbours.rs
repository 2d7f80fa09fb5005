//! Stopped and dead processes on this host.

use std::path::PathBuf;

use crate::support::{Launch, ROCE, SHM, Sandbox, TwoHosts, in_repository, is_root, skip, wait_until};

pub(crate) fn compile(sandbox: &Sandbox, program: &str) -> PathBuf {
    let sources = [&format!("tests/interop/{program}.c"), "tests/guest/endpoint.c"].map(in_repository);
    sandbox.compile(program, &sources, &["-libverbs", "-lrdmacm"])
}

macro_rules! cases {
    ($($transports:expr, $case:ident $(=> $complaint:literal)?;)+) => {$(
        #[test]
        fn $case() {
            need!("rdma/rdma_cma.h");
            for sandbox in $transports.map(Sandbox::new) {
                let _log = sandbox.run(compile(&sandbox, "neighbours")).arg(stringify!($case)).succeed().stderr;
                $(assert!(_log.contains($complaint) && !_log.contains("wrong QP number"), "{_log}");)?
            }
        }
    )+};
}

cases! {
    [SHM, ROCE], requests_wait_for_a_paused_peer;
    [SHM, ROCE], a_peer_that_is_killed_while_paused_is_gone => "peer-gone";
    [SHM, ROCE], a_running_peer_that_does_not_answer_is_not_waited_for;
    [ROCE], jobs_connect_among_stopped_and_dead_ones;
    [ROCE], a_job_that_is_stopped_at_any_step_harms_nobody;
    [ROCE], a_connection_waits_for_a_paused_listener;
}

#[test]
fn a_confined_peer_stays_reachable_while_others_come_and_go() {
    need!("rdma/rdma_cma.h");
    if !is_root() {
        return skip("only root can become another user");
    }
    let sandbox = Sandbox::new(ROCE);
    let mut as_root = sandbox.command_as_tester(sandbox.path("nicless"));
    as_root.args(["run", "--transport", ROCE, "--udp-port", &sandbox.udp_port().to_string()]);
    as_root
        .arg(compile(&sandbox, "neighbours"))
        .arg("a_confined_peer_stays_reachable_while_others_come_and_go")
        .succeed();
}

#[test]
fn requests_from_another_host_go_straight_to_their_listener() {
    need!("rdma/rdma_cma.h", "ip");
    let Some(hosts) = TwoHosts::new(1500) else { return };
    let [near, far] = [0, 1].map(|side| hosts.user(side, ROCE));
    let server = near.run(compile(&near, "neighbours")).arg("serve_among_stopped_ones").start();
    wait_until("the server listens", || !server.stdout().is_empty());
    far.run(compile(&far, "neighbours")).arg("connect_often").env("SERVER", TwoHosts::ADDRESSES[0]).succeed();
}
