//! The core's device, and the three ways into it. Each result must be dropped before the next is taken.

use std::sync::Arc;

use nicless_core::{Control, Environment, Profile, Transport, Worker};
use nicless_host::wait::lock::Guard;

/// It has one worker.
pub struct Device(nicless_core::Device);

impl Device {
    pub fn new(profile: Profile, transport: Box<dyn Transport>, environment: Arc<dyn Environment>) -> Self {
        Self(nicless_core::Device::new(profile, transport, None, environment))
    }

    /// Creates and destroys objects.
    pub fn control(&self) -> Guard<'_, Control> {
        self.0.lock().unwrap()
    }

    /// Modifies, posts, polls and runs the transport. Its `verbs()` has the queue pairs and the counters.
    pub fn worker(&self) -> Guard<'_, Worker> {
        self.0.workers().lock(0).unwrap()
    }

    /// The connection manager.
    pub fn connections(&self) -> Guard<'_, Worker> {
        self.worker()
    }
}
