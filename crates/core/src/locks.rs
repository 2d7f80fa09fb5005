//! The locks between the control plane and the workers. In this crate's unit tests they run on loom,
//! so a test that makes a [`crate::Device`] outside a model belongs in `tests/`.

#[cfg(not(test))]
pub(crate) use std::sync::{Mutex, MutexGuard};

#[cfg(test)]
pub(crate) use loom::sync::{Mutex, MutexGuard};
#[cfg(not(test))]
pub(crate) use nicless_host::wait::lock::{Guard, Lock};
#[cfg(test)]
pub(crate) use nicless_models::lock::{Guard, Lock};
