//! What running on nicless costs, and what it leaves behind.

use std::fs;
use std::process::Command;

use crate::support::{Launch, SHM, Sandbox, skip, take_the_cores, wait_until};

crate::guest::cases! { "footprint":
    small_messages_allocate_nothing,
    idling_takes_under_a_hundredth_of_a_core,
}

/// A peer that has lost its core is rightly waited for in the kernel, so the best batch counts.
#[test]
fn polling_peers_make_no_system_call_per_message() {
    const MESSAGES_PER_BATCH: usize = 400;
    need!("infiniband/verbs.h", "strace");
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return skip("two peers cannot poll at once on one core");
    }
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("footprint", &[]);
    let _cores = take_the_cores();
    sandbox.run("strace").args(["-f", "-o", "calls"]).arg(program).arg("mark_batches").succeed();
    let trace = fs::read_to_string(sandbox.path("calls")).unwrap();
    let mut calls: Vec<_> = trace.split("getppid(").skip(1).map(|batch| batch.lines().count()).collect();
    calls.pop();
    assert!(calls.iter().any(|&calls| calls < MESSAGES_PER_BATCH / 20), "system calls in each batch: {calls:?}");
}

fn processes_on(fabric: &str) -> usize {
    let environments =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read(entry.path().join("environ")).ok());
    environments
        .filter(|environment| String::from_utf8_lossy(environment).contains(&format!("NICLESS_FABRIC={fabric}")))
        .count()
}

#[test]
fn nothing_is_left_after_kill_9() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("footprint", &[]);
    sandbox.library_dir();
    let files = || Command::new("find").arg(sandbox.path("")).succeed().stdout;
    let files_before = files();

    let _cores = take_the_cores();
    let mut pair = sandbox.run(program).arg("talk_until_killed").env("TMPDIR", sandbox.path("")).start();
    wait_until("both ends talk", || pair.stdout().lines().count() == 2);
    assert_eq!(processes_on(sandbox.fabric()), 2);
    // What has no name in any file system goes with its last user.
    let process = format!("/proc/{}", pair.pid());
    for descriptor in fs::read_dir(format!("{process}/fd")).unwrap().flatten().skip(3) {
        let target = descriptor.path().read_link().unwrap();
        assert!(!target.exists(), "{} is open", target.display());
    }
    let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
    assert!(maps.lines().filter(|line| line.contains(" rw-s ")).all(|line| line.contains("/memfd:")), "{maps}");
    let sockets =
        || fs::read_to_string("/proc/net/unix").unwrap().lines().filter(|line| line.contains(sandbox.fabric())).count();
    assert!(sockets() > 0);

    pair.kill();
    wait_until("no process or socket is left", || processes_on(sandbox.fabric()) + sockets() == 0);
    assert_eq!(files(), files_before);
}
