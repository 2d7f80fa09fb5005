//! The one event channel of all devices' CM ids, and the thread that hands each event to its device.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use nicless_core::{CmChannel, CmEvent, Refusal};
use nicless_host::process::fork::{self, Process};
use rustix::io::Errno;

use crate::watch::lock;

/// Locked while it runs, and `None` once it is removed.
type Handler = Mutex<Option<Box<dyn Fn(CmEvent) + Send>>>;

struct Shared {
    channel: Arc<CmChannel>,
    /// By [`CmEvent::origin`].
    handlers: Mutex<BTreeMap<usize, Arc<Handler>>>,
    closing: AtomicBool,
}

/// The thread ends when the last device drops this.
pub(super) struct Dispatcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    next_origin: AtomicUsize,
    owner: Process,
}

impl Dispatcher {
    /// This process's, which is started if there is none.
    pub fn get() -> Result<Arc<Self>, Refusal> {
        static CURRENT: Mutex<Option<(Process, Weak<Dispatcher>)>> = Mutex::new(None);
        let find_or_set = |new: Option<&Arc<Self>>| {
            fork::without_fork(|| {
                let mut current = lock(&CURRENT);
                let running = current.as_ref().filter(|it| it.0.is_current()).and_then(|it| it.1.upgrade());
                running.or_else(|| new.inspect(|new| *current = Some((new.owner, Arc::downgrade(new)))).cloned())
            })
        };
        // Starting a thread calls the program's allocator, which must not happen under those locks.
        match find_or_set(None) {
            Some(running) => Ok(running),
            None => Self::start().map(|new| find_or_set(Some(&new)).unwrap_or(new)),
        }
    }

    fn start() -> Result<Arc<Self>, Refusal> {
        let channel = nicless_devices::event_queue()?;
        let shared = Arc::new(Shared { channel, handlers: Mutex::default(), closing: false.into() });
        let served = Arc::clone(&shared);
        let thread = nicless_host::process::thread::spawn_internal("nicless-cm", move || served.run());
        let thread = Some(thread.map_err(|error| Refusal::system("start the connection thread", error))?);
        Ok(Arc::new(Self { shared, thread, next_origin: 0.into(), owner: Process::current() }))
    }

    pub fn channel(&self) -> Arc<CmChannel> {
        Arc::clone(&self.shared.channel)
    }

    /// A [`CmEvent::origin`] that no device has had.
    pub fn new_origin(&self) -> usize {
        self.next_origin.fetch_add(1, Ordering::Relaxed)
    }

    pub fn add(&self, origin: usize, handler: impl Fn(CmEvent) + Send + 'static) {
        lock(&self.shared.handlers).insert(origin, Arc::new(Mutex::new(Some(Box::new(handler)))));
    }

    /// Waits until the handler does not run, and drops it, so that its device can close at once.
    pub fn remove(&self, origin: usize) {
        if self.owner.is_current() {
            let handler = lock(&self.shared.handlers).remove(&origin);
            if let Some(handler) = handler.filter(|_| !self.is_own_thread()) {
                drop(lock(&handler).take());
            }
        }
    }

    /// A handler wakes futures, and a waker may drop a device.
    fn is_own_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| thread.thread().id() == thread::current().id())
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.closing.store(true, Ordering::Release);
        // Raising the descriptor's count without an event only wakes the thread.
        let woken = rustix::io::write(&*self.shared.channel, &1u64.to_ne_bytes()).is_ok();
        if woken && !self.is_own_thread() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn run(&self) {
        while matches!(rustix::io::read(&*self.channel, &mut [0; 8]), Ok(_) | Err(Errno::INTR))
            && !self.closing.load(Ordering::Acquire)
        {
            // Under this lock, an event that has left the channel reaches its handler before that is removed.
            let handlers = lock(&self.handlers);
            let Some(event) = self.channel.pop() else { continue };
            let Some(handler) = handlers.get(&event.origin).cloned() else { continue };
            let handler = lock(&handler);
            drop(handlers);
            // A waker that panics must not stop the events of other devices.
            let _ = catch_unwind(AssertUnwindSafe(|| handler.as_ref().map(|handle| handle(event))));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Device, QueuePair, Service};

    #[test]
    fn devices_share_one_dispatcher_and_each_gets_its_own_events() {
        let dispatcher = Dispatcher::get().unwrap();
        // Each fabric is a device of its own, and numbers its ids like the other.
        let open = |fabric| {
            let fabric = format!("{fabric}-{}", std::process::id());
            Device::builder().option("transport", "shm").option("fabric", &fabric).open().unwrap()
        };
        let devices = ["first", "second"].map(open);
        let listeners = devices.each_ref().map(|device| device.listen(([127, 0, 0, 1], 0).into()).unwrap());
        assert!(lock(&dispatcher.shared.handlers).len() >= devices.len());
        for (device, listener) in devices.iter().zip(&listeners) {
            let qp = QueuePair::builder(Service::Rc).build(&device.completion_queue(1).unwrap()).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| listener.incoming(TIMEOUT).unwrap().reject(b"seen").unwrap());
                let error = qp.connect_to(listener.local_addr(), &[], TIMEOUT).unwrap_err();
                assert_eq!(error.kind(), crate::ErrorKind::Rejected);
            });
        }
    }

    const TIMEOUT: Duration = Duration::from_secs(30);
}
