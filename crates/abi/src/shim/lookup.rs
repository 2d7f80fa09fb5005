//! Asking the dynamic loader where an address lies.

use std::ffi::{c_int, c_void};
use std::ptr;

/// The object that holds `address`, and whether a symbol of its own is there.
pub fn object_at(address: *const c_void) -> Option<(*mut c_void, bool)> {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut symbol = ptr::null_mut::<c_void>();
    // SAFETY: all zeros is a valid description. The loader fills it, and gives NULL or an entry of a symbol table.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr1(address, &raw mut info, &raw mut symbol, RTLD_DL_SYMENT) != 0;
        is_known.then(|| (info.dli_fbase, symbol.cast::<libc::Elf64_Sym>().as_ref().is_some_and(|it| it.st_shndx != 0)))
    }
}
