//! Standing between the kernel and the program's signal handlers.
//!
//! Everything here may run in a handler, so nothing locks or allocates. A handler may leave by
//! `longjmp` or by an exception, so no frame that calls one owns anything.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIGBUS, SIGSEGV, siginfo_t, ucontext_t};

use super::{Action, Mask};
use crate::process::glibc;

/// Does what `sigaction` does, and returns whether it could.
pub type Sigaction<'a> = &'a dyn Fn(c_int, Option<&libc::sigaction>, &mut libc::sigaction) -> bool;
/// Calls the action's handler, now or later. The arguments are the kernel's.
pub type Gate = unsafe fn(&'static Action, c_int, *mut siginfo_t, *mut ucontext_t);
type Catcher = fn(&siginfo_t, &mut ucontext_t) -> bool;

const MEMORY_FAULTS: [c_int; 2] = [SIGSEGV, SIGBUS];

static GATE: OnceLock<Gate> = OnceLock::new();
static CATCHER: OnceLock<Catcher> = OnceLock::new();
static HANDLED: AtomicU64 = AtomicU64::new(0);
/// Signals whose latest action is one-shot and lacks `SA_SIGINFO`. The kernel keeps the flags of
/// such an action when it resets it, and so keeps the one that we added.
static PLAIN_ONE_SHOTS: AtomicU64 = AtomicU64::new(0);

/// From now on the program's handlers are called through `gate`. For a library's constructor.
pub fn set_gate(gate: Gate) {
    let _ = GATE.set(gate);
    glibcs_own(SIGSEGV, None, &mut Action::DEFAULT.to_c());
}

/// The signals for which the program has ever installed a handler.
pub fn handled() -> Mask {
    Mask(HANDLED.load(Ordering::Relaxed))
}

/// UCX's `sigaction` would ignore a change for these signals, and a sanitizer's may.
fn glibcs_own(signal: c_int, new: Option<&libc::sigaction>, old: &mut libc::sigaction) -> bool {
    type Function = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
    static SIGACTION: glibc::Function = glibc::Function::new(c"sigaction");
    // SAFETY: the address is that of `sigaction`, and both pointers come from references.
    unsafe {
        let sigaction = std::mem::transmute::<*const (), Function>(SIGACTION.address(libc::sigaction as _));
        sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), old) == 0
    }
}

/// What the kernel is given for the program's `action`.
fn wrap(signal: c_int, action: Action) -> Action {
    let is_memory_fault = MEMORY_FAULTS.contains(&signal);
    let flags = match (action.has_handler(), is_memory_fault) {
        (true, false) => action.flags,
        // A fault that is caught must not use up a one-shot handler.
        (true, true) => action.flags & !SA_RESETHAND,
        (false, true) if CATCHER.get().is_some() => SA_ONSTACK | SA_RESTART,
        (false, _) => return action,
    };
    action.entry_point().map_or(action, |handler| Action { handler, flags: flags | SA_SIGINFO, ..action })
}

/// The program's action, given the kernel's.
fn unwrap(signal: c_int, kernels: Action) -> Action {
    const OURS: c_int = SA_SIGINFO | SA_RESETHAND;
    match Action::behind(kernels.handler) {
        // libc's `siginterrupt` changes a flag in the kernel alone.
        Some(own) if own.has_handler() => {
            Action { handler: own.handler, flags: kernels.flags & !OURS | own.flags & OURS, ..kernels }
        }
        Some(&own) => own,
        None if kernels.handler == libc::SIG_DFL && Mask(PLAIN_ONE_SHOTS.load(Ordering::Relaxed)).contains(signal) => {
            Action { flags: kernels.flags & !SA_SIGINFO, ..kernels }
        }
        None => kernels,
    }
}

/// The program's `sigaction`, by way of `next`. Returns its former action, or leaves `errno`.
pub fn exchange(next: Sigaction<'_>, signal: c_int, new: Option<Action>) -> Option<libc::sigaction> {
    let (new, was_catching) = (
        new.map(|new| if Action::behind(new.handler).is_some() { unwrap(signal, new) } else { new }),
        CATCHER.get().is_some(),
    );
    let (bit, mut old) = (Mask::of(signal).0, Action::DEFAULT.to_c());
    if new.is_some_and(|new| new.has_handler()) {
        HANDLED.fetch_or(bit, Ordering::Relaxed);
    }
    if !next(signal, new.map(|new| wrap(signal, new).to_c()).as_ref(), &mut old) {
        return None;
    }
    let former = unwrap(signal, Action::from_c(old));
    if let Some(new) = new {
        match new.has(SA_RESETHAND) && !new.has(SA_SIGINFO) {
            true => PLAIN_ONE_SHOTS.fetch_or(bit, Ordering::Relaxed),
            false => PLAIN_ONE_SHOTS.fetch_and(!bit, Ordering::Relaxed),
        };
        if !was_catching && CATCHER.get().is_some() {
            MEMORY_FAULTS.into_iter().for_each(adopt);
        }
    }
    Some(libc::sigaction { sa_sigaction: former.handler, sa_flags: former.flags, ..old })
}

