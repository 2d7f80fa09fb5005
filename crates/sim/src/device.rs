//! The core's device, and the three ways into it. Each result must be dropped before the next is taken.

use std::cell::{RefCell, RefMut};
use std::sync::Arc;

use nicless_core::{Environment, Nic, Profile, Transport};

pub struct Device(RefCell<Nic>);

impl Device {
    pub fn new(profile: Profile, transport: Box<dyn Transport>, environment: Arc<dyn Environment>) -> Self {
        Self(RefCell::new(Nic::new(profile, transport, environment)))
    }

    /// Creates, modifies and destroys objects.
    pub fn control(&self) -> RefMut<'_, Nic> {
        self.0.borrow_mut()
    }

    /// Posts, polls and runs the transport. Its `verbs()` has the queue pairs and the counters.
    pub fn worker(&self) -> RefMut<'_, Nic> {
        self.0.borrow_mut()
    }

    /// The connection manager.
    pub fn connections(&self) -> RefMut<'_, Nic> {
        self.0.borrow_mut()
    }
}
