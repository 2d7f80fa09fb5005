//! glibc's own functions, whatever other libraries export under the same names.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

pub struct Function {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Function {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// `otherwise` serves a program that has no shared glibc. The first call takes the loader's
    /// lock, so a library makes it in a constructor.
    #[inline]
    pub fn address(&self, otherwise: *const ()) -> *const () {
        let known = self.address.load(Ordering::Relaxed);
        if known.is_null() { self.resolve(otherwise) } else { known.cast_const().cast() }
    }

    #[cold]
    fn resolve(&self, otherwise: *const ()) -> *const () {
        // SAFETY: the strings end with a zero, and libc is loaded already, so none of its code runs.
        let found = unsafe {
            let libc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if libc.is_null() { libc } else { libc::dlsym(libc, self.name.as_ptr()) }
        };
        let address = if found.is_null() { otherwise } else { found.cast_const().cast() };
        self.address.store(address.cast_mut().cast(), Ordering::Relaxed);
        address
    }
}
