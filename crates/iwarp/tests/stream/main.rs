//! The wire formats against siw's captures, and the transport in the simulator.

mod captures;
mod connections;
mod dialogues;
mod peer;
mod traffic;
