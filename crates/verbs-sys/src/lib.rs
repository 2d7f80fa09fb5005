//! The C structures and constants of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>`, as of
//! rdma-core 65, under their C names.
//!
//! C enumerations are plain integers here, since a caller may store any value in them. A test
//! holds every size, offset and value against the installed headers.
//!
//! This crate is internal to nicless; its interface may change in any release.
#![allow(non_camel_case_types)]

#[macro_use]
mod define;

mod cm;
mod constants;
mod context;
mod device;
#[cfg(test)]
mod header_check;
mod objects;
mod work;

pub use cm::*;
pub use constants::*;
pub use context::*;
pub use device::*;
pub use objects::*;
pub use work::*;

/// A member that points to a function or structure which this crate does not describe.
pub type Opaque = *mut std::ffi::c_void;
