//! Granting the bias, entering by it, and revoking it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::panicking;
use std::time::Instant;

use super::mutex::Mutex;
use super::system::{self, AtomicPtr, AtomicU32, AtomicUsize, STREAK, this_thread};

/// Neither is a thread's address.
const INSIDE: usize = 0;
const NOBODY: usize = 1;
/// So many threads get the bias without an allocation.
const SPARE_OWNERS: usize = 4;

/// A thread that has had the bias. The record never passes to another living thread, so a former
/// owner that was preempted on its way in can only ever write its own.
#[repr(align(128))]
struct Owner {
    thread: AtomicUsize,
    /// `INSIDE`, or else `thread`: one comparison tells a thread that it is the owner, and outside.
    state: AtomicUsize,
}

impl Owner {
    fn nobody() -> Arc<Self> {
        Arc::new(Self { thread: AtomicUsize::new(NOBODY), state: AtomicUsize::new(NOBODY) })
    }

    fn is(&self, thread: usize) -> bool {
        self.thread.load(Relaxed) == thread
    }

    fn is_inside(&self) -> bool {
        self.state.load(Acquire) == INSIDE
    }

    #[inline(always)]
    fn leave(&self) {
        self.state.store(this_thread(), Release);
    }
}

/// What only the holder of the mutex touches.
struct Ledger {
    /// The first stays `NOBODY`. A new thread at the address of one that has ended inherits its record.
    owners: Vec<Arc<Owner>>,
    can_bias: bool,
    /// Who has had the mutex last, and how many times in a row.
    thread: usize,
    streak: u32,
    /// Destructors lock during a panic that has nothing to do with the value.
    began_in_panic: bool,
}

/// It is aligned so that two locks share no cache line, nor a pair of lines that are fetched together.
#[repr(C, align(128))]
pub struct Lock<T> {
    /// Whom it is biased to. This and the next point into `Ledger::owners`, and change only under `mutex`.
    bias: AtomicPtr<Owner>,
    /// Who may still be inside while the bias is being revoked.
    last_owner: AtomicPtr<Owner>,
    waiting: AtomicU32,
    pub(super) mutex: Mutex,
    ledger: UnsafeCell<Ledger>,
    after_panic: fn(&mut T),
    value: UnsafeCell<T>,
}

// SAFETY: `lock` lets one thread at a time reach the value, and the mutex guards the ledger.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// `None` if it holds the mutex.
    owner: Option<&'a Owner>,
    value: PhantomData<(&'a mut T, *const ())>,
}

impl<T> Lock<T> {
    /// If a holder panics, `after_panic` gets the value before anybody else does.
    pub fn new(value: T, after_panic: fn(&mut T)) -> Self {
        let owners: Vec<_> = (0..=SPARE_OWNERS).map(|_| Owner::nobody()).collect();
        let can_bias = system::register_barrier();
        let nobody = Arc::as_ptr(&owners[0]).cast_mut();
        Self {
            bias: AtomicPtr::new(nobody),
            last_owner: AtomicPtr::new(nobody),
            waiting: AtomicU32::new(0),
            mutex: Mutex::default(),
            ledger: UnsafeCell::new(Ledger { owners, can_bias, thread: NOBODY, streak: 0, began_in_panic: false }),
            after_panic,
            value: UnsafeCell::new(value),
        }
    }

