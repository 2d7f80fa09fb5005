//! `syscall`, through which allocators and other libraries' memory hooks reach the kernel.
//!
//! It is written out in full: `vfork`, `clone` and `rt_sigreturn` cannot bear a frame of ours, and
//! an allocator that is starting up cannot bear a search for libc's function.

use std::arch::naked_asm;
use std::ffi::c_long;

use super::mappings::{self, Real};
use crate::error::set_errno;
use crate::shim::next::Arguments;

struct SystemCall(c_long);

impl Real for SystemCall {
    unsafe fn call(&self, [a, b, c, d, e, f]: Arguments) -> isize {
        // SAFETY: as the caller promises.
        unsafe { direct(self.0, a, b, c, d, e, f) }
    }
}

/// For memory that the library has mapped for the program.
///
/// # Safety
/// As for `munmap`.
pub unsafe fn unmap(start: usize, length: usize) {
    // SAFETY: as the caller promises.
    unsafe { mappings::unmap(&SystemCall(libc::SYS_munmap), [start, length, 0, 0, 0, 0]) };
}

extern "C" fn fail(negated: isize) -> isize {
    set_errno(-negated as i32);
    -1
}

#[unsafe(naked)]
unsafe extern "C" fn direct(number: c_long, _: usize, _: usize, _: usize, _: usize, _: usize, _: usize) -> isize {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "mov rax, rdi",
        "mov rdi, rsi",
        "mov rsi, rdx",
        "mov rdx, rcx",
        "mov r10, r8",
        "mov r8, r9",
        "mov r9, [rsp + 8]",
        "syscall",
        "mov rdi, rax",
        "cmp rax, -4095",
        "jae {}",
        "ret",
        ".cfi_endproc",
        sym fail,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "mov w8, w0",
        "mov x0, x1",
        "mov x1, x2",
        "mov x2, x3",
        "mov x3, x4",
        "mov x4, x5",
        "mov x5, x6",
        "svc #0",
        "cmn x0, #4095",
        "b.cs 2f",
        "ret",
        "2:",
        "b {}",
        ".cfi_endproc",
        sym fail,
    );
}

macro_rules! watching {
    ($($number:ident => $handler:ident,)+) => {
        unsafe extern "C" fn watched(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize {
            // The kernel reads only the lower half.
            let (real, arguments) = (SystemCall((number as i32).into()), [a, b, c, d, e, f]);
            // SAFETY: the program is making this call.
            unsafe {
                match real.0 {
                    $(libc::$number => mappings::$handler(&real, arguments),)+
                    _ => real.call(arguments),
                }
            }
        }

        #[unsafe(naked)]
        pub unsafe extern "C" fn entry() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                $(concat!("cmp edi, {", stringify!($number), "}"), "je {watched}",)+
                "jmp {direct}",
                $($number = const libc::$number,)+
                watched = sym watched,
                direct = sym direct,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                $(concat!("cmp w0, #{", stringify!($number), "}"), "b.eq 2f",)+
                "b {direct}",
                "2:",
                "b {watched}",
                $($number = const libc::$number,)+
                watched = sym watched,
                direct = sym direct,
            );
        }
    };
}

watching! {
    SYS_mmap => map,
    SYS_munmap => unmap,
    SYS_mremap => remap,
    SYS_madvise => advise,
    SYS_mprotect => protect,
    SYS_pkey_mprotect => protect_with_key,
    SYS_shmat => attach_segment,
    SYS_shmdt => detach_segment,
}
