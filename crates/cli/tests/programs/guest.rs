//! The library as a guest in someone else's process. The cases themselves are in `tests/guest`.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{Launch, SHM, Sandbox, in_repository, is_root, skip, take_the_cores};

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

/// A program that is built on `connection.c` too. Its symbols are bound at once, since the loader's
/// look-up would count as the stack of a verb.
fn compile_connected(sandbox: &Sandbox, program: &str, options: &[&str]) -> PathBuf {
    let connection = in_repository("tests/guest/connection.c");
    sandbox.compile_guest(program, &[options, &[connection.to_str().unwrap(), "-lrdmacm", "-Wl,-z,now"]].concat())
}

/// Builds the program once for all of these cases.
fn run_connected(transport: &'static str, program: &str, options: &[&str], cases: &[&str]) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    let sandbox = Sandbox::new(transport);
    let program = compile_connected(&sandbox, program, options);
    let _cores = take_the_cores();
    for case in cases {
        let log = sandbox.run(&program).arg(case).succeed().stderr;
        assert!(!log.contains("panicked"), "{case}: {log}");
    }
}

const TEARING_DOWN: [&str; 2] = ["a_handler_tears_down_amid_polls", "a_handler_tears_down_amid_other_verbs"];

fn signal_handlers_may_call_verbs_or_never_return(transport: &'static str) {
    let others =
        ["a_handler_may_jump_or_end_its_thread", "a_handler_installed_behind_our_back_is_refused_and_not_hung"];
    let beside_malloc = ["a_handler_disconnects_amid_malloc", "a_collector_stops_the_world"];
    run_connected(transport, "handlers", &[], [TEARING_DOWN, others, beside_malloc].as_flattened());
}

fn running_out_of_memory_or_threads_is_enomem(transport: &'static str) {
    let cases = [
        "no_address_space_is_enomem_and_connections_go_on",
        "no_data_segment_is_enomem_and_connections_go_on",
        "any_limit_from_the_start_is_enomem_or_enough",
        "no_thread_is_enomem_until_there_is_one",
    ];
    run_connected(transport, "limits", &[], &cases);
}

fn a_small_stack_is_enough(transport: &'static str) {
    let cases = ["verbs_fit_a_small_stack", "a_thread_with_the_least_stack_connects_and_carries_data"];
    run_connected(transport, "limits", &[], &cases);
}

fn a_failed_device_tells_both_ends(transport: &'static str) {
    let cases = ["a_panic_is_fatal_at_both_ends", "a_thread_that_must_stop_is_fatal_at_both_ends"];
    run_connected(transport, "failure", &[], &cases);
}

fn a_real_time_thread_does_not_starve_the_device(transport: &'static str) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h", "chrt");
    if !is_root() || !Command::new("chrt").args(["--fifo", "2", "true"]).output().unwrap().status.success() {
        return skip("real-time scheduling is not allowed");
    }
    let sandbox = Sandbox::new(transport);
    let unprivileged = sandbox.run(compile_connected(&sandbox, "limits", &[]));
    let _cores = take_the_cores();
    for case in ["a_pinned_real_time_spinner_sees_a_write", "a_spinner_that_turns_real_time_later_sees_a_write"] {
        sandbox.command_as_tester(unprivileged.get_program()).args(unprivileged.get_args()).arg(case).succeed();
    }
}

fn a_plugin_loads_forks_and_exits_preloaded_or_not(transport: &'static str) {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    let sandbox = Sandbox::new(transport);
    let plugin = compile_connected(&sandbox, "plugin", &["-shared", "-fPIC"]);
    let host = sandbox.compile("plugin_host", &[in_repository("tests/guest/plugin_host.c")], &["-ldl"]);
    let _cores = take_the_cores();
    let cases = ["fork_handlers_may_lock_and_call_verbs", "connections_outlast_exit_handlers_and_destructors"];
    for without_preload in [&[][..], &["-u", "LD_PRELOAD"]] {
        for case in [None].into_iter().chain(cases.map(Some)) {
            sandbox.run("env").args(without_preload).args([&host, &plugin]).args(case).succeed();
        }
    }
}

