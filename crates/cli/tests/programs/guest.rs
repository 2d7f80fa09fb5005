//! The library as a guest in someone else's process. The cases themselves are in `tests/guest`.

use crate::support::{Launch, SHM, Sandbox, take_the_cores};

/// Returns what the case wrote to standard error.
pub fn run_case(program: &str, case: &str) -> String {
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest(program, &[]);
    let _cores = take_the_cores();
    sandbox.run(program).arg(case).succeed().stderr
}

/// A test for each case of a program; after `=>` stands what its log must say.
macro_rules! cases {
    ($program:literal: $($case:ident $(=> $complaint:literal)?,)+) => {$(
        #[test]
        fn $case() {
            need!("infiniband/verbs.h");
            let log = $crate::guest::run_case($program, stringify!($case));
            assert!(!log.contains("panicked") $(&& log.contains($complaint))?, "{log}");
        }
    )+};
}
pub(crate) use cases;

cases! { "forks":
    nothing_opens_before_the_first_call,
    descriptors_close_on_exec,
    a_daemon_starts_afresh,
    an_inherited_context_reaches_the_parent,
    inherited_objects_fail_and_can_be_destroyed => "fork",
    a_child_does_not_hide_its_parents_death,
    a_fork_amid_verbs_calls_inherits_no_lock,
}

cases! { "signals":
    our_thread_takes_only_faults,
    calls_survive_a_storm_of_signals,
    neither_a_dead_peer_nor_a_dead_log_raises_sigpipe,
    waits_behave_as_a_read_does,
    only_the_waits_are_cancellation_points,
}

cases! { "memory":
    unusable_memory_is_efault,
    registration_leaves_pages_untouched,
}

cases! { "translation":
    null_arguments_are_einval,
    unsupported_verbs_are_eopnotsupp,
    queries_write_no_further_than_the_callers_struct,
    closing_a_context_frees_what_it_owns,
    objects_of_two_contexts_do_not_mix,
    destruction_waits_for_acknowledgement,
    extended_calls_carry_data,
    a_bad_batch_posts_nothing,
}

#[test]
fn address_sanitizer_starts_and_reports_nothing() {
    need!("infiniband/verbs.h", "libasan.so");
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("memory", &["-fsanitize=address"]);
    let _cores = take_the_cores();
    assert_eq!(sandbox.run(program).arg("two_processes_exchange_data").succeed().stderr, "");
}

#[test]
fn valgrind_reports_nothing() {
    need!("infiniband/verbs.h", "valgrind");
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("memory", &[]);
    let _cores = take_the_cores();
    let mut valgrind = sandbox.run("valgrind");
    valgrind
        .args(["--quiet", "--error-exitcode=9", "--leak-check=full"])
        .arg(program)
        .arg("two_processes_exchange_data");
    assert_eq!(valgrind.succeed().stderr, "");
}
