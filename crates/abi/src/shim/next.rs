//! The function that a call would have reached without the shim.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::lookup::object_at;
use crate::error::{errno, set_errno};

/// No interposed function has more, and all are integers or pointers. On both architectures those
/// travel in registers, variadic or not, and a callee ignores the ones that it does not take.
pub type Arguments = [usize; 6];

/// It unwinds when a thread is cancelled in it, or a callback throws.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> isize;

/// The versions under which a newer glibc keeps `__xstat` and its kin for old programs alone.
const RETIRED_VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];

pub struct Next {
    name: &'static CStr,
    /// `None` for the default one.
    version: Option<&'static CStr>,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static CStr, version: Option<&'static CStr>) -> Self {
        Self { name, version, address: AtomicPtr::new(ptr::null_mut()) }
    }

    fn find_in(&self, handle: *mut c_void) -> Option<*mut c_void> {
        let mut versions = std::iter::once(self.version).chain(RETIRED_VERSIONS.map(Some));
        versions.find_map(|version| {
            // SAFETY: the handle is one that `dlsym` takes, and the strings end with a zero.
            let address = unsafe {
                match version {
                    Some(version) => libc::dlvsym(handle, self.name.as_ptr(), version.as_ptr()),
                    None => libc::dlsym(handle, self.name.as_ptr()),
                }
            };
            (!address.is_null()).then_some(address)
        })
    }

    /// `libc_malloc_debug.so` has its functions under a version that `dlsym` passes over, for libc's `found`.
    fn debugging_version(&self, found: *mut c_void) -> Option<*mut c_void> {
        let object = |address| object_at(address).map(|(object, _)| object);
        if ![c"free", c"realloc", c"malloc_trim"].contains(&self.name)
            || object(found) != object(libc::gnu_get_libc_version as _)
        {
            return None;
        }
        let version = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
        // SAFETY: the strings end with a zero.
        Some(unsafe { libc::dlvsym(libc::RTLD_NEXT, self.name.as_ptr(), version.as_ptr()) }).filter(|it| !it.is_null())
    }

    /// Runs as a constructor, since `dlsym` is not safe in a signal handler and forgets what
    /// `dlerror` had to say. Only a call from an earlier constructor gets here later.
    #[cold]
    pub fn resolve(&self) -> *mut c_void {
        let before = errno();
        // Libc comes before us where we are loaded only as another library's dependency.
        let address = self.find_in(libc::RTLD_NEXT).or_else(|| {
            // SAFETY: libc is loaded already, so none of its code runs.
            let libc = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            (!libc.is_null()).then(|| self.find_in(libc)).flatten()
        });
        let address = address.map(|address| self.debugging_version(address).unwrap_or(address));
        // SAFETY: this only discards the message of a failed search.
        unsafe { libc::dlerror() };
        let address = address.unwrap_or(missing as *mut c_void);
        self.address.store(address, Ordering::Relaxed);
        set_errno(before);
        address
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Ordering::Relaxed);
        if known.is_null() { self.resolve() } else { known }
    }

    #[inline]
    pub fn is_resolved(&self) -> bool {
        !self.address.load(Ordering::Relaxed).is_null()
    }

    /// # Safety
    /// The arguments are what the function of this name takes.
    #[inline]
    pub unsafe fn call(&self, [a, b, c, d, e, f]: Arguments) -> isize {
        // SAFETY: the address is a function's, which `Arguments` suits; the caller vouches for the values.
        unsafe { std::mem::transmute::<*mut c_void, Function>(self.address())(a, b, c, d, e, f) }
    }
}

/// Stands for a function that an old glibc lacks. All of those fail with -1.
extern "C" fn missing() -> isize {
    set_errno(libc::ENOSYS);
    -1
}
