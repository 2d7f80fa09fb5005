//! A mutex that costs no atomic instruction while one thread alone uses it.
//!
//! Most programs post and poll from one thread, and a message's round takes five calls. Their
//! locked instructions were a fifth of its latency. So a thread that has had the lock many times
//! in a row is *favoured*: it enters with plain stores and loads. Anyone else takes the real
//! mutex, ends the favour, and has the kernel fence the favoured thread (membarrier(2)).
#![allow(unsafe_code)]

mod mutex;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering, compiler_fence};
use std::time::{Duration, Instant};

use mutex::Mutex;
use rustix::thread::{MembarrierCommand, membarrier, sched_yield};

use crate::process::thread::sleep;

/// Ending a favour costs a few microseconds, which this many entries have saved.
const STREAK: u32 = 512;
/// Threads that can ever be favoured.
const SEATS: usize = 16;
const NOBODY: usize = SEATS;

/// A thread keeps its seat for good, so that one that was preempted on its way in can only ever
/// write its own flag.
#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    inside: AtomicBool,
}

/// Who has had the real mutex, and how many times in a row.
#[derive(Default)]
struct Streak {
    thread: usize,
    length: u32,
}

pub struct Lock<T> {
    /// The favoured seat. Changed only under `mutex`.
    favoured: AtomicUsize,
    waiting: AtomicU32,
    seats: [Seat; SEATS],
    can_favour: AtomicBool,
    mutex: Mutex,
    /// Only the holder of `mutex` touches this.
    streak: UnsafeCell<Streak>,
    after_panic: fn(&mut T),
    value: UnsafeCell<T>,
}

