//! Guarded accesses on x86-64.
//!
//! Short copies are *leaves*: functions of a known size that leave the stack alone, so that the
//! handler can return from them. That costs a small message one call, and no thread-local state.

use std::arch::{asm, naked_asm};

use libc::{REG_RAX, REG_RIP, REG_RSP};

use super::Function;

/// The most bytes that [`copy_short`] takes.
pub(super) const SHORT: usize = 128;
/// Each leaf is padded to this many bytes of code.
const LEAF_SIZE: usize = 320;

/// Copies `rdx` bytes from `rsi` to `rdi`, as a first and a last part that may overlap. It loads
/// all before it stores any, so the two places may overlap too.
#[unsafe(naked)]
unsafe extern "C" fn copy_leaf() {
    naked_asm!(
        "2:",
        ".cfi_startproc",
        "xor eax, eax",
        "cmp edx, 32",
        "jb 4f",
        "movups xmm0, [rsi]",
        "movups xmm1, [rsi + 16]",
        "movups xmm2, [rsi + rdx - 32]",
        "movups xmm3, [rsi + rdx - 16]",
        "cmp edx, 64",
        "ja 3f",
        "22:",
        "movups [rdi], xmm0",
        "movups [rdi + 16], xmm1",
        "movups [rdi + rdx - 32], xmm2",
        "movups [rdi + rdx - 16], xmm3",
        "ret",
        "3:",
        "movups xmm4, [rsi + 32]",
        "movups xmm5, [rsi + 48]",
        "movups xmm6, [rsi + rdx - 64]",
        "movups xmm7, [rsi + rdx - 48]",
        "movups [rdi + 32], xmm4",
        "movups [rdi + 48], xmm5",
        "movups [rdi + rdx - 64], xmm6",
        "movups [rdi + rdx - 48], xmm7",
        "jmp 22b",
        "4:",
        "lea ecx, [rdx - 8]",
        "cmp ecx, 8",
        "ja 5f",
        "movq xmm0, [rsi]",
        "movq xmm1, [rsi + rcx]",
        "movq [rdi], xmm0",
        "movq [rdi + rcx], xmm1",
        "ret",
        "5:",
        "cmp edx, 8",
        "jb 6f",
        "movups xmm0, [rsi]",
        "movups xmm1, [rsi + rdx - 16]",
        "movups [rdi], xmm0",
        "movups [rdi + rdx - 16], xmm1",
        "ret",
        "6:",
        "cmp edx, 4",
        "jb 7f",
        "movd xmm0, [rsi]",
        "movd xmm1, [rsi + rdx - 4]",
        "movd [rdi], xmm0",
        "movd [rdi + rdx - 4], xmm1",
        "ret",
        "7:",
        "cmp edx, 1",
        "jb 9f",
        "movzx ecx, byte ptr [rsi]",
        "je 8f",
        "movzx eax, word ptr [rsi + rdx - 2]",
        "mov [rdi + rdx - 2], ax",
        "xor eax, eax",
        "8:",
        "mov [rdi], cl",
        "9:",
        "ret",
        ".cfi_endproc",
        ".org 2b + {size}, 0xcc",
        size = const LEAF_SIZE,
    )
}

/// Copies `rdx` bytes, which are 8, 4 or 1, with a single store.
#[unsafe(naked)]
unsafe extern "C" fn store_leaf() {
    naked_asm!(
        "2:",
        ".cfi_startproc",
        "xor eax, eax",
        "cmp edx, 4",
        "jbe 3f",
        "mov rcx, [rsi]",
        "mov [rdi], rcx",
        "ret",
        "3:",
        "jb 4f",
        "mov ecx, [rsi]",
        "mov [rdi], ecx",
        "ret",
        "4:",
        "movzx ecx, byte ptr [rsi]",
        "mov [rdi], cl",
        "ret",
        ".cfi_endproc",
        ".org 2b + {size}, 0xcc",
        size = const LEAF_SIZE,
    )
}

/// # Safety
/// As for [`super::copy`], and `len` is at most [`SHORT`].
#[inline(always)]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) -> bool {
    let faulted: u32;
    // SAFETY: the leaf touches these bytes and registers alone.
    unsafe {
        asm!("call {}", sym copy_leaf, in("rdi") to, in("rsi") from, in("rdx") len, out("eax") faulted, out("rcx") _,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _);
    }
    faulted == 0
}

/// Copies 8, 4 or 1 bytes with one store, which others see after all earlier ones.
///
/// # Safety
/// As for [`super::copy`], and `to` is aligned to `width`.
#[inline(always)]
pub(crate) unsafe fn store_last(from: *const u8, to: *mut u8, width: usize) -> bool {
    let faulted: u32;
    // SAFETY: the leaf touches these bytes and registers alone. Every store is a release here.
    unsafe {
        asm!("call {}", sym store_leaf, in("rdi") to, in("rsi") from, in("rdx") width, out("eax") faulted, out("rcx") _);
    }
    faulted == 0
}

/// Saves the callee-saved registers, notes the stack pointer in `frame`, calls `function` and
/// returns 0. After a fault, [`leave`] returns 1 in its place.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn enter(a: usize, b: usize, c: usize, function: Function, frame: *mut usize) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 56",
        ".cfi_def_cfa_offset 64",
        "mov [rsp], rbx",
        "mov [rsp + 8], rbp",
        "mov [rsp + 16], r12",
        "mov [rsp + 24], r13",
        "mov [rsp + 32], r14",
        "mov [rsp + 40], r15",
        "mov [r8], rsp",
        "call rcx",
        "xor eax, eax",
        "add rsp, 56",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
    )
}

#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        "mov rbx, [rsp]",
        "mov rbp, [rsp + 8]",
        "mov r12, [rsp + 16]",
        "mov r13, [rsp + 24]",
        "mov r14, [rsp + 32]",
        "mov r15, [rsp + 40]",
        "cld",
        "mov eax, 1",
        "add rsp, 56",
        "ret",
    )
}

#[unsafe(naked)]
unsafe extern "C" fn just_return() {
    naked_asm!("ret")
}

/// If the thread is in a leaf, has it return 1.
pub(super) fn leave_leaf(context: &mut libc::ucontext_t) -> bool {
    let registers = &mut context.uc_mcontext.gregs;
    let at = registers[REG_RIP as usize] as usize;
    let is_inside =
        [copy_leaf as Function, store_leaf as Function].iter().any(|leaf| at.wrapping_sub(leaf.addr()) < LEAF_SIZE);
    if is_inside {
        (registers[REG_RIP as usize], registers[REG_RAX as usize]) = (just_return as Function as i64, 1);
    }
    is_inside
}

/// If the thread is below [`enter`], whose stack pointer is `frame`, has that return 1.
pub(super) fn leave_call(context: &mut libc::ucontext_t, frame: usize) -> bool {
    if frame != 0 {
        let registers = &mut context.uc_mcontext.gregs;
        (registers[REG_RIP as usize], registers[REG_RSP as usize]) = (leave as Function as i64, frame as i64);
    }
    frame != 0
}
