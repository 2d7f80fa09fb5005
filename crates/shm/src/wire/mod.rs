//! The formats that two processes share.

pub(crate) mod cm;
pub(crate) mod control;
pub(crate) mod fabric;
pub(crate) mod records;
