//! RoCEv2 over plain UDP sockets.
//!
//! [`wire`] has the formats. [`engine`] is the InfiniBand transport layer and [`cm`] its connection manager,
//! and a [`port::Port`] holds one of each. None of these has a socket or a clock, so the simulator runs them
//! too. `io` joins a port to the kernel as a [`nicless_core::Transport`].
//!
//! This crate is internal to nicless; its interface may change in any release.

pub mod cm;
pub mod engine;
mod fold;
mod io;
pub mod port;
pub mod wire;

pub use io::{CaptureTap, Factory, Roce, TidFlows, UdpPort, check_link, describe, describe_link};
