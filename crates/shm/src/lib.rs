//! The `shm` transport: queue pairs of one user's processes, joined by shared memory.
//!
//! Two processes that talk share a Unix socket, and memory with a *link* each way: one block queue
//! for requests and one for responses. All their queue pairs share those links. The
//! responder counts the requests that it has handled, and that count acknowledges every request
//! to which it sent no other answer. Large payloads go by rendezvous.
//!
//! This crate is internal to nicless; its interface may change in any release.

mod engine;
mod io;
#[cfg(test)]
mod tests;
mod wire;

pub use engine::{CopyMode, Shm};
pub use wire::fabric::{Fabric, describe};
