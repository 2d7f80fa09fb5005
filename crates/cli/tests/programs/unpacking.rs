//! Where the executable puts its libraries, and when it trusts what it finds there.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Launch, Running, SHM, Sandbox, is_root, skip};

/// A program that prints the libibverbs which it has mapped.
const SHOW_LIBRARY: [&str; 4] = ["grep", "-om1", "/.*libibverbs.*", "/proc/self/maps"];

fn library_of(run: &mut Command) -> PathBuf {
    run.args(SHOW_LIBRARY).succeed().stdout.trim().into()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn concurrent_first_runs_agree_and_leave_only_the_libraries() {
    let sandbox = Sandbox::new(SHM);
    let runs: Vec<Running> = (0..12).map(|_| sandbox.nicless(&["run"]).args(SHOW_LIBRARY).start()).collect();
    let dir = sandbox.library_dir();
    for run in runs {
        let run = run.finish().expect_status(0);
        assert_eq!((Path::new(run.stdout.trim()), &*run.stderr), (&*dir.join("libibverbs.so.1"), ""));
    }
    assert_eq!(
        Command::new("ls").arg("-A").arg(dir).succeed().stdout,
        "libibverbs.so\nlibibverbs.so.1\nlibrdmacm.so\nlibrdmacm.so.1\n"
    );
}

#[test]
fn intact_files_are_reused_and_damaged_ones_replaced() {
    let sandbox = Sandbox::new(SHM);
    let dir = sandbox.library_dir();
    let (library, link) = (dir.join("libibverbs.so.1"), dir.join("libibverbs.so"));
    let (intact, inode) = (fs::read(&library).unwrap(), library.metadata().unwrap().ino());
    sandbox.run("true").succeed();
    assert_eq!(library.metadata().unwrap().ino(), inode);

    let mut damaged = intact.clone();
    damaged[intact.len() / 2] ^= 1;
    fs::write(&library, damaged).unwrap();
    fs::remove_file(&link).unwrap();
    symlink("elsewhere", &link).unwrap();
    set_mode(&dir, 0o777);
    sandbox.run("true").succeed();
    assert!(fs::read(link).unwrap() == intact);
    assert_eq!(dir.metadata().unwrap().mode() & 0o777, 0o755);
}

#[test]
fn an_unfit_home_is_passed_over() {
    let sandbox = Sandbox::new(SHM);
    let fallback = sandbox.make_dir("tmp");
    let run = || {
        let mut run = sandbox.nicless(&["run"]);
        run.env("TMPDIR", &fallback);
        run
    };
    assert!(library_of(run().env_remove("HOME")).starts_with(&fallback));
    for (home, mode) in [
        ("read-only", 0o555),
        ("shared", 0o777),
        ("private", 0o700),
        ("a space", 0o755),
        ("a:colon", 0o755),
        ("$LIB", 0o755),
    ] {
        set_mode(&sandbox.make_dir(&format!("{home}/.cache")), mode);
        assert!(library_of(run().env("HOME", sandbox.make_dir(home))).starts_with(&fallback), "{home}");
    }
}

#[test]
fn a_link_in_the_place_of_our_directory_is_not_followed() {
    let sandbox = Sandbox::new(SHM);
    let own = sandbox.library_dir().parent().unwrap().to_owned();
    fs::remove_dir_all(&own).unwrap();
    symlink(sandbox.make_dir("elsewhere"), own).unwrap();
    assert!(
        library_of(sandbox.nicless(&["run"]).env("TMPDIR", sandbox.make_dir("tmp"))).starts_with(sandbox.path("tmp"))
    );
}

#[test]
fn a_noexec_directory_is_passed_over_or_refused() {
    need!("unshare", "mount");
    let sandbox = Sandbox::new(SHM);
    let with_noexec_cache = |options: &[&str]| {
        let mut unshare = sandbox.command("unshare");
        unshare.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            r#"mount -t tmpfs -o noexec,mode=755 none .cache; exec "$@""#,
            "sh",
        ]);
        unshare.args(options).env("TMPDIR", sandbox.make_dir("tmp"));
        unshare
    };
    if !with_noexec_cache(&["true"]).finish().status.success() {
        return skip("user namespaces are not allowed");
    }
    assert!(library_of(&mut with_noexec_cache(&["./nicless", "run"])).starts_with(sandbox.path("tmp")));
    with_noexec_cache(&["./nicless", "run", "--lib-dir", ".cache", "true"])
        .finish()
        .expect_status(125)
        .expect_complaint("noexec");
}

#[test]
fn lib_dir_overrides_the_choice() {
    let sandbox = Sandbox::new(SHM);
    for dir in ["new/nested", "a space"] {
        assert!(library_of(&mut sandbox.nicless(&["run", "--lib-dir", dir])).starts_with(sandbox.path(dir)));
        assert!(library_of(sandbox.nicless(&["run"]).env("NICLESS_LIB_DIR", dir)).starts_with(sandbox.path(dir)));
    }
    let nested = ["run", "--lib-dir", "outer", "./nicless", "run", "--lib-dir", "inner"];
    assert!(library_of(&mut sandbox.nicless(&nested)).starts_with(sandbox.path("inner")));
    for (dir, complaint) in [("a:colon", "':'"), ("/etc/passwd", "Not a directory"), ("/usr/nicless", "--lib-dir")] {
        sandbox.nicless(&["run", "--lib-dir", dir, "true"]).finish().expect_status(125).expect_complaint(complaint);
    }
}

#[test]
fn a_child_that_changes_user_keeps_the_device() {
    need!("setpriv", "ibv_devices");
    if !is_root() {
        return skip("only root can change user");
    }
    let sandbox = Sandbox::new(SHM);
    let script =
        "umask 077; ./nicless run --lib-dir new/libs setpriv --reuid 65534 --regid 65534 --clear-groups ibv_devices";
    assert!(sandbox.command_as_tester("sh").args(["-c", script]).succeed().stdout.contains(&sandbox.device()));
}