// SAFETY: `lock` lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// The seat that it came in by, unless it holds the real mutex.
    seat: Option<&'a Seat>,
    /// Destructors lock during a panic that has nothing to do with the value.
    began_in_panic: bool,
    value: PhantomData<(&'a mut T, *const ())>,
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn this_thread() -> usize {
    let block;
    // SAFETY: by the x86-64 TLS ABI, the first word at `fs` is the thread block's own address.
    unsafe { std::arch::asm!("mov {}, fs:0", out(reg) block, options(nostack, preserves_flags, readonly, pure)) };
    block
}

#[cfg(not(target_arch = "x86_64"))]
#[inline]
fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Tries until `deadline`, ever more politely: the holder may need our processor, and a real-time
/// thread gives that up only by sleeping.
fn retry<R>(deadline: Option<Instant>, attempt: impl Fn() -> Option<R>) -> Option<R> {
    (0u64..).take_while(|&tries| tries == 0 || deadline.is_none_or(|deadline| Instant::now() < deadline)).find_map(
        |tries| {
            match tries {
                0..64 => std::hint::spin_loop(),
                64..72 => sched_yield(),
                _ => sleep(Duration::from_micros(20)),
            }
            attempt()
        },
    )
}

impl<T> Lock<T> {
    /// If a holder panics, `after_panic` gets the value before anybody else does.
    pub fn new(value: T, after_panic: fn(&mut T)) -> Self {
        Self {
            favoured: AtomicUsize::new(NOBODY),
            waiting: AtomicU32::new(0),
            seats: Default::default(),
            can_favour: membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok().into(),
            mutex: Mutex::default(),
            streak: UnsafeCell::default(),
            after_panic,
            value: UnsafeCell::new(value),
        }
    }

    /// `None` if this thread holds it already, as in a signal handler.
    #[inline(always)]
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        match self.enter_by_favour() {
            Some(seat) => Some(self.guard(Some(seat))),
            None => self.lock_slowly(None).map(|()| self.guard(None)),
        }
    }

    /// Runs `work` if this thread is favoured, which takes fewer instructions than a guard.
    #[inline(always)]
    pub fn if_favoured<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        struct Unwinding<'a, T>(&'a Lock<T>, &'a Seat);
        impl<T> Drop for Unwinding<'_, T> {
            fn drop(&mut self) {
                self.0.unlock_slowly(Some(self.1), true);
            }
        }
        let seat = self.enter_by_favour()?;
        let unwinding = Unwinding(self, seat);
        // SAFETY: as for a guard with a seat.
        let result = work(unsafe { &mut *self.value.get() });
        std::mem::forget(unwinding);
        seat.inside.store(false, Ordering::Release);
        Some(result)
    }

    #[inline(always)]
    fn enter_by_favour(&self) -> Option<&Seat> {
        let favoured = self.favoured.load(Ordering::Relaxed);
        let seat = self.seats.get(favoured)?;
        if seat.thread.load(Ordering::Relaxed) != this_thread() || seat.inside.load(Ordering::Relaxed) {
            return None;
        }
        seat.inside.store(true, Ordering::Relaxed);
        // With the barrier in `end_favour`: it sees us inside, or we see that the favour is over.
        compiler_fence(Ordering::SeqCst);
        if self.favoured.load(Ordering::Acquire) != favoured {
            seat.inside.store(false, Ordering::Release);
            return None;
        }
        Some(seat)
    }

    /// Gives up at `deadline` too.
    pub fn lock_by(&self, deadline: Instant) -> Option<Guard<'_, T>> {
        self.lock_slowly(Some(deadline)).map(|()| self.guard(None))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, seat: Option<&'a Seat>) -> Guard<'a, T> {
        Guard { lock: self, seat, began_in_panic: std::thread::panicking(), value: PhantomData }
    }

    /// Whether other threads are waiting. A thread that polls should then let them in.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    #[inline(never)]
    fn lock_slowly(&self, deadline: Option<Instant>) -> Option<()> {
        // Each thread comes this way before it first touches memory that was registered.
        crate::memory::guard::admit_thread();
        let thread = this_thread();
        let mut taken = self.seats.iter().take_while(|seat| seat.thread.load(Ordering::Relaxed) != 0);
        let is_inside =
            |seat: &Seat| seat.thread.load(Ordering::Relaxed) == thread && seat.inside.load(Ordering::Relaxed);
        if self.mutex.is_held_by(thread) || taken.any(is_inside) {
            return None;
        }
        if !self.mutex.try_lock(thread) && !self.while_waiting(|| self.mutex.lock(thread, deadline)) {
            return None;
        }
        let favoured = self.favoured.load(Ordering::Relaxed);
        if favoured != NOBODY && self.while_waiting(|| self.end_favour(favoured, deadline)).is_none() {
            self.mutex.unlock();
            return None;
        }
        // SAFETY: we hold the mutex.
        let streak = unsafe { &mut *self.streak.get() };
        *streak = Streak { thread, length: if streak.thread == thread { streak.length.wrapping_add(1) } else { 0 } };
        Some(())
    }

    fn while_waiting<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let result = wait();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        result
    }

    #[cold]
    fn end_favour(&self, seat: usize, deadline: Option<Instant>) -> Option<()> {
        self.favoured.store(NOBODY, Ordering::SeqCst);
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            // A filter has come since. Timer interrupts drain a processor's stores too, this once.
            self.can_favour.store(false, Ordering::Relaxed);
            (0..20).for_each(|_| sleep(Duration::from_millis(1)));
        }
        let left = retry(deadline, || (!self.seats[seat].inside.load(Ordering::Acquire)).then_some(()));
        if left.is_none() {
            self.favoured.store(seat, Ordering::Release);
        }
        left
    }

    #[inline(never)]
    fn unlock_slowly(&self, seat: Option<&Seat>, panicked: bool) {
        if panicked {
            // SAFETY: we still hold the lock, and the frames that borrowed the value have been unwound.
            let _ = catch_unwind(AssertUnwindSafe(|| (self.after_panic)(unsafe { &mut *self.value.get() })));
        }
        if let Some(seat) = seat {
            return seat.inside.store(false, Ordering::Release);
        }
        // SAFETY: a guard without a seat holds the mutex.
        let &Streak { thread, length } = unsafe { &*self.streak.get() };
        if length == STREAK {
            self.favour(thread);
        }
        self.mutex.unlock();
    }

    /// Called with the real mutex held, as the last thing before it is released.
    #[cold]
    fn favour(&self, thread: usize) {
        let takes = |seat: &Seat| [0, thread].contains(&seat.thread.load(Ordering::Relaxed));
        if let Some(index) = self.seats.iter().position(takes).filter(|_| self.can_favour.load(Ordering::Relaxed)) {
            self.seats[index].thread.store(thread, Ordering::Relaxed);
            self.favoured.store(index, Ordering::Release);
        }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match (self.seat, std::thread::panicking() && !self.began_in_panic) {
            (Some(seat), false) => seat.inside.store(false, Ordering::Release),
            (seat, panicked) => self.lock.unlock_slowly(seat, panicked),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a guard exists either for the favoured thread, whom `lock_slowly` waits out, or
        // for the holder of the mutex while nobody is favoured. So there is only this one.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    const RECOVERED: u64 = u64::MAX;

    fn counter() -> Lock<u64> {
        Lock::new(0, |value| *value = RECOVERED)
    }

    fn increment(lock: &Lock<u64>) -> bool {
        let mut guard = lock.lock().unwrap();
        *guard = black_box(*guard) + 1;
        guard.seat.is_some()
    }

    #[test]
    fn no_update_is_lost_while_the_favour_comes_and_goes() {
        let (lock, done) = (counter(), AtomicBool::new(false));
        let (entries, favoured) = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..500 {
                    std::thread::sleep(Duration::from_micros(100));
                    increment(&lock);
                }
                done.store(true, Ordering::Relaxed);
            });
            let entries = std::iter::repeat_with(|| increment(&lock)).take_while(|_| !done.load(Ordering::Relaxed));
            entries.fold((1, 0), |(all, favoured), was| (all + 1, favoured + u64::from(was)))
        });
        assert_eq!(*lock.lock().unwrap(), entries + 500);
        assert_eq!(favoured > 0, lock.can_favour.into_inner());
    }

    #[test]
    fn no_update_is_lost_among_threads_that_sleep_for_it() {
        let lock = counter();
        std::thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| (0..20_000).for_each(|_| _ = increment(&lock))))
        });
        assert_eq!(*lock.lock().unwrap(), 160_000);
    }

    #[test]
    fn its_holder_is_refused_and_its_panic_is_followed_up_whether_favoured_or_not() {
        for entries in [0, 2 * STREAK] {
            let lock = counter();
            (0..entries).for_each(|_| _ = increment(&lock));
            let mut was_refused = false;
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let _guard = lock.lock();
                was_refused = lock.lock().is_none();
                panic!("inside");
            }));
            assert_eq!((was_refused, lock.lock().as_deref()), (true, Some(&RECOVERED)));
        }
    }

    #[test]
    fn work_without_a_guard_needs_the_favour_and_its_panic_is_followed_up_too() {
        let lock = counter();
        let can_favour = lock.can_favour.load(Ordering::Relaxed);
        assert_eq!(lock.if_favoured(|value| *value), None);
        (0..2 * STREAK).for_each(|_| _ = increment(&lock));
        assert_eq!(lock.if_favoured(|value| *value), can_favour.then_some(2 * u64::from(STREAK)));
        let _ = catch_unwind(AssertUnwindSafe(|| lock.if_favoured(|_| panic!("inside"))));
        assert_eq!(*lock.lock().unwrap() == RECOVERED, can_favour);
    }

    #[test]
    fn locking_while_unwinding_is_no_panic_inside() {
        struct LocksOnDrop<'a>(&'a Lock<u64>);
        impl Drop for LocksOnDrop<'_> {
            fn drop(&mut self) {
                increment(self.0);
            }
        }
        let lock = counter();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            let _cleanup = LocksOnDrop(&lock);
            panic!("outside");
        }));
        assert_eq!(lock.lock().as_deref(), Some(&1));
    }
}
