//! Keeping the program's signal handlers out of our verbs.
//!
//! On a card the verbs that a Ctrl-C handler calls are system calls, and a signal is handled only
//! once a system call has ended. So it is here: a signal that lands within a verb waits until the
//! verb returns, and its handler finds none of our locks held by its own thread.

use std::arch::{asm, global_asm, naked_asm};
use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, compiler_fence};

use libc::{siginfo_t, ucontext_t};
use nicless_host::process::signals::{self, Action, Mask};

use crate::error::{errno, set_errno};

/// The first deferred signal blocks all others, so only those that arrive with it need room.
const CAPACITY: usize = 4;
/// `abort` raises SIGABRT, and does not return for it to be handled later.
const URGENT: Mask = Mask(Mask::FAULTS.0 | Mask::of(libc::SIGABRT).0);

/// The part of a `siginfo_t` that the kernel fills.
type Info = [u64; 6];
type Deferred = Option<(&'static Action, Info)>;

/// One thread's state, which it shares only with its own handlers. It begins as all zeros.
struct Local {
    /// How many verbs it is in, one within another.
    depth: AtomicU8,
    in_allocator: AtomicBool,
    count: AtomicU8,
    /// The signals that we have blocked, and the program has not.
    blocked: AtomicU64,
    deferred: [Cell<Deferred>; CAPACITY],
}

// Rust's own thread-local variables cost a call in a shared library, and that call may allocate.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl nicless_deferral",
    ".hidden nicless_deferral",
    ".type nicless_deferral, @tls_object",
    "nicless_deferral:",
    ".zero {size}",
    ".size nicless_deferral, {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

/// `Local` is not `Sync`, so the reference stays with its thread.
#[inline(always)]
fn local() -> &'static Local {
    let address: *const Local;
    // SAFETY: this is each architecture's sequence for an initial-exec variable, and all zeros is a valid `Local`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, fs:0",
            "add {0}, [rip + nicless_deferral@GOTTPOFF]",
            out(reg) address,
            options(nostack, nomem, pure),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:nicless_deferral",
            "ldr {1}, [{1}, #:gottprel_lo12:nicless_deferral]",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(nostack, nomem, pure),
        );
        &*address
    }
}

/// Returns what it was before.
#[inline(always)]
fn change_depth(change: impl FnOnce(u8) -> u8) -> u8 {
    compiler_fence(SeqCst);
    let before = local().depth.load(Relaxed);
    local().depth.store(change(before), Relaxed);
    compiler_fence(SeqCst);
    before
}

/// Whether this thread is within [`without_handlers`].
#[inline(always)]
pub fn is_in_verb() -> bool {
    local().depth.load(Relaxed) != 0
}

/// Whether this thread is within [`within_allocator`].
#[inline(always)]
pub fn is_in_allocator() -> bool {
    local().in_allocator.load(Relaxed)
}

/// Runs a call of glibc's allocator. Signals are not deferred: a collector that stops the world
/// may have stopped the holder of the arena's lock already.
#[inline(always)]
pub fn within_allocator<T>(call: impl FnOnce() -> T) -> T {
    let before = is_in_allocator();
    local().in_allocator.store(true, Relaxed);
    let result = call();
    local().in_allocator.store(before, Relaxed);
    result
}

/// Runs `work`, which must not unwind, and then the handlers of the signals that came meanwhile.
/// These may never return, so the caller should own nothing that needs dropping.
#[inline(always)]
pub fn without_handlers<T>(work: impl FnOnce() -> T) -> T {
    change_depth(|depth| depth.wrapping_add(1));
    let result = work();
    change_depth(|depth| depth.wrapping_sub(1));
    if local().count.load(Relaxed) != 0 {
        deliver_deferred();
    }
    result
}

/// Whether a handler waits for this verb to return.
pub fn has_signals() -> bool {
    local().count.load(Relaxed) != 0
}

/// Whether the signal of such a handler would have ended a blocking `read` with EINTR.
pub fn is_interrupted() -> bool {
    has_signals() && local().deferred.iter().filter_map(Cell::get).any(|(action, _)| !action.has(libc::SA_RESTART))
}

/// For a wait within a verb that may last. The caller holds no lock, since handlers run meanwhile.
pub fn with_handlers<T>(wait: impl FnOnce() -> T) -> T {
    let depth = change_depth(|_| 0);
    deliver_deferred();
    let result = wait();
    change_depth(|_| depth);
    result
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn install() {
        signals::set_gate(gate);
    }
    install
};

