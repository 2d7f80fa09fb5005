//! Handing the program the process that we were given.
//!
//! Before `main`, Rust's runtime ignores SIGPIPE and opens /dev/null on closed standard streams.
//! A constructor, which runs earlier still, notes how things were.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::sync::OnceLock;

struct Inherited {
    on_broken_pipe: libc::sighandler_t,
    is_closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = note_inherited;

extern "C" fn note_inherited() {
    // SAFETY: all zeros is a valid `sigaction`, and neither call changes anything.
    INHERITED.get_or_init(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &raw mut action);
        Inherited {
            on_broken_pipe: action.sa_sigaction,
            is_closed: [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) < 0),
        }
    });
}

pub fn restore_before_exec(command: &mut Command) {
    let Some(inherited) = INHERITED.get() else { return };
    // SAFETY: the calls are async-signal-safe. A disposition inherited over exec is no handler,
    // and the streams stay open until the exec has succeeded.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, inherited.on_broken_pipe);
            for (fd, _) in (0..).zip(inherited.is_closed).filter(|&(_, is_closed)| is_closed) {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        });
    }
}

/// After a failed exec, so that reporting it cannot change our exit status.
pub fn ignore_broken_pipes() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
