//! RoCEv2 over plain UDP sockets.
//!
//! [`wire`] has the formats, [`engine`] the InfiniBand transport layer and [`cm`] its connection
//! manager as state machines without socket or clock, and `io` joins them to the kernel as a [`nicless_core::Transport`].
//!
//! This crate is internal to nicless; its interface may change in any release.

pub mod cm;
pub mod engine;
mod fold;
mod io;
pub mod wire;

pub use io::{Roce, CaptureTap, TidFlows, UdpPort, check_link, describe_link};
