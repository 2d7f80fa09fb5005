//! Waiting for other threads and for traffic: the lock, and what the progress thread sleeps on.

pub mod interrupt_mask;
pub mod lock;
pub mod reactor;
pub mod semaphore;
pub mod spin;
