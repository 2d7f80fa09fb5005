//! Events that a program can wait for on a descriptor.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, ReadWriteFlags};

use crate::cq::CqId;
use crate::qp::QpId;
use crate::receive_queue::SrqId;
use crate::refusal::Refusal;

/// The values are those of `enum ibv_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SendQueueDrained = 5,
    SrqLimitReached = 15,
    LastWqeReached = 16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Cq(CqId),
    Qp(QpId),
    Srq(SrqId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: EventKind,
    pub subject: Subject,
    /// The number that the subject was created with.
    pub cookie: u64,
}

/// Carries the id and cookie of each completion queue whose notification has fired.
pub type CompletionChannel = EventQueue<(CqId, u64)>;

/// How many events of a destroyed object the program has taken, and so must acknowledge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivered {
    pub completion_events: u32,
    pub async_events: u32,
}

/// A queue whose descriptor is readable exactly while an event waits.
///
/// The descriptor is a semaphore with one token per event. Reading it blocks, restarts after
/// signals and obeys `O_NONBLOCK` just as the kernel's own event files do.
#[derive(Debug)]
pub struct EventQueue<T> {
    tokens: OwnedFd,
    events: Mutex<VecDeque<T>>,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Arc<Self>, Refusal> {
        let tokens = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)
            .map_err(|error| Refusal::system("create an event descriptor", error))?;
        Ok(Arc::new(Self { tokens, events: Mutex::default() }))
    }

    fn events(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, event: T) {
        self.events().push_back(event);
        let _ = rustix::io::write(&self.tokens, &1u64.to_ne_bytes());
    }

    pub fn is_empty(&self) -> bool {
        self.events().is_empty()
    }

    /// Takes the event for a token that the caller has read (8 bytes) from the descriptor.
    /// `None` means that its object was destroyed meanwhile: read again.
    pub fn redeem_token(&self) -> Option<T> {
        self.events().pop_front()
    }

    /// Waits for an event, or fails with `WouldBlock` if the descriptor is non-blocking.
    pub fn take(&self) -> io::Result<T> {
        loop {
            rustix::io::read(&self.tokens, &mut [0; 8])?;
            if let Some(event) = self.redeem_token() {
                return Ok(event);
            }
        }
    }

    /// Removes the waiting events of a destroyed object, and returns how many there were.
    pub fn withdraw(&self, unwanted: impl Fn(&T) -> bool) -> u32 {
        self.extract(unwanted).len() as u32
    }

    /// Removes and returns the waiting events that `wanted` picks. It sees them oldest first.
    pub fn extract(&self, wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut events = self.events();
        let extracted: VecDeque<T>;
        (extracted, *events) = events.drain(..).partition(wanted);
        for _ in &extracted {
            // A token that a reader got first, or that an old kernel leaves, redeems nothing.
            let mut token = [0; 8];
            let at_file_position = u64::MAX;
            let _: Result<usize, Errno> = rustix::io::preadv2(
                &self.tokens,
                &mut [IoSliceMut::new(&mut token)],
                at_file_position,
                ReadWriteFlags::NOWAIT,
            );
        }
        extracted.into()
    }
}

impl<T> AsFd for EventQueue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tokens.as_fd()
    }
}

/// Raises one object's asynchronous events, and counts them.
pub(crate) struct Reporter {
    queue: Arc<EventQueue<AsyncEvent>>,
    pub(crate) cookie: u64,
    raised: u32,
}

impl Reporter {
    pub(crate) fn new(queue: &Arc<EventQueue<AsyncEvent>>, cookie: u64) -> Self {
        Self { queue: Arc::clone(queue), cookie, raised: 0 }
    }

    #[cold]
    pub(crate) fn raise(&mut self, kind: EventKind, subject: Subject) {
        self.raised = self.raised.wrapping_add(1);
        self.queue.push(AsyncEvent { kind, subject, cookie: self.cookie });
    }

    /// Withdraws the events that still wait.
    pub(crate) fn close(self, subject: Subject) -> Delivered {
        let waiting = if self.raised == 0 { 0 } else { self.queue.withdraw(|event| event.subject == subject) };
        Delivered { completion_events: 0, async_events: self.raised.wrapping_sub(waiting) }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn readable(queue: &EventQueue<u8>) -> bool {
        poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    }

    #[test]
    fn the_descriptor_is_readable_exactly_while_an_event_waits() {
        let queue = EventQueue::new().unwrap();
        assert!(!readable(&queue));
        [1, 2, 1].into_iter().for_each(|event| queue.push(event));
        assert_eq!(queue.withdraw(|&event| event == 1), 2);
        assert!(readable(&queue));
        assert_eq!(queue.take().unwrap(), 2);
        assert!(!readable(&queue));
    }
}
