//! Random programs against the model in `tests/model`, also under valgrind.

use crate::behaviour::tally;
use crate::scale::suite;
use crate::support::{ROCE, SHM, Sandbox};

fn agrees(sandbox: Sandbox) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    assert_eq!(tally(sandbox.run(suite(&sandbox, "model")).env("SEEDS", "25")), (1, 0));
}

#[test]
fn on_shm() {
    agrees(Sandbox::new(SHM));
}

#[test]
fn on_shm_without_vm_read() {
    need!("infiniband/verbs.h");
    agrees(Sandbox::new(SHM).refusing_vm_read());
}

#[test]
fn on_roce() {
    agrees(Sandbox::new(ROCE));
}

#[test]
fn on_iwarp() {
    agrees(Sandbox::new("iwarp"));
}

#[test]
fn valgrind_finds_nothing_on_any_transport() {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h", "valgrind");
    for (transport, seed) in [(SHM, "100"), (ROCE, "101"), ("iwarp", "102")] {
        let sandbox = Sandbox::new(transport);
        let mut valgrind = sandbox.run("valgrind");
        valgrind.args(["--quiet", "--error-exitcode=9", "--leak-check=full"]).arg(suite(&sandbox, "model"));
        assert_eq!(tally(valgrind.args(["--patience", "60"]).env("SEED", seed)), (1, 0));
    }
}
