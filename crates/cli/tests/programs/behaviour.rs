//! The suite in `tests/behaviour`: on our devices, and on the kernel's rxe, which proves its values.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::support::{Launch, SHM, Sandbox, in_repository, is_root, skip, take_the_cores};

fn compile(sandbox: &Sandbox) -> PathBuf {
    let files = in_repository("tests/behaviour").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let sources: Vec<_> = files.filter(|file| file.extension().is_some_and(|extension| extension == "c")).collect();
    sandbox.compile("behaviour", &sources, &["-libverbs"])
}

/// Runs the suite, and returns how many tests passed and how many it skipped.
fn tally(suite: &mut Command) -> (u32, u32) {
    let _cores = take_the_cores();
    let report = suite.start().finish_within(Duration::from_secs(1200)).expect_status(0);
    assert!(!report.stderr.contains("panicked"), "{}", report.stderr);
    let summary = report.stdout.lines().last().unwrap();
    let _ = writeln!(std::io::stderr(), "{summary}");
    match summary.split(' ').flat_map(str::parse).collect::<Vec<u32>>()[..] {
        [passed, 0, skipped] => (passed, skipped),
        _ => panic!("{summary}"),
    }
}

/// A device that reported no capability would skip nearly everything, and so pass.
fn expect_nearly_all((passed, skipped): (u32, u32)) {
    assert!(passed > 20 * skipped, "{passed} passed, {skipped} skipped");
}

#[test]
fn on_shm() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(SHM);
    expect_nearly_all(tally(sandbox.run(compile(&sandbox)).args(["--small-memory", "--stop-peer"])));
}

#[test]
fn on_shm_without_vm_read() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(SHM).refusing_vm_read();
    expect_nearly_all(tally(sandbox.run(compile(&sandbox)).args(["--small-memory", "--stop-peer"])));
}

/// A QEMU guest of this test's own.
struct KernelPeer {
    state: PathBuf,
}

impl KernelPeer {
    fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(in_repository("scripts/kernel-peer"));
        command.env("KERNEL_PEER_DIR", &self.state).arg(verb);
        command
    }
}

impl Drop for KernelPeer {
    fn drop(&mut self) {
        self.command("down").finish();
    }
}

#[test]
fn on_the_kernels_rxe() {
    need!("infiniband/verbs.h", "qemu-system-x86_64", "busybox", "rdma", "apt-get");
    if !is_root() && !Command::new("unshare").args(["--map-root-user", "--net", "true"]).finish().status.success() {
        return skip("the guest needs root or user namespaces");
    }
    let sandbox = Sandbox::new(SHM);
    let suite = compile(&sandbox);
    let peer = KernelPeer { state: sandbox.path("guest") };
    let booting = take_the_cores();
    peer.command("up").start().finish_within(Duration::from_secs(600)).expect_status(0);
    drop(booting);
    let mut guest = peer.command("guest");
    guest.arg(suite).args(["--gid", "1", "--small-memory", "--expect-failures"]);
    let (passed, skipped) = tally(guest.arg(in_repository("tests/behaviour/rxe-departures.txt")));
    assert!(passed > skipped, "{passed} passed, {skipped} skipped");
}
