//! Sharing a large copy with a second thread, as a card has several DMA engines.
//!
//! One core cannot use all of the memory's bandwidth. The caller copies from the front and the
//! assistant from the back until they meet, so a caller whose assistant never runs loses nothing.
//! A device has one assistant. A worker that finds it taken by another copies alone.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nicless_host::memory::bytes::Sink;
use nicless_host::memory::mapping::Mapping;
use nicless_host::process::fork::Process;
use nicless_host::process::thread::{is_real_time, spawn_later};
use nicless_host::wait::spin::{SPIN, Spin};
use rustix::thread::{CpuSet, futex, sched_getaffinity, sched_getcpu, sched_setaffinity, sched_yield};

use crate::os::{BOUNCE, Fill, WORTH_SHARING};

/// Shares are whole numbers of these, and shrink towards the end so that both finish together.
const GRAIN: usize = 32 << 10;
/// An assistant that keeps its caller waiting this long has had to share its processor.
const TOO_LATE: Duration = Duration::from_micros(300);

struct Job<'a> {
    sink: Sink<'a>,
    fill: &'a Fill<'a>,
    /// The caller's bounce buffer, and the assistant's.
    bounces: (Sink<'a>, Sink<'a>),
    /// The grains that nobody has taken: the first in the low half, and the end in the high.
    left: AtomicU64,
    failed: AtomicBool,
    processor: usize,
}

impl Job<'_> {
    fn take(&self, from_front: bool) -> Option<Range<usize>> {
        let mut taken = 0..0;
        let split = |left: u64| {
            let (first, end) = (left & 0xffff_ffff, left >> 32);
            let share = ((end - first) * 2).div_ceil(5);
            let (first, end, at) =
                if from_front { (first + share, end, first) } else { (first, end - share, end - share) };
            taken = at as usize * GRAIN..(at + share) as usize * GRAIN;
            (share > 0).then_some(end << 32 | first)
        };
        self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, split).ok().map(|_| taken)
    }

    fn work(&self, from_front: bool) {
        let bounce = if from_front { self.bounces.0 } else { self.bounces.1 };
        while let Some(part) = self.take(from_front) {
            if !(self.fill)(part.start, self.sink.split_at(part.start).1.split_at(part.len()).0, bounce) {
                self.failed.store(true, Ordering::Relaxed);
            }
        }
    }
}

#[derive(Default)]
struct Mailbox {
    /// Whoever takes the job from here owes the count of `finished`.
    offer: AtomicPtr<Job<'static>>,
    finished: AtomicU32,
    /// The caller has stopped spinning on `finished`, and must be woken.
    awaited: AtomicBool,
    closing: AtomicBool,
}

impl Mailbox {
    fn assist(&self, allowed: CpuSet) {
        let (mut idle_since, mut avoided) = (Instant::now(), None);
        while !self.closing.load(Ordering::Relaxed) {
            // SAFETY: a caller that finds its offer gone keeps the job alive until `finished` rises.
            // Of the sink, each thread touches only the parts that it has taken.
            if let Some(job) = unsafe { self.offer.swap(std::ptr::null_mut(), Ordering::Acquire).as_ref() } {
                let callers = job.processor;
                job.work(false);
                self.finished.fetch_add(1, Ordering::SeqCst);
                if self.awaited.load(Ordering::SeqCst) {
                    let _ = futex::wake(&self.finished, futex::Flags::PRIVATE, 1);
                }
                // The kernel likes to wake a thread beside its waker, where it is of no use.
                if avoided.replace(callers) != Some(callers) && callers < CpuSet::MAX_CPU {
                    let mut elsewhere = allowed;
                    elsewhere.unset(callers);
                    let _ = sched_setaffinity(None, &elsewhere);
                }
                idle_since = Instant::now();
            } else if idle_since.elapsed() > SPIN {
                std::thread::park();
                idle_since = Instant::now();
                continue;
            }
            sched_yield();
        }
    }
}

/// Asked for by the first large copy, and started once the worker is unlocked, if it can be and can help.
type Started = Arc<OnceLock<Option<JoinHandle<()>>>>;

/// A device's assistant. It starts with the first large copy, if the process may use more than one processor.
#[derive(Default)]
pub(crate) struct CopyThread {
    mailbox: Arc<Mailbox>,
    /// Held by the worker whose copy it assists. Nobody waits for it.
    thread: Mutex<Option<(Process, Started)>>,
}

/// A worker's means of copying. Below [`WORTH_SHARING`] it touches nothing of another worker's.
pub(crate) struct Copier {
    assistant: Arc<CopyThread>,
    /// With the worker's bounce buffer and the assistant's. Never contended: the worker's lock is held.
    own: Mutex<(Spin, Option<Mapping>)>,
}

impl Copier {
    pub(crate) fn new(assistant: Arc<CopyThread>) -> Self {
        Self { assistant, own: Mutex::default() }
    }

