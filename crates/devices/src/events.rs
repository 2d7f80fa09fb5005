//! Event queues that a program can wait for.

use std::sync::Arc;

use nicless_core::{EventQueue, Refusal};
use nicless_host::wait::semaphore::Semaphore;

/// A queue with a descriptor of its own.
pub fn event_queue<T>() -> Result<Arc<EventQueue<T>>, Refusal> {
    let semaphore = Semaphore::new().map_err(|error| Refusal::system("create an event descriptor", error))?;
    Ok(Arc::new(EventQueue::with_semaphore(semaphore)))
}
