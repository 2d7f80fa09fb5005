//! The biased lock. membarrier(2) stands here as a full fence in both the revoker and the owner.

#[path = "../../../host/src/wait/lock/biased.rs"]
mod biased;
#[path = "../../../host/src/wait/lock/mutex.rs"]
mod mutex;
mod system;
#[cfg(test)]
mod tests;

pub use biased::{Guard, Lock};