/// # Safety
/// As for [`Action::call`].
unsafe fn gate(action: &'static Action, signal: c_int, info: *mut siginfo_t, context: *mut ucontext_t) {
    // SAFETY: as the caller promises.
    unsafe {
        if is_in_verb() && !URGENT.contains(signal) && !info.is_null() && !context.is_null() && defer(action, info) {
            let (mask, others) = (Mask::within(&raw mut (*context).uc_sigmask), signals::handled() - URGENT);
            local().blocked.fetch_or((others - *mask).0, Relaxed);
            // The kernel gives the thread this mask when we return.
            return *mask = *mask | others;
        }
        // A handler that leaves by `longjmp` leaves the verb too.
        let depth = change_depth(|_| 0);
        action.call(signal, info, context);
        change_depth(|_| depth);
    }
}

/// # Safety
/// `info` is the kernel's.
unsafe fn defer(action: &'static Action, info: *const siginfo_t) -> bool {
    let drawn =
        local().count.fetch_update(Relaxed, Relaxed, |count| (usize::from(count) < CAPACITY).then(|| count + 1));
    // SAFETY: as the caller promises.
    drawn.map(|place| local().deferred[usize::from(place)].set(Some((action, unsafe { *info.cast() })))).is_ok()
}

#[cold]
#[inline(never)]
fn deliver_deferred() {
    // Under valgrind the mask in a context has no effect, so more may come at any time.
    while !is_in_verb() && local().count.load(Relaxed) != 0 {
        let errno = errno();
        let now = (signals::handled() - URGENT).apply(libc::SIG_BLOCK);
        let deferred = local().deferred.each_ref().map(Cell::take);
        local().count.store(0, Relaxed);
        let mut programs = now - Mask(local().blocked.swap(0, Relaxed));
        for (place, &(action, info)) in deferred.iter().flatten().enumerate() {
            // Real-time signals of one number keep their order.
            let later = deferred.iter().flatten().skip(place + 1).map(|(_, info)| Mask::of(info[0] as c_int));
            programs = deliver(action, info, programs, later.fold(Mask::EMPTY, |all, one| all | one));
        }
        programs.apply(libc::SIG_SETMASK);
        set_errno(errno);
    }
}

/// Calls a handler as the kernel would in a thread whose mask is `mask`, and returns the mask to go on with.
fn deliver(action: &Action, info: Info, mask: Mask, also_blocked: Mask) -> Mask {
    const SS_AUTODISARM: c_int = 1 << 31;
    let (mut whole, mut context) = (MaybeUninit::<siginfo_t>::zeroed(), MaybeUninit::<ucontext_t>::zeroed());
    let (whole, context, signal) = (whole.as_mut_ptr(), context.as_mut_ptr(), info[0] as c_int);
    let itself = if action.has(libc::SA_NODEFER) { Mask::EMPTY } else { Mask::of(signal) };
    // SAFETY: both structures are ours, and valid when zeroed. The alternate stack is the one that
    // the program has given this thread for its handlers, and no handler is running on it.
    unsafe {
        whole.cast::<Info>().write(info);
        libc::getcontext(context);
        libc::sigaltstack(ptr::null(), &raw mut (*context).uc_stack);
        *Mask::within(&raw mut (*context).uc_sigmask) = mask;
        (mask | action.mask | itself | also_blocked).apply(libc::SIG_SETMASK);
        let stack = (*context).uc_stack;
        let disarms = stack.ss_flags == SS_AUTODISARM;
        if disarms {
            libc::sigaltstack(&libc::stack_t { ss_flags: libc::SS_DISABLE, ..stack }, ptr::null_mut());
        }
        if action.has(libc::SA_ONSTACK) && stack.ss_flags & !SS_AUTODISARM == 0 {
            call_on_stack(signal, whole, context, action.handler, (stack.ss_sp.addr() + stack.ss_size) & !15);
        } else {
            action.call(signal, whole, context);
        }
        if disarms {
            libc::sigaltstack(&raw const stack, ptr::null_mut());
        }
        *Mask::within(&raw mut (*context).uc_sigmask)
    }
}

/// Calls `handler` with the first three arguments, on the stack that ends at `top`.
#[unsafe(naked)]
unsafe extern "C-unwind" fn call_on_stack(_: c_int, _: *mut siginfo_t, _: *mut ucontext_t, handler: usize, top: usize) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        "mov rbp, rsp",
        ".cfi_def_cfa rbp, 16",
        ".cfi_offset rbp, -16",
        "mov rsp, r8",
        "call rcx",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x4",
        "blr x3",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa sp, 0",
        "ret",
        ".cfi_endproc",
    );
}
