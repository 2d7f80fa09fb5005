//! Polling and waiting for completions.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::device::queue_size;
use crate::error::fail;
use crate::ledger::Ledger;
use crate::provider::{Cq, Finished};
use crate::watch::{Watch, lock};
use crate::{Completion, Device, Result};

/// How many completions one call to the provider fetches.
const FIRST_BATCH: usize = 4;
const LATER_BATCHES: usize = 32;

/// On cache lines of its own, since every request writes to it.
#[repr(align(128))]
struct Inner {
    cq: Box<dyn Cq>,
    ledger: Mutex<Ledger>,
    /// One notification may stand for many completions, so one thread at a time sleeps on it.
    /// Whoever may have used one up wakes the other threads and tasks.
    has_sleeper: Watch<bool>,
    device: Device,
}

/// Where the requests of one or more queue pairs complete. Clones share the queue.
///
/// Every request that is posted completes exactly once, unless its queue pair is dropped first. The
/// sends of one queue pair complete in order, and so do its receives. The queue cannot overflow:
/// with as many requests outstanding as its capacity, posting is refused.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Inner>);

impl CompletionQueue {
    pub(crate) fn new(device: &Device, capacity: usize) -> Result<Self> {
        let cq = device.context().create_cq(queue_size("capacity", capacity, device.info().max_completions)?)?;
        let ledger = Mutex::new(Ledger::new(device, capacity));
        Ok(Self(Arc::new(Inner { cq, ledger, has_sleeper: Watch::default(), device: device.clone() })))
    }

    /// The device that made it.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Takes a completion if there is one. It does not block, and allocates only for an error.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut finished = [Finished::default()];
        while self.0.cq.poll(&mut finished)? > 0 {
            if let Some(completion) = self.ledger().settle(&finished[0]) {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Appends up to `most` completions to `into`, and returns how many. This is cheaper than as
    /// many calls of [`poll`](Self::poll). `into` grows only if it lacks the capacity.
    pub fn poll_into(&self, into: &mut Vec<Completion>, most: usize) -> Result<usize> {
        let before = into.len();
        // Most polls find little, and should not pay for clearing a whole batch.
        let mut full = self.poll_batch::<FIRST_BATCH>(into, most)?;
        while full && into.len() - before < most {
            full = self.poll_batch::<LATER_BATCHES>(into, most - (into.len() - before))?;
        }
        Ok(into.len() - before)
    }

    /// Says whether it found all `N`.
    #[inline]
    fn poll_batch<const N: usize>(&self, into: &mut Vec<Completion>, most: usize) -> Result<bool> {
        let mut finished = [Finished::default(); N];
        let found = self.0.cq.poll(&mut finished[..most.min(N)])?;
        if found > 0 {
            let mut ledger = self.ledger();
            into.extend(finished[..found].iter().filter_map(|finished| ledger.settle(finished)));
        }
        Ok(found == N)
    }

    /// Sleeps until there is a completion, and takes it; [`Duration::MAX`] waits for ever.
    ///
    /// Fails with [`TimedOut`](crate::ErrorKind::TimedOut), which leaves every request posted.
    /// Whether the request succeeded is for [`Completion::check`] to say.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() {
                fail!(TimedOut, "no request completed within {timeout:?}");
            }
            if let Some(completion) = self.sleep(left)? {
                return Ok(completion);
            }
        }
    }

    /// Sleeps once: on the provider, or until the thread that does so leaves.
    fn sleep(&self, timeout: Duration) -> Result<Option<Completion>> {
        let Inner { cq, has_sleeper, .. } = &*self.0;
        let mut taken = has_sleeper.lock();
        if std::mem::replace(&mut *taken, true) {
            has_sleeper.sleep(taken, timeout);
            return Ok(None);
        }
        drop(taken);
        // What completed before the queue was armed notifies nobody.
        let result = cq.arm().and_then(|()| match self.poll()? {
            None => cq.sleep(timeout).map(|()| None),
            found => Ok(found),
        });
        has_sleeper.update(|taken| *taken = false);
        result
    }

    /// [`wait`](Self::wait) for tokio, on a runtime with I/O enabled. Cancelling it loses no
    /// completion. Any number of tasks and threads may wait at once.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Result<Completion> {
        use std::pin::pin;
        use std::task::Poll;

        let Inner { cq, has_sleeper, .. } = &*self.0;
        // A queue that is never empty must not starve the runtime's other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            let mut woken = pin!(has_sleeper.woken());
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            // A task never becomes the sleeper, since nothing says that it will be polled again.
            let found = {
                let taken = has_sleeper.lock();
                (!*taken).then(|| cq.arm().and_then(|()| self.poll()).transpose())
            };
            match found {
                None => woken.await,
                Some(Some(result)) => {
                    has_sleeper.wake_all();
                    return result;
                }
                Some(None) => {
                    let mut notified = pin!(crate::provider::notified(cq.descriptor()));
                    std::future::poll_fn(|context| match woken.as_mut().poll(context) {
                        Poll::Ready(()) => Poll::Ready(Ok(())),
                        Poll::Pending => notified.as_mut().poll(context),
                    })
                    .await?;
                }
            }
        }
    }

    pub(crate) fn provider(&self) -> &dyn Cq {
        &*self.0.cq
    }

    #[inline]
    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.0.ledger)
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("device", self.device()).finish_non_exhaustive()
    }
}
