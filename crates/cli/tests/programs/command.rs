//! What `nicless run` and `nicless env` pass on to a program, and how they fail.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use crate::support::{Launch, SHM, Sandbox, is_root, skip};

#[test]
fn the_process_and_its_fate_are_the_programs_own() {
    let sandbox = Sandbox::new(SHM);
    let running = sandbox.run("sh").args(["-c", "echo $$; exit 42"]).start();
    let pid = running.pid();
    assert_eq!(running.finish().expect_status(42).stdout.trim(), pid.to_string());
    assert_eq!(sandbox.run("sh").args(["-c", "kill -TERM $$"]).finish().status.signal(), Some(libc::SIGTERM));
}

#[test]
fn own_failures_have_the_statuses_of_env() {
    let sandbox = Sandbox::new(SHM);
    for (arguments, status, complaint) in [
        (&["run"][..], 125, "PROGRAM"),
        (&["run", "--no-such-option", "true"], 125, "--no-such-option"),
        (&["run", "--transport", "pigeon", "true"], 125, "shm"),
        (&["env", "--transport", "pigeon"], 125, "pigeon"),
        (&["run", "/etc/passwd"], 126, "/etc/passwd"),
        (&["run", "/"], 126, "cannot run"),
        (&["run", "./no-such-program"], 127, "no-such-program"),
    ] {
        sandbox.nicless(arguments).finish().expect_status(status).expect_complaint(complaint);
    }
    sandbox.nicless(&["run", "true"]).env("NICLESS_LOG", "loud").finish().expect_status(125).expect_complaint("loud");
    sandbox.nicless(&["run", "--help"]).succeed();
}

#[test]
fn values_are_read_in_any_spelling_and_passed_on_in_one() {
    let sandbox = Sandbox::new(SHM);
    let faults = "Delay = 5 MS, port_down=1.5s+500\u{3bc}s";
    let mut run = sandbox.nicless(&["run", "--transport", " RoCE", "--strict=False", "--fault", faults, "--no-tid"]);
    run.args(["printenv", "NICLESS_TRANSPORT", "NICLESS_STRICT", "NICLESS_NO_TID", "NICLESS_NO_TIMEOUTS"]);
    run.env("NICLESS_STRICT", "1").env("NICLESS_NO_TIMEOUTS", "Yes\r");
    assert_eq!(run.succeed().stdout, "roce\n0\n1\n1\n");
    assert!(sandbox.nicless(&["env", "--format", "GitHub\r"]).succeed().stdout.starts_with("LD_LIBRARY_PATH="));
}

#[test]
fn a_flag_that_does_not_apply_draws_a_warning() {
    let sandbox = Sandbox::new(SHM);
    for (flags, cure) in [
        (&["--interface", "lo"][..], "choose roce or iwarp with --transport"),
        (&["--transport", "roce", "--fabric", "a"], "or leave out --fabric"),
        (&["--transport", "roce", "--no-tid", "--tid-flows", "2"], "do without --no-tid"),
    ] {
        sandbox
            .nicless(&["run"])
            .args(flags)
            .arg("true")
            .succeed()
            .expect_complaint("warning[bad-option]")
            .expect_complaint(cure);
    }
}

/// The command warns for all of its job's processes. The library warns of what is set behind the command's back.
#[test]
fn a_variable_that_does_not_apply_draws_one_warning_and_passes_strict() {
    need!("ibv_devices");
    let sandbox = Sandbox::new(SHM);
    for script in [
        "NICLESS_UDP_PORT=4792 ./nicless run --strict sh -c 'ibv_devices; ./nicless run ibv_devices'",
        "./nicless run --strict env NICLESS_UDP_PORT=4792 ibv_devices",
    ] {
        let ran = sandbox.shell(script).succeed().expect_complaint("warning[bad-option]: NICLESS_UDP_PORT is ignored");
        assert!(ran.stdout.contains("nicless_shm") && ran.stderr.lines().count() == 1, "{ran:?}");
    }
}

#[test]
fn arguments_after_the_program_are_its_own_byte_for_byte() {
    let sandbox = Sandbox::new(SHM);
    let script = r#"printf '%s|' "$@" | tr '\377' '?'"#;
    let mut run = sandbox.nicless(&["run", "sh", "-c", script, "sh", "--help", "--", "--fabric", ""]);
    assert_eq!(run.arg(OsStr::from_bytes(b"a\xffb")).succeed().stdout, "--help|--|--fabric||a?b|");
    assert_eq!(sandbox.nicless(&["run", "echo", "--fabric", "x", "-h"]).succeed().stdout, "--fabric x -h\n");
}