macro_rules! on_every_transport {
    ($($test:ident,)+) => {$(
        mod $test {
            #[test]
            fn shm() {
                super::$test("shm");
            }

            #[test]
            fn roce() {
                super::$test("roce");
            }

            #[test]
            fn iwarp() {
                super::$test("iwarp");
            }
        }
    )+};
}

on_every_transport! {
    signal_handlers_may_call_verbs_or_never_return,
    running_out_of_memory_or_threads_is_enomem,
    a_small_stack_is_enough,
    a_failed_device_tells_both_ends,
    a_real_time_thread_does_not_starve_the_device,
    a_plugin_loads_forks_and_exits_preloaded_or_not,
}

#[test]
fn a_deferred_signal_is_handled_as_the_kernel_would_have() {
    let cases = [
        "deferred_signals_keep_their_order_information_mask_and_stack",
        "deferred_one_shot_handlers_run_once",
        "handlers_run_while_destruction_waits_for_an_acknowledgement",
        "faults_of_the_program_stay_its_own",
    ];
    run_connected(SHM, "handlers", &[], &cases);
}

#[test]
fn signal_handlers_may_call_verbs_under_address_sanitizer() {
    need!("libasan.so");
    run_connected(SHM, "handlers", &["-fsanitize=address"], &TEARING_DOWN);
}

#[test]
fn signal_functions_behave_as_libcs_own() {
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile("dispositions", &[in_repository("tests/guest/dispositions.c")], &["-ldl"]);
    assert_eq!(sandbox.run(&program).succeed().stdout, sandbox.command(&program).succeed().stdout);
}

#[test]
fn a_signal_handler_may_throw_out_of_a_poll() {
    need!("infiniband/verbs.h", "g++");
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile("throwing", &[in_repository("tests/guest/throwing.cc")], &["-libverbs", "-lstdc++"]);
    sandbox.run(program).succeed();
}

#[test]
fn a_full_standard_error_stops_nothing() {
    run_connected(
        SHM,
        "failure",
        &[],
        &["a_full_standard_error_stops_nothing_and_loses_nothing", "a_log_at_the_file_size_limit_raises_no_signal"],
    );
}

#[test]
fn a_damaged_heap_aborts_with_a_message() {
    need!("infiniband/verbs.h", "rdma/rdma_cma.h");
    let sandbox = Sandbox::new(SHM);
    let end = sandbox.run(compile_connected(&sandbox, "failure", &[])).arg("a_damaged_heap_aborts").finish();
    assert_eq!(end.expect_complaint("heap is damaged").status.signal(), Some(Signal::ABORT.as_raw()));
}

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

/// `ibv_get_cq_event` asks whether the descriptor blocks, and then spins before it sleeps.
#[test]
fn the_spin_for_an_event_ends_as_the_sleep_would() {
    need!("infiniband/verbs.h", "strace");
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("signals", &[]);
    for (injected, case) in [
        ("signal=SIGWINCH", "one_signal_ends_a_wait_that_has_just_begun"),
        ("delay_exit=300000", "a_wait_that_has_just_begun_outlasts_its_channel_and_is_cancelled"),
    ] {
        let mut traced = sandbox.run("strace");
        traced.args(["-f", "-o", "/dev/null", "-e", &format!("inject=fcntl:{injected}")]);
        traced.arg(&program).arg(case).succeed();
    }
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

fn expect_silence_from(sanitizer: &str) {
    let sandbox = Sandbox::new(SHM);
    let program = sandbox.compile_guest("memory", &[&format!("-fsanitize={sanitizer}")]);
    let _cores = take_the_cores();
    assert_eq!(sandbox.run(program).arg("two_processes_exchange_data").succeed().stderr, "");
}

#[test]
fn address_sanitizer_starts_and_reports_nothing() {
    need!("infiniband/verbs.h", "libasan.so");
    expect_silence_from("address");
}

#[test]
fn thread_sanitizer_starts_and_reports_nothing() {
    need!("infiniband/verbs.h", "libtsan.so");
    expect_silence_from("thread");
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
