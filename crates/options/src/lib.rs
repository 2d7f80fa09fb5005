//! The options that choose a device: one table, one grammar, and the reading of flags, builder calls and variables.
//!
//! This crate is internal to nicless; its interface may change in any release.

mod chosen;
pub mod grammar;
mod ignored;
mod table;

pub use chosen::{BadOption, Options, Reader, variable};
pub use ignored::{EXPLAINED_VARIABLE, to_stderr};
pub use table::{Key, LogLevel, OPTIONS, OptionSpec, Scope, ShmCopy, Syntax, Transport};
