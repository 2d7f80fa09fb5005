//! What the engine needs of Linux.

pub(crate) mod copier;
pub(crate) mod pull;
pub(crate) mod sockets;
