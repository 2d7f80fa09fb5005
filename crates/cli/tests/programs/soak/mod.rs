//! A short course of the kills, stops and faults in `tests/soak`. `scripts/soak` runs the long ones.

use crate::behaviour::tally;
use crate::scale::suite;
use crate::support::{ROCE, SHM, Sandbox};

fn survives(transport: &'static str, blows: &str, faults: &str) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    let sandbox = Sandbox::new(transport);
    let mut soak = sandbox.run(suite(&sandbox, "soak"));
    soak.args(["--patience", "100"]).env("BLOWS", blows).env("NICLESS_FAULT", faults);
    // Or malloc counts the freed memory in its thread caches as in use.
    soak.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    assert_eq!(tally(&mut soak), (1, 0));
}

#[test]
fn on_shm() {
    survives(SHM, "60", "");
}

#[test]
fn on_roce_with_faults() {
    survives(ROCE, "30", "drop=1%,duplicate=1%,reorder=1%,corrupt=1%,delay=2ms@1%");
}

#[test]
fn on_iwarp() {
    survives("iwarp", "60", "");
}
