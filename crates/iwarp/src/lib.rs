//! iWARP over plain TCP sockets: MPA, DDP and RDMAP.
//!
//! [`wire`] has the formats, and [`engine`] one queue pair's stream. [`transport`] runs the connections,
//! as a [`nicless_core::Transport`] with its connector. None of these does I/O or reads a clock: `io`
//! gives them the kernel's TCP, and the simulator its own.
//!
//! This crate is internal to nicless; its interface may change in any release.

pub mod engine;
mod io;
pub mod transport;
pub mod wire;

pub use io::{Kernel, describe};
pub use transport::Iwarp;
pub use transport::device::describe_link;