    /// `None` if this thread holds it already, as in a signal handler.
    #[inline(always)]
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        // A thread that is unwinding takes the mutex, so that a guard need not remember that it was.
        if !panicking()
            && let Some(owner) = self.enter_by_bias()
        {
            return Some(self.guard(Some(owner)));
        }
        self.lock_mutex(None).then(|| self.guard(None))
    }

    /// Gives up at `deadline` too.
    pub fn lock_by(&self, deadline: Instant) -> Option<Guard<'_, T>> {
        self.lock_mutex(Some(deadline)).then(|| self.guard(None))
    }

    /// As [`Self::lock`] in fewer instructions, since it need not ask whether the thread is panicking.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let owner = self.enter_by_bias();
        if owner.is_none() && !self.lock_mutex(None) {
            return None;
        }
        let mut if_unwinding = self.guard(owner);
        let result = work(&mut if_unwinding);
        std::mem::forget(if_unwinding);
        match owner {
            Some(owner) => owner.leave(),
            None => self.unlock_slowly(None),
        }
        Some(result)
    }

    /// Whether other threads are waiting. A thread that polls should then let them in.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Whether some thread was inside a moment ago. Asking writes nothing, and leaves the bias as it is.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.mutex.is_held() || self.owner(&self.bias).is_inside()
    }

    #[inline(always)]
    fn owner(&self, pointer: &AtomicPtr<Owner>) -> &Owner {
        // SAFETY: both of our pointers are to records in the ledger, which keeps them while the lock lives.
        unsafe { &*pointer.load(Acquire) }
    }

    #[inline(always)]
    fn guard<'a>(&'a self, owner: Option<&'a Owner>) -> Guard<'a, T> {
        Guard { lock: self, owner, value: PhantomData }
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> Option<&Owner> {
        let owner = self.owner(&self.bias);
        if owner.state.load(Relaxed) != this_thread() {
            return None;
        }
        owner.state.store(INSIDE, Relaxed);
        // With the barrier in `revoke`: it sees us inside, or we see that the bias is gone.
        system::light_barrier();
        if !std::ptr::eq(self.bias.load(Acquire), owner) {
            owner.leave();
            return None;
        }
        Some(owner)
    }

    #[cold]
    #[inline(never)]
    fn lock_mutex(&self, deadline: Option<Instant>) -> bool {
        // Each thread comes this way before it first touches memory that was registered.
        system::admit_thread();
        let (thread, last_owner) = (this_thread(), self.owner(&self.last_owner));
        if self.mutex.is_held_by(thread) || (last_owner.is(thread) && last_owner.is_inside()) {
            return false;
        }
        if !self.mutex.try_lock(thread) && !self.while_waiting(|| self.mutex.lock(thread, deadline)) {
            return false;
        }
        // SAFETY: we hold the mutex.
        let ledger = unsafe { &mut *self.ledger.get() };
        if !self.owner(&self.bias).is(NOBODY) && !self.while_waiting(|| self.revoke(ledger, deadline)) {
            self.mutex.unlock();
            return false;
        }
        ledger.streak = if ledger.thread == thread { ledger.streak.wrapping_add(1) } else { 1 };
        (ledger.thread, ledger.began_in_panic) = (thread, panicking());
        true
    }

    fn while_waiting(&self, wait: impl FnOnce() -> bool) -> bool {
        self.waiting.fetch_add(1, Relaxed);
        let has_succeeded = wait();
        self.waiting.fetch_sub(1, Relaxed);
        has_succeeded
    }

    /// Waits for the owner to leave. At `deadline` it gives the bias back, and returns false.
    fn revoke(&self, ledger: &mut Ledger, deadline: Option<Instant>) -> bool {
        let owner = self.owner(&self.bias);
        self.bias.store(Arc::as_ptr(&ledger.owners[0]).cast_mut(), Release);
        ledger.can_bias &= system::heavy_barrier();
        ledger.streak = 0;
        for tries in (0..).take_while(|_| owner.is_inside()) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.bias.store(std::ptr::from_ref(owner).cast_mut(), Release);
                return false;
            }
            system::pause(tries);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn unlock_slowly(&self, owner: Option<&Owner>) {
        // SAFETY: a guard without an owner holds the mutex.
        if panicking() && (owner.is_some() || !unsafe { &*self.ledger.get() }.began_in_panic) {
            // SAFETY: we still hold the lock, and the frames that borrowed the value have been unwound.
            let _ = catch_unwind(AssertUnwindSafe(|| (self.after_panic)(unsafe { &mut *self.value.get() })));
        }
        if let Some(owner) = owner {
            return owner.leave();
        }
        // SAFETY: as above.
        let ledger = unsafe { &mut *self.ledger.get() };
        if ledger.streak == STREAK && ledger.can_bias {
            self.grant(ledger);
        }
        self.mutex.unlock();
    }

    /// The last thing before the mutex is released.
    fn grant(&self, Ledger { owners, thread, .. }: &mut Ledger) {
        let index = (1..owners.len()).find(|&index| owners[index].is(*thread) || owners[index].is(NOBODY));
        let index = index.unwrap_or_else(|| {
            owners.push(Owner::nobody());
            owners.len() - 1
        });
        if owners[index].is(NOBODY) {
            owners[index].thread.store(*thread, Relaxed);
            owners[index].leave();
        }
        let owner = Arc::as_ptr(&owners[index]).cast_mut();
        self.last_owner.store(owner, Release);
        self.bias.store(owner, Release);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.owner {
            Some(owner) if !panicking() => owner.leave(),
            owner => self.lock.unlock_slowly(owner),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a guard exists either for the owner, whom `revoke` waits out, or for the holder
        // of the mutex while there is no bias. So there is only this one.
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
