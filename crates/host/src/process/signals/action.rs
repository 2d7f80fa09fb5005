//! The actions that the program has asked for, each with an entry point of its own.
//!
//! The kernel is given the entry point, whose address says which action is meant. So the kernel's
//! table stays the only one: nothing needs a lock, a `vfork` child changes nothing for its parent,
//! and code that got an entry point behind our back can chain to it or put it back.

use std::arch::naked_asm;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Mask;

const CAPACITY: usize = 1024;
const ENTRY_SIZE: usize = if cfg!(target_arch = "x86_64") { 10 } else { 8 };

/// Each is set once, by the thread that drew its index, so nobody ever waits for one.
static ACTIONS: [OnceLock<Action>; CAPACITY] = [const { OnceLock::new() }; CAPACITY];
static DRAWN: AtomicUsize = AtomicUsize::new(0);

/// A `struct sigaction`, as the program gave it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Action {
    pub handler: libc::sighandler_t,
    pub flags: c_int,
    pub mask: Mask,
}

impl Action {
    pub const DEFAULT: Self = Self { handler: libc::SIG_DFL, flags: 0, mask: Mask::EMPTY };

    pub fn from_c(mut action: libc::sigaction) -> Self {
        // SAFETY: the set is initialised, and ours.
        let mask = *unsafe { Mask::within(&raw mut action.sa_mask) };
        Self { handler: action.sa_sigaction, flags: action.sa_flags, mask }
    }

    pub fn to_c(self) -> libc::sigaction {
        // SAFETY: all zeros is a valid action, with an empty set.
        unsafe {
            let mut action = libc::sigaction { sa_sigaction: self.handler, sa_flags: self.flags, ..std::mem::zeroed() };
            *Mask::within(&raw mut action.sa_mask) = self.mask;
            action
        }
    }

    pub fn has(&self, flag: c_int) -> bool {
        self.flags & flag != 0
    }

    pub(super) fn has_handler(&self) -> bool {
        ![libc::SIG_DFL, libc::SIG_IGN, libc::SIG_ERR].contains(&self.handler)
    }

    /// `None` once the program has used up all entry points, on as many different actions.
    pub(super) fn entry_point(self) -> Option<libc::sighandler_t> {
        let known = ACTIONS.iter().take(DRAWN.load(Ordering::Relaxed)).position(|action| action.get() == Some(&self));
        let index = known.or_else(|| {
            let index = DRAWN.fetch_add(1, Ordering::Relaxed);
            ACTIONS.get(index)?.set(self).ok().map(|()| index)
        })?;
        Some(first_entry_point() + index * ENTRY_SIZE)
    }

    /// The action that `handler` stands for, if that is an entry point.
    pub(super) fn behind(handler: libc::sighandler_t) -> Option<&'static Self> {
        Self::at(handler.wrapping_sub(first_entry_point()) / ENTRY_SIZE)
    }

    pub(super) fn at(index: usize) -> Option<&'static Self> {
        ACTIONS.get(index)?.get()
    }
}

fn first_entry_point() -> usize {
    (entry_points as *const ()).addr()
}

/// Each passes its index to the dispatcher as a fourth argument. The instructions are spelt in
/// bytes, since an assembler would shorten the last jumps.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
extern "C" fn entry_points() {
    naked_asm!(
        ".set .Lnicless_entry, 0",
        ".rept {count}",
        ".byte 0xb9", // mov ecx, index
        ".long .Lnicless_entry",
        ".byte 0xe9", // jmp past the last
        ".long ({count} - 1 - .Lnicless_entry) * {size}",
        ".set .Lnicless_entry, .Lnicless_entry + 1",
        ".endr",
        "jmp {dispatch}",
        count = const CAPACITY,
        size = const ENTRY_SIZE,
        dispatch = sym super::dispatch::dispatch,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
extern "C" fn entry_points() {
    naked_asm!(
        ".set .Lnicless_entry, 0",
        ".rept {count}",
        "movz w3, #.Lnicless_entry",
        "b {dispatch}",
        ".set .Lnicless_entry, .Lnicless_entry + 1",
        ".endr",
        count = const CAPACITY,
        dispatch = sym super::dispatch::dispatch,
    )
}
