//! iWARP over plain TCP sockets: MPA, DDP and RDMAP.
//!
//! [`wire`] has the formats, [`engine`] the protocol as a state machine without socket or clock,
//! and `io` joins them to the kernel as a [`nicless_core::Transport`] with its connector.
//!
//! This crate is internal to nicless; its interface may change in any release.

pub mod engine;
mod io;
pub mod wire;

pub use io::{Iwarp, describe, describe_link};
