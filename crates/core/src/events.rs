//! Events for the program, and the queues in which they wait.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nicless_host::wait::semaphore::Semaphore;

use crate::ids::{CqId, QpId, SrqId};

/// The values are those of `enum ibv_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SendQueueDrained = 5,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    GidChange = 18,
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
    /// The number that its object was created with, or the port's.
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

/// Events in the order of their arrival. The default has no descriptor, and can only be polled.
#[derive(Debug)]
pub struct EventQueue<T> {
    /// Counts the events, so that its descriptor is readable exactly while one waits.
    semaphore: Option<Semaphore>,
    events: Mutex<Waiting<T>>,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        Self { semaphore: None, events: Mutex::new(Waiting { entries: VecDeque::new(), gaps: 0, next_ticket: 0 }) }
    }
}

#[derive(Debug)]
struct Waiting<T> {
    /// By rising ticket. A cancelled event leaves a gap, since closing it would take a pass over all.
    entries: VecDeque<(u64, Option<T>)>,
    gaps: usize,
    next_ticket: u64,
}

impl<T> Waiting<T> {
    /// The entries that an empty queue keeps room for.
    const KEPT: usize = (32 << 10) / size_of::<(u64, Option<T>)>();

    fn close_gaps(&mut self) {
        self.entries.retain(|entry| entry.1.is_some());
        self.gaps = 0;
        self.give_back_room();
    }

    /// A burst of events does not hold its memory for good.
    fn give_back_room(&mut self) {
        if self.entries.is_empty() {
            self.entries.shrink_to(Self::KEPT);
        }
    }
}

/// One object's events in a queue.
#[derive(Default)]
pub(crate) struct Tickets {
    issued: u32,
    /// Of those that may still wait.
    latest: VecDeque<u64>,
}

impl<T> EventQueue<T> {
    pub fn with_semaphore(semaphore: Semaphore) -> Self {
        Self { semaphore: Some(semaphore), ..Self::default() }
    }

    fn events(&self) -> MutexGuard<'_, Waiting<T>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, event: T) {
        self.enter(event);
    }

    /// Returns the event's ticket, and the oldest that is still queued.
    fn enter(&self, event: T) -> (u64, u64) {
        let mut events = self.events();
        let ticket = events.next_ticket;
        events.next_ticket += 1;
        events.entries.push_back((ticket, Some(event)));
        let oldest = events.entries[0].0;
        drop(events);
        self.semaphore.iter().for_each(Semaphore::post);
        (ticket, oldest)
    }

    /// Adds an event that [`Self::cancel`] can take back.
    pub(crate) fn push_for(&self, owner: &mut Tickets, event: T) {
        let (ticket, oldest) = self.enter(event);
        while owner.latest.pop_front_if(|taken| *taken < oldest).is_some() {}
        owner.latest.push_back(ticket);
        owner.issued = owner.issued.wrapping_add(1);
    }

    /// Removes the waiting events of a destroyed object, and returns how many the program has taken.
    pub(crate) fn cancel(&self, owner: Tickets) -> u32 {
        let mut events = self.events();
        let mut taken = owner.issued;
        for ticket in owner.latest {
            if let Ok(place) = events.entries.binary_search_by_key(&ticket, |entry| entry.0) {
                events.entries[place].1 = None;
                events.gaps += 1;
                taken = taken.wrapping_sub(1);
                self.semaphore.iter().for_each(Semaphore::try_lower);
            }
        }
        if 2 * events.gaps > events.entries.len() {
            events.close_gaps();
        }
        taken
    }

    pub fn is_empty(&self) -> bool {
        let events = self.events();
        events.entries.len() == events.gaps
    }

    /// Takes the oldest event, for a caller that has read the descriptor, if there is one.
    /// `None` then means that the event's object was destroyed meanwhile: read again.
    pub fn pop(&self) -> Option<T> {
        let mut events = self.events();
        loop {
            let (_, event) = events.entries.pop_front()?;
            events.give_back_room();
            match event {
                None => events.gaps -= 1,
                event => return event,
            }
        }
    }

    /// Waits for an event, or fails with `WouldBlock` if the descriptor is non-blocking or there is none.
    pub fn take(&self) -> io::Result<T> {
        let Some(semaphore) = &self.semaphore else { return self.pop().ok_or(io::ErrorKind::WouldBlock.into()) };
        loop {
            semaphore.wait()?;
            if let Some(event) = self.pop() {
                return Ok(event);
            }
        }
    }

    /// Removes the waiting events that `unwanted` picks, and returns how many there were.
    pub fn withdraw(&self, unwanted: impl Fn(&T) -> bool) -> u32 {
        self.extract(unwanted).len() as u32
    }

    /// Removes and returns the waiting events that `wanted` picks. It sees them oldest first.
    pub fn extract(&self, mut wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut events = self.events();
        let extracted: Vec<_> =
            events.entries.iter_mut().filter_map(|entry| entry.1.take_if(|event| wanted(event))).collect();
        events.close_gaps();
        extracted.iter().for_each(|_| self.semaphore.iter().for_each(Semaphore::try_lower));
        extracted
    }
}

