//! `dlsym`, for the one caller that must find the functions that we hide from it.
//!
//! A sanitizer that is linked into the program, or preloaded before us, stands in front of `mmap`
//! itself, and asks for the next one. That must be ours, or we would not see the program's calls.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::shim::lookup::object_at;

/// A hidden function: the one that calls of its name reach first, and ours.
pub type Hidden = (*const c_void, *const c_void);

static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Returns our function if that is the answer, and otherwise readies [`NEXT`].
unsafe extern "C" fn answer(handle: *mut c_void, name: *const c_char, caller: *const c_void) -> *const c_void {
    // SAFETY: the caller passes a string.
    let name = unsafe { CStr::from_ptr(name) };
    if handle == libc::RTLD_NEXT
        && let Some((first, ours)) = super::hidden(name.to_bytes())
        && let Some((object, true)) = object_at(first)
        && object_at(caller).is_some_and(|callers| callers.0 == object)
        && object_at(ours).is_some_and(|our| our.0 != object)
    {
        return ours;
    }
    if NEXT.load(Ordering::Relaxed).is_null() {
        // Every glibc has this version. Ours has none, so it is never the one that is found.
        let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
        // SAFETY: the strings end with a zero.
        let find = |handle| NonNull::new(unsafe { libc::dlvsym(handle, c"dlsym".as_ptr(), version.as_ptr()) });
        // Libc comes before us where we are loaded only as another library's dependency.
        let next = find(libc::RTLD_NEXT).or_else(|| find(libc::RTLD_DEFAULT));
        NEXT.store(next.map_or(ptr::null_mut(), NonNull::as_ptr), Ordering::Relaxed);
    }
    ptr::null()
}

/// It jumps to libc's, which learns from the return address whose next function is meant.
#[unsafe(naked)]
pub unsafe extern "C" fn entry() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, [rsp]",
        "sub rsp, 24",
        ".cfi_def_cfa_offset 32",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {answer}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_def_cfa_offset 8",
        "test rax, rax",
        "jz 2f",
        "ret",
        "2:",
        "jmp [rip + {next}]",
        ".cfi_endproc",
        answer = sym answer,
        next = sym NEXT,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "mov x2, x30",
        "stp x29, x30, [sp, #-32]!",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "bl {answer}",
        "mov x9, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "cbz x9, 2f",
        "mov x0, x9",
        "ret",
        "2:",
        "adrp x16, {next}",
        "ldr x16, [x16, :lo12:{next}]",
        "br x16",
        answer = sym answer,
        next = sym NEXT,
    );
}
