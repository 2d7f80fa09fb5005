//! What nicless needs from the process that hosts it: its memory, descriptors that do not
//! outlive a fork, a quiet thread and a log.
//!
//! This crate is internal to nicless; its interface may change in any release.

pub mod address_space;
pub mod bytes;
pub mod claim;
pub mod code;
pub mod credentials;
pub mod diagnostics;
pub mod exit;
pub mod findings;
pub mod fork;
pub mod glibc;
pub mod guard;
pub mod interface;
pub mod last_thread;
pub mod lock;
pub mod log;
pub mod lookout;
pub mod mapping;
pub mod pages;
pub mod patience;
pub mod random;
pub mod reactor;
pub mod scheduling;
pub mod signals;
pub mod slots;
pub mod stderr;
pub mod thread;
pub mod timeouts;
pub mod watermark;
