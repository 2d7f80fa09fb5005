//! The formats that two processes share.

pub(crate) mod cm;
pub mod control;
pub mod fabric;
pub mod layout;
pub mod records;