    /// Has `fill` fill all of `sink`, in parts and from two threads if it `may_share` and that is likely to pay.
    pub(crate) fn fill(&self, sink: Sink<'_>, fill: &Fill<'_>, may_share: impl FnOnce() -> bool) -> bool {
        let (sharing, bounces) = &mut *self.own.lock().unwrap_or_else(PoisonError::into_inner);
        if bounces.is_none() {
            *bounces = Mapping::private(2 * BOUNCE).ok();
        }
        let Some(bounces) = bounces.as_ref().map(|both| both.bytes().split_at(BOUNCE)) else { return false };
        let alone = || fill(0, sink, bounces.0);
        // A real-time thread must not come to wait for an assistant that others like it keep from running.
        if sink.len() < WORTH_SHARING || !may_share() || is_real_time() || !sharing.is_worth_trying(Instant::now()) {
            return alone();
        }
        let Ok(mut held) = self.assistant.thread.try_lock() else {
            sharing.failed(Instant::now());
            return alone();
        };
        let (_, thread) = held.get_or_insert_with(|| (Process::current(), self.assistant.request()));
        let Some(thread) = thread.get().and_then(Option::as_ref) else {
            drop(held);
            return alone();
        };
        let left = AtomicU64::new((sink.len().div_ceil(GRAIN) as u64) << 32);
        let job = Job { sink, fill, bounces, left, failed: AtomicBool::new(false), processor: sched_getcpu() };
        let mut offer = Offer::make(&self.assistant.mailbox, &job);
        thread.thread().unpark();
        job.work(true);
        match offer.settle() {
            Some(waited) if waited > TOO_LATE => sharing.failed(Instant::now()),
            Some(_) => sharing.succeeded(),
            None => {}
        }
        !job.failed.load(Ordering::Relaxed)
    }
}

impl CopyThread {
    fn request(&self) -> Started {
        let mailbox = Arc::clone(&self.mailbox);
        match sched_getaffinity(None) {
            Ok(allowed) if allowed.count() > 1 => spawn_later("nicless-copy", move || mailbox.assist(allowed)),
            _ => Arc::default(),
        }
    }
}

/// A job in the mailbox. It cannot go, even in a panic, while the assistant has the job.
struct Offer<'a> {
    mailbox: &'a Mailbox,
    finished_before: Option<u32>,
}

impl<'a> Offer<'a> {
    fn make(mailbox: &'a Mailbox, job: &'a Job<'_>) -> Self {
        let finished_before = Some(mailbox.finished.load(Ordering::Relaxed));
        mailbox.offer.store(std::ptr::from_ref(job).cast_mut().cast(), Ordering::Release);
        Self { mailbox, finished_before }
    }

    /// Takes the job back, or else waits for the assistant to finish its last part, and returns for how long.
    fn settle(&mut self) -> Option<Duration> {
        let before = self.finished_before.take()?;
        if !self.mailbox.offer.swap(std::ptr::null_mut(), Ordering::Relaxed).is_null() {
            return None;
        }
        let began = Instant::now();
        while self.mailbox.finished.load(Ordering::Acquire) == before {
            if began.elapsed() < SPIN {
                std::hint::spin_loop();
            } else {
                // It has lost its processor, and can have ours.
                self.mailbox.awaited.store(true, Ordering::SeqCst);
                let _ = futex::wait(&self.mailbox.finished, futex::Flags::PRIVATE, before, None);
                self.mailbox.awaited.store(false, Ordering::Relaxed);
            }
        }
        Some(began.elapsed())
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        self.settle();
    }
}

impl Drop for CopyThread {
    fn drop(&mut self) {
        self.mailbox.closing.store(true, Ordering::Relaxed);
        let Some((owner, thread)) = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take() else {
            return;
        };
        if !owner.is_current() {
            // A forked child has no such thread.
            std::mem::forget(thread);
        } else if let Some(thread) = Arc::into_inner(thread).and_then(OnceLock::into_inner).flatten() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_byte_is_filled_once_and_a_failed_part_fails_the_copy_though_workers_share_the_assistant() {
        let assistant = Arc::new(CopyThread::default());
        let from: Vec<u8> = (0..(1 << 20) + 4097u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        let worker = || {
            let copier = Copier::new(Arc::clone(&assistant));
            for length in [0, WORTH_SHARING - 1, WORTH_SHARING, from.len()].repeat(25) {
                nicless_host::process::thread::start_requested();
                let (mut to, filled) = (vec![0; length], AtomicUsize::new(0));
                let fill: &Fill<'_> = &|offset, part, _| {
                    filled.fetch_add(part.len(), Ordering::Relaxed);
                    part.copy_from(from[offset..].into()).is_empty()
                };
                assert!(copier.fill((&mut to[..]).into(), fill, || true));
                assert!(to == from[..length] && filled.into_inner() == length);
                assert!(!copier.fill((&mut to[..]).into(), &|offset, part, _| offset + part.len() < length, || true));
            }
        };
        std::thread::scope(|scope| _ = [scope.spawn(worker), scope.spawn(worker)]);
    }
}
