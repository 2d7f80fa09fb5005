//! Pointers that the C caller has passed, and the tables through which it calls us.

use std::mem::offset_of;
use std::{mem, ptr, slice};

use nicless_core::{Refusal, RefusalKind, Sge, refuse};
use nicless_verbs_sys::ibv_sge;

use crate::error::Result;

/// NULL, or a pointer to as many `T` as the manual page says, for the length of the call.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

#[cold]
pub fn null(name: &str) -> Refusal {
    Refusal::new(RefusalKind::Invalid, format_args!("{name} is NULL"))
}

impl<T> Ptr<T> {
    /// # Safety
    /// `pointer` is a member of a structure that the caller has passed, and is in use there.
    #[inline]
    pub unsafe fn from_member(pointer: *mut T) -> Self {
        Self(pointer)
    }

    #[inline]
    pub fn raw(self) -> *mut T {
        self.0
    }

    /// Refuses NULL, before a call does something whose result it could not deliver.
    #[inline]
    pub fn required(self, name: &str) -> Result<Self> {
        if self.0.is_null() { Err(null(name)) } else { Ok(self) }
    }

    #[inline]
    pub fn get(&self, name: &str) -> Result<&T> {
        // SAFETY: the type's promise.
        unsafe { self.0.as_ref() }.ok_or_else(|| null(name))
    }

    /// For a structure in which the call answers.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut T> {
        // SAFETY: the type's promise.
        unsafe { self.0.as_mut() }.ok_or_else(|| null(name))
    }

    #[inline]
    pub fn list(&self, name: &str, length: usize) -> Result<&[T]> {
        // SAFETY: the type's promise; `length` is the count that came with the pointer.
        Ok(if length == 0 { &[] } else { unsafe { slice::from_raw_parts(self.required(name)?.0, length) } })
    }

    /// Stores a result, unless the caller wants none.
    #[inline]
    pub fn store(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the type's promise.
            unsafe { self.0.write(value) };
        }
    }

    /// Stores element `index` of an array whose structures have `size` bytes in the caller's
    /// headers: fewer than ours are cut short, and more are filled with zeros.
    pub fn store_sized(self, name: &str, index: usize, size: usize, value: &T) -> Result<()> {
        // SAFETY: the type's promise; `index` and `size` are within what came with the pointer.
        unsafe {
            let to = self.required(name)?.0.cast::<u8>().add(index * size);
            to.write_bytes(0, size);
            ptr::copy_nonoverlapping(ptr::from_ref(value).cast(), to, size.min(size_of::<T>()));
        }
        Ok(())
    }
}

const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, length) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

#[inline]
pub fn as_sges(list: Ptr<ibv_sge>) -> Ptr<Sge> {
    // SAFETY: it is the same pointer, to a structure of the same layout.
    unsafe { Ptr::from_member(list.raw().cast()) }
}

/// Refuses the bits of `value` that are not in `supported`.
pub fn only_supported<N: Into<u64>>(name: &str, value: N, supported: N) -> Result<()> {
    let others = value.into() & !supported.into();
    if others != 0 {
        refuse!(Unsupported, "{name} has bits {others:#x}, which the device does not support");
    }
    Ok(())
}

/// Refuses the bits of `value` that mean nothing.
pub fn only_known(name: &str, value: u32, known: u32) -> Result<()> {
    if value & !known != 0 {
        refuse!(BeyondLimit, "{name} has bits {:#x}, which are unknown", value & !known);
    }
    Ok(())
}

/// Refuses a negative count.
#[inline]
pub fn count(name: &str, value: i32) -> Result<u32> {
    #[cold]
    fn negative(name: &str, value: i32) -> Result<u32> {
        refuse!(Invalid, "{name} is {value}")
    }
    value.try_into().or_else(|_| negative(name, value))
}

/// A parameter of ours, and the C type that it stands for.
///
/// # Safety
/// The two are passed alike.
pub unsafe trait Argument {
    type C;
}

// SAFETY: `Ptr` is transparent.
unsafe impl<T> Argument for Ptr<T> {
    type C = *mut T;
}

macro_rules! plain_arguments {
    ($($type:ty),*) => {$(
        // SAFETY: it is the same type.
        unsafe impl Argument for $type {
            type C = $type;
        }
    )*};
}
plain_arguments!(u8, u16, u32, i32, u64, usize);

macro_rules! slot_makers {
    ($abi:literal: $($name:ident($($type:ident),*),)*) => {$(
        /// Puts a function in a table's slot, provided that their signatures agree.
        pub fn $name<$($type: Argument,)* R>(
            function: extern $abi fn($($type),*) -> R,
        ) -> Option<unsafe extern "C" fn($($type::C),*) -> R> {
            // SAFETY: by `Argument`, the two signatures are called alike.
            Some(unsafe { mem::transmute_copy(&function) })
        }
    )*};
}
slot_makers!("C": slot1(A), slot2(A, B), slot3(A, B, D), slot4(A, B, D, E), slot5(A, B, D, E, F), slot6(A, B, D, E, F, G),);
// A signal handler may throw out of the verbs that programs spin on.
slot_makers!("C-unwind": unwinding_slot3(A, B, D),);
