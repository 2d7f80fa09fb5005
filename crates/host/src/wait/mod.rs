//! Waiting for other threads and for traffic: the lock, and what the progress thread sleeps on.

pub mod lock;
pub mod lookout;
pub mod patience;
pub mod reactor;
