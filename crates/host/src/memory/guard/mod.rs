//! Accesses to memory that end early on SIGSEGV or SIGBUS, instead of ending the process.
//!
//! A program can take registered memory away in ways that nobody tells us of, such as truncating
//! its file. The accesses are made in assembly, which also keeps them from being data races with
//! a program's atomics: to the compiler they could be relaxed atomic accesses of single bytes.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

pub(crate) use arch::store_last;

use crate::process::signals::{self, Mask};

/// A function of up to three integers or pointers.
type Function = *const c_void;

static MEMMOVE: AtomicPtr<c_void> = AtomicPtr::new(libc::memmove as *mut c_void);
/// Saves looking at [`FAULT`] in a process that has never had one.
static ANY_FAULT: AtomicBool = AtomicBool::new(false);
static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
static EXPECTS_SIGBUS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TAKES_SIGBUS: Cell<bool> = const { Cell::new(false) };
    /// The stack pointer of the guarded call that this thread is in, or 0.
    static FRAME: Cell<usize> = const { Cell::new(0) };
    static FAULT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Has copies call this in place of the `memmove` that the linker found, which may be a
/// sanitizer's. That would take the device's accesses for the program's, and report them.
///
/// # Safety
/// It is a `memmove`.
pub unsafe fn copy_with(memmove: *mut c_void) {
    MEMMOVE.store(memmove, Ordering::Relaxed);
}

/// Puts our handler in front of the program's. Without it, a fault is the process's like any other.
pub fn install() {
    signals::catch_faults(recover);
    IS_INSTALLED.store(true, Ordering::Relaxed);
}

/// A file's pages are about to be accessed, and any process may truncate the file.
pub(crate) fn expect_truncation() {
    EXPECTS_SIGBUS.fetch_or(IS_INSTALLED.load(Ordering::Relaxed), Ordering::Relaxed);
}

/// Readies this thread for guarded accesses. Workers often block every signal, and a fault whose
/// signal is blocked ends the process.
#[inline]
pub(crate) fn admit_thread() {
    if EXPECTS_SIGBUS.load(Ordering::Relaxed) && !TAKES_SIGBUS.replace(true) {
        Mask::of(libc::SIGBUS).apply(libc::SIG_UNBLOCK);
    }
}

/// If the fault is a guarded access's, makes the access fail once the handler returns, and returns true.
fn recover(signal: &libc::siginfo_t, context: &mut libc::ucontext_t) -> bool {
    let is_fault = signal.si_code > 0;
    if !is_fault || !(arch::leave_leaf(context) || arch::leave_call(context, FRAME.get())) {
        return false;
    }
    // SAFETY: both signals carry an address when the kernel raises them.
    FAULT.set(Some(unsafe { signal.si_addr() }.addr()));
    ANY_FAULT.store(true, Ordering::Relaxed);
    true
}

/// Runs `accesses`, and returns the address at which one of them has faulted on this thread.
#[inline(always)]
pub fn watch<T>(accesses: impl FnOnce() -> T) -> Result<T, usize> {
    take_fault();
    let result = accesses();
    take_fault().map_or(Ok(result), Err)
}

#[inline(always)]
fn take_fault() -> Option<usize> {
    #[cold]
    fn take() -> Option<usize> {
        FAULT.take()
    }
    if ANY_FAULT.load(Ordering::Relaxed) { take() } else { None }
}

/// Returns false if `function` has faulted.
///
/// # Safety
/// The arguments suit `function`, which does not unwind and can be abandoned at any access.
#[inline]
unsafe fn call(function: Function, [a, b, c]: [usize; 3]) -> bool {
    FRAME.with(|frame| {
        let outer = frame.get();
        // SAFETY: as the caller promises; the slot is this thread's.
        let faulted = unsafe { arch::enter(a, b, c, function, frame.as_ptr()) };
        frame.set(outer);
        faulted == 0
    })
}

/// Runs `access`, or returns `None` if it faults. A panic in it ends the process.
///
/// # Safety
/// It can be abandoned at any access: it holds no lock, and nothing that must be dropped.
#[inline]
pub unsafe fn run<T: Copy, F: FnMut() -> T>(access: F) -> Option<T> {
    extern "C" fn work<T, F: FnMut() -> T>(state: &mut (F, Option<T>)) {
        state.1 = Some(state.0());
    }
    let mut state = (access, None);
    // SAFETY: `work` takes this pointer and cannot unwind; the caller promises the rest.
    let done = unsafe { call(work::<T, F> as Function, [(&raw mut state).expose_provenance(), 0, 0]) };
    state.1.filter(|_| done)
}

/// Copies `len` bytes, which may overlap, or returns false if that has faulted.
///
/// # Safety
/// Whatever is mapped at the two places may be read and written.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) -> bool {
    // SAFETY: as the caller promises.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len <= arch::SHORT {
            return arch::copy_short(from, to, len);
        }
        copy_long(from, to, len)
    }
}

#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) -> bool {
    // SAFETY: these are `memmove`'s arguments, and it keeps no state.
    unsafe { call(MEMMOVE.load(Ordering::Relaxed), [to.expose_provenance(), from.expose_provenance(), len]) }
}