impl<T> AsFd for EventQueue<T> {
    /// Panics if the queue has no semaphore.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.semaphore.as_ref().expect("the queue was made with a semaphore").as_fd()
    }
}

/// Raises one object's asynchronous events, and counts them.
pub(crate) struct Reporter {
    queue: Arc<EventQueue<AsyncEvent>>,
    pub(crate) cookie: u64,
    raised: Tickets,
}

impl Reporter {
    pub(crate) fn new(queue: &Arc<EventQueue<AsyncEvent>>, cookie: u64) -> Self {
        Self { queue: Arc::clone(queue), cookie, raised: Tickets::default() }
    }

    #[cold]
    pub(crate) fn raise(&mut self, kind: EventKind) {
        self.queue.push_for(&mut self.raised, AsyncEvent { kind, cookie: self.cookie });
    }

    /// Withdraws the events that still wait.
    pub(crate) fn close(self) -> Delivered {
        Delivered { completion_events: 0, async_events: self.queue.cancel(self.raised) }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    fn with_descriptor() -> EventQueue<u8> {
        EventQueue::with_semaphore(Semaphore::new().unwrap())
    }

    #[test]
    fn a_queue_without_a_descriptor_never_blocks() {
        let queue = EventQueue::default();
        [1, 2].into_iter().for_each(|event| queue.push(event));
        assert_eq!((queue.withdraw(|&event| event == 1), queue.take().unwrap()), (1, 2));
        assert_eq!(queue.take().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }

    fn readable(queue: &EventQueue<u8>) -> bool {
        poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    }

    #[test]
    fn the_descriptor_is_readable_exactly_while_an_event_waits() {
        let queue = with_descriptor();
        assert!(!readable(&queue));
        [1, 2, 1].into_iter().for_each(|event| queue.push(event));
        assert_eq!(queue.withdraw(|&event| event == 1), 2);
        assert!(readable(&queue));
        assert_eq!(queue.take().unwrap(), 2);
        assert!(!readable(&queue));
    }

    #[test]
    fn a_burst_gives_its_memory_back_whether_taken_or_cancelled() {
        let (queue, kept) = (with_descriptor(), Waiting::<u8>::KEPT);
        for is_taken in [true, false] {
            let mut owner = Tickets::default();
            (0..3 * kept).for_each(|_| queue.push_for(&mut owner, 1u8));
            if is_taken {
                (0..3 * kept).for_each(|_| assert_eq!(queue.take().unwrap(), 1));
            } else {
                queue.cancel(owner);
            }
            assert!(queue.events().entries.capacity() <= kept);
        }
    }

    #[test]
    fn cancelling_removes_one_owners_waiting_events_and_counts_the_taken() {
        let queue = with_descriptor();
        let [mut first, mut second, mut third] = [(); 3].map(|()| Tickets::default());
        for _ in 0..3 {
            queue.push_for(&mut first, 1);
            queue.push_for(&mut second, 2);
            queue.push_for(&mut third, 3);
        }
        assert_eq!(queue.take().unwrap(), 1);
        assert_eq!(queue.cancel(first), 1);
        assert_eq!([(); 3].map(|()| queue.take().unwrap()), [2, 3, 2]);
        assert_eq!((queue.cancel(third), queue.is_empty(), readable(&queue)), (1, false, true));
        assert_eq!((queue.cancel(second), queue.is_empty(), readable(&queue)), (2, true, false));
    }
}