/// Puts the dispatcher in front of whatever action the kernel has for `signal`.
fn adopt(signal: c_int) {
    let mut old = Action::DEFAULT.to_c();
    glibcs_own(signal, None, &mut old);
    let (mut wanted, mut expected) = (Action::from_c(old), old.sa_sigaction);
    if Action::behind(expected).is_some() {
        return;
    }
    loop {
        let new = wrap(signal, wanted);
        if !glibcs_own(signal, Some(&new.to_c()), &mut old) || old.sa_sigaction == expected {
            return;
        }
        // Another thread came in between, and its action is the one to keep.
        (wanted, expected) = (unwrap(signal, Action::from_c(old)), new.handler);
    }
}

/// From now on SIGSEGV and SIGBUS go to `catcher` first, and if it returns false, on to what the
/// program has asked for. The first catcher stays.
///
/// A handler that does not come through [`exchange`] displaces the catcher until the next call,
/// which costs two system calls.
pub fn catch_faults(catcher: Catcher) {
    let _ = CATCHER.set(catcher);
    MEMORY_FAULTS.into_iter().for_each(adopt);
}

impl Action {
    /// # Safety
    /// The action has a handler, and the arguments are what the kernel would give it.
    pub unsafe fn call(&self, signal: c_int, info: *mut siginfo_t, context: *mut ucontext_t) {
        type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut ucontext_t);
        // SAFETY: as the caller promises. A handler of one argument ignores the others.
        unsafe { std::mem::transmute::<libc::sighandler_t, Handler>(self.handler)(signal, info, context) }
    }
}

/// Where every entry point leads.
pub(super) unsafe extern "C-unwind" fn dispatch(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut ucontext_t,
    index: u32,
) {
    let Some(action) = Action::at(index as usize) else { return };
    // SAFETY: the arguments come from the kernel, or from a handler that chains to ours. The
    // information is copied since libc's idea of a context reaches over it.
    unsafe {
        if MEMORY_FAULTS.contains(&signal) {
            let details = info.as_ref().copied();
            if let (Some(catcher), Some(details), Some(context)) = (CATCHER.get(), &details, context.as_mut())
                && catcher(details, context)
            {
                return;
            }
            if !action.has_handler() {
                return take_default(action, signal, details.map_or(libc::SI_USER, |details| details.si_code));
            }
            if action.has(SA_RESETHAND) {
                exchange(&glibcs_own, signal, Some(Action { handler: libc::SIG_DFL, ..*action }));
            }
        }
        match GATE.get() {
            _ if !action.has_handler() => {}
            Some(gate) => gate(action, signal, info, context),
            None => action.call(signal, info, context),
        }
    }
}

/// Does what the kernel would have done with a memory fault's signal that has no handler.
fn take_default(action: &Action, signal: c_int, code: c_int) {
    // An instruction faults again when we return, so a core dump shows the true place and address.
    let recurs = code > 0 && (signal, code) != (SIGBUS, libc::BUS_MCEERR_AO);
    if recurs || action.handler == libc::SIG_DFL {
        glibcs_own(signal, Some(&Action::DEFAULT.to_c()), &mut Action::DEFAULT.to_c());
        if !recurs {
            // SAFETY: it has no preconditions.
            unsafe { libc::raise(signal) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;

    static PAGE: AtomicUsize = AtomicUsize::new(0);

    fn unprotect(info: &siginfo_t, _: &mut ucontext_t) -> bool {
        // SAFETY: a memory fault has an address, and the page is the test's.
        unsafe {
            info.si_addr().addr() == PAGE.load(Ordering::Relaxed)
                && mm::mprotect(info.si_addr(), 1, MprotectFlags::WRITE).is_ok()
        }
    }

    #[test]
    fn the_catcher_comes_before_any_action_and_the_program_does_not_see_it() {
        let aborting = Action { handler: (libc::abort as *const ()).addr(), flags: SA_RESETHAND, mask: Mask::EMPTY };
        catch_faults(unprotect);
        let original = exchange(&glibcs_own, SIGSEGV, None).map(Action::from_c);
        for action in [Action::DEFAULT, Action { handler: libc::SIG_IGN, ..Action::DEFAULT }, aborting] {
            exchange(&glibcs_own, SIGSEGV, Some(action));
            // SAFETY: the page is new, and the catcher makes it writable.
            unsafe {
                let page = mm::mmap_anonymous(ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
                PAGE.store(page.addr(), Ordering::SeqCst);
                page.cast::<u8>().write_volatile(1);
            }
            assert_eq!(exchange(&glibcs_own, SIGSEGV, None).unwrap().sa_sigaction, action.handler);
        }
        exchange(&glibcs_own, SIGSEGV, original);
    }
}
