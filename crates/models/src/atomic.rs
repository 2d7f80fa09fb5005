//! loom's atomics, made to obey a [`Flaw`].
//!
//! They also mend two of loom's false alarms. It lets a swap undo a store that came after it, so here each store
//! is a swap. And it takes `SeqCst` on an access for `AcqRel`, so a fence follows such a store.

pub use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::{Flaw, has_flaw};

pub fn fence(order: Ordering) {
    if !has_flaw(Flaw::NoFence) {
        loom::sync::atomic::fence(order);
    }
}

macro_rules! atomics {
    ($($name:ident $(<$target:ident>)?: $value:ty,)+) => {$(
        #[derive(Debug, Default)]
        pub struct $name$(<$target>)?(loom::sync::atomic::$name$(<$target>)?);

        impl$(<$target>)? std::ops::Deref for $name$(<$target>)? {
            type Target = loom::sync::atomic::$name$(<$target>)?;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl$(<$target>)? $name$(<$target>)? {
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            #[track_caller]
            pub fn store(&self, value: $value, order: Ordering) {
                self.swap(value, order);
                if order == SeqCst {
                    fence(order);
                }
            }

            #[track_caller]
            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                self.0.swap(value, if has_flaw(Flaw::NoRelease) { Relaxed } else { order })
            }
        }
    )+};
}

atomics! {
    AtomicBool: bool,
    AtomicU32: u32,
    AtomicU64: u64,
    AtomicUsize: usize,
    AtomicPtr<T>: *mut T,
}
