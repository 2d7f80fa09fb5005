//! The wire formats and the engine: against siw's captures, and on a simulated stream that is split
//! at any byte.

mod captures;
mod dialogues;
mod pair;
mod traffic;
