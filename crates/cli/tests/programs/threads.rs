//! Several threads on one device context, in `tests/threads`.

use crate::behaviour::tally;
use crate::scale::suite;
use crate::support::{ROCE, SHM, Sandbox};

fn run(transport: &'static str, passed_and_skipped: (u32, u32)) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    let sandbox = Sandbox::new(transport);
    let mut threads = sandbox.run(suite(&sandbox, "threads"));
    assert_eq!(tally(threads.args(["--patience", "60"]).env("MILLISECONDS", "1")), passed_and_skipped);
}

#[test]
fn on_shm() {
    run(SHM, (57, 0));
}

#[test]
fn on_roce() {
    run(ROCE, (57, 0));
}

#[test]
fn on_iwarp() {
    run("iwarp", (53, 4));
}
