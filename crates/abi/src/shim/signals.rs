//! `sigaction` and its kin, so that the program's handlers run through our dispatcher.
//!
//! libc's older functions reach its `sigaction` by an inner name, so each is made anew from ours.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SIG_ERR, sighandler_t};
use nicless_host::process::signals::{self, Action, Mask};

use super::next::{Arguments, Next};
use crate::error::set_errno;

const SIG_HOLD: sighandler_t = 2;

static SIGACTION: Next = Next::new(c"sigaction", None);
/// The signals for which `siginterrupt` has asked that `signal` leave out `SA_RESTART`.
static INTERRUPTING: AtomicU64 = AtomicU64::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn resolve() {
        SIGACTION.resolve();
    }
    resolve
};

fn exchange(next: &Next, signal: usize, new: Option<Action>) -> Option<libc::sigaction> {
    let sigaction = |signal: c_int, new: Option<&libc::sigaction>, old: &mut libc::sigaction| {
        let (new, old) = (new.map_or(ptr::null(), ptr::from_ref), ptr::from_mut(old));
        // SAFETY: `next` is a `sigaction`, and the pointers come from references.
        unsafe { next.call([signal as usize, new as usize, old as usize, 0, 0, 0]) as c_int == 0 }
    };
    signals::exchange(&sigaction, signal as c_int, new)
}

/// Returns the former handler, as `signal` does.
fn install(signal: usize, action: Action) -> isize {
    if action.handler == SIG_ERR {
        set_errno(libc::EINVAL);
        return -1;
    }
    exchange(&SIGACTION, signal, Some(action)).map_or(SIG_ERR, |old| old.sa_sigaction).cast_signed()
}

/// # Safety
/// The arguments are those of `sigaction`.
pub unsafe fn action(next: &Next, [signal, new, old, ..]: Arguments) -> isize {
    // SAFETY: each pointer is NULL or an action. They may be the same, so the new one is copied first.
    unsafe {
        let new = (new as *const libc::sigaction).as_ref().copied().map(Action::from_c);
        let Some(former) = exchange(next, signal, new) else { return -1 };
        if old != 0 {
            (old as *mut libc::sigaction).write(former);
        }
    }
    0
}

/// # Safety
/// The arguments are those of `signal`.
pub unsafe fn bsd(_: &Next, [signal, handler, ..]: Arguments) -> isize {
    let interrupts = Mask(INTERRUPTING.load(Ordering::Relaxed)).contains(signal as c_int);
    install(signal, Action { handler, flags: if interrupts { 0 } else { SA_RESTART }, mask: Mask::of(signal as c_int) })
}

/// # Safety
/// The arguments are those of `sysv_signal`.
pub unsafe fn system_v(_: &Next, [signal, handler, ..]: Arguments) -> isize {
    install(signal, Action { handler, flags: SA_RESETHAND | SA_NODEFER, mask: Mask::EMPTY })
}

/// # Safety
/// The arguments are those of `sigset`.
pub unsafe fn set(_: &Next, [signal, handler, ..]: Arguments) -> isize {
    let new = (handler != SIG_HOLD).then_some(Action { handler, ..Action::DEFAULT });
    let Some(old) = exchange(&SIGACTION, signal, new) else { return -1 };
    let before = Mask::of(signal as c_int).apply(if new.is_some() { libc::SIG_UNBLOCK } else { libc::SIG_BLOCK });
    if before.contains(signal as c_int) { SIG_HOLD } else { old.sa_sigaction }.cast_signed()
}

/// # Safety
/// The argument is that of `sigignore`.
pub unsafe fn ignore(_: &Next, [signal, ..]: Arguments) -> isize {
    exchange(&SIGACTION, signal, Some(Action { handler: libc::SIG_IGN, ..Action::DEFAULT })).map_or(-1, |_| 0)
}

/// # Safety
/// `next` is `siginterrupt`, and the arguments are what it takes.
pub unsafe fn interrupt(next: &Next, arguments: Arguments) -> isize {
    let bit = Mask::of(arguments[0] as c_int).0;
    match arguments[1] as c_int {
        0 => INTERRUPTING.fetch_and(!bit, Ordering::Relaxed),
        _ => INTERRUPTING.fetch_or(bit, Ordering::Relaxed),
    };
    // SAFETY: as the caller promises.
    unsafe { next.call(arguments) }
}