#[test]
fn signal_dispositions_and_mask_pass_unchanged() {
    let sandbox = Sandbox::new(SHM);
    for setting in ["--default-signal", "--ignore-signal=PIPE,HUP,SEGV", "--block-signal=PIPE,USR1"] {
        let signals = |through| {
            sandbox
                .shell(&format!("env {setting} {through} grep -E '^Sig(Ign|Blk)' /proc/self/status"))
                .succeed()
                .stdout
        };
        assert_eq!(signals("./nicless run"), signals(""), "{setting}");
    }
}

#[test]
fn closed_streams_stay_closed() {
    let script = "./nicless run sh -c 'cd /proc/$$/fd; test ! -e 0 && test ! -e 1 && test ! -e 2 && test -e 7' <&- >&- 2>&- 7</dev/null";
    Sandbox::new(SHM).shell(script).succeed();
}

#[test]
fn existing_settings_are_kept_and_nesting_adds_nothing() {
    let sandbox = Sandbox::new(SHM);
    let dir = sandbox.library_dir();
    let dir = dir.display();
    for nested in
        [&["run", "--fabric", "inner"][..], &["run", "--fabric", "outer", "./nicless", "run", "--fabric", "inner"]]
    {
        let mut run = sandbox.nicless(nested);
        run.args(["printenv", "LD_PRELOAD", "LD_LIBRARY_PATH", "VALGRIND_OPTS", "NICLESS_FABRIC"]);
        run.envs([
            ("LD_PRELOAD", "libm.so.6 libc.so.6"),
            ("LD_LIBRARY_PATH", "/a:/b"),
            ("VALGRIND_OPTS", "-q"),
            ("NICLESS_FABRIC", "old"),
        ]);
        let expected = format!(
            "libm.so.6:libc.so.6:{dir}/libibverbs.so.1:{dir}/librdmacm.so.1\n{dir}:/a:/b\n-q --fair-sched=yes\ninner\n"
        );
        assert_eq!(run.succeed().stdout, expected);
    }
    let own_choice = "--fair-sched=no";
    assert_eq!(
        sandbox.run("printenv").arg("VALGRIND_OPTS").env("VALGRIND_OPTS", own_choice).succeed().stdout.trim(),
        own_choice
    );
}

#[test]
fn env_gives_a_shell_what_run_gives_a_program() {
    let sandbox = Sandbox::new(SHM);
    let environment = |script| {
        sandbox.shell(script).env("LD_LIBRARY_PATH", "/it's a \"$(path)\"").env("NICLESS_LOG", "info").succeed().stdout
    };
    assert_eq!(
        environment(r#"eval "$(./nicless env --fabric a)"; env | sort"#),
        environment("./nicless run --fabric a env | sort")
    );
    // The exports must be enough on their own, in another shell or on another machine.
    assert!(environment("./nicless env").contains("export NICLESS_LOG='info'"));
}

#[test]
fn sudo_is_warned_of() {
    let sandbox = Sandbox::new(SHM);
    sandbox.run(sandbox.install(Path::new("/bin/true"), "sudo", "755")).succeed().expect_complaint("sudo nicless run");
    assert_eq!(sandbox.run("true").succeed().stderr, "");
}

#[test]
fn programs_that_gain_privilege_are_warned_of() {
    need!("setcap");
    if !is_root() {
        return skip("only root can make such programs");
    }
    let sandbox = Sandbox::new(SHM);
    for (mode, complaint) in [("4755", "is setuid"), ("2755", "is setgid")] {
        sandbox
            .run(sandbox.install(Path::new("/bin/true"), mode, mode))
            .succeed()
            .expect_complaint(complaint)
            .expect_complaint("plain copy");
    }
    let capable = sandbox.install(Path::new("/bin/true"), "capable", "755");
    Command::new("setcap").env("PATH", "/usr/sbin:/sbin:/usr/bin").arg("cap_net_raw+p").arg(&capable).succeed();
    sandbox.run(capable).succeed().expect_complaint("file capabilities");
}
