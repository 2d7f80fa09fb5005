//! A biased lock: a mutex that costs no atomic instruction while one thread alone uses it.
//!
//! Most programs post and poll from one thread, and a message's round takes five calls. Their
//! locked instructions were a fifth of its latency. So the lock becomes *biased* to a thread that
//! has had it many times in a row. That thread, the *owner*, enters with plain stores and loads.
//! Any other takes the real mutex, revokes the bias, and has the kernel fence the owner (membarrier(2)).

mod biased;
mod mutex;
mod system;

pub use system::this_thread;

pub use biased::{Guard, Lock};

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    use super::system::STREAK;
    use super::*;

    const RECOVERED: u64 = u64::MAX;

    fn counter() -> Lock<u64> {
        Lock::new(0, |value| *value = RECOVERED)
    }

    fn increment(lock: &Lock<u64>) -> bool {
        let mut guard = lock.lock().unwrap();
        *guard = black_box(*guard) + 1;
        !lock.mutex.is_held()
    }

    #[test]
    fn no_update_is_lost_while_the_bias_comes_and_goes() {
        let (lock, done) = (counter(), AtomicBool::new(false));
        let (entries, biased) = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..500 {
                    std::thread::sleep(Duration::from_micros(100));
                    increment(&lock);
                }
                done.store(true, Ordering::Relaxed);
            });
            let entries = std::iter::repeat_with(|| increment(&lock)).take_while(|_| !done.load(Ordering::Relaxed));
            entries.fold((1, 0), |(all, biased), was| (all + 1, biased + u64::from(was)))
        });
        assert_eq!(*lock.lock().unwrap(), entries + 500);
        assert_eq!(biased > 0, system::register_barrier());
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
    fn its_holder_is_refused_and_its_panic_is_followed_up_whether_biased_or_not() {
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
    fn work_without_a_guard_is_refused_inside_and_its_panic_is_followed_up_too() {
        for entries in [0, 2 * STREAK] {
            let lock = counter();
            (0..entries).for_each(|_| _ = lock.with(|value| *value += 1));
            assert_eq!(lock.with(|value| (*value, lock.with(|_| ()))), Some((entries.into(), None)));
            let _ = catch_unwind(AssertUnwindSafe(|| lock.with(|_| panic!("inside"))));
            assert_eq!(lock.with(|value| *value), Some(RECOVERED));
        }
    }

    #[test]
    fn locking_while_unwinding_is_no_panic_inside() {
        struct LocksOnDrop<'a>(&'a Lock<u64>);
        impl Drop for LocksOnDrop<'_> {
            fn drop(&mut self) {
                increment(self.0);
            }
        }
        for entries in [0, 2 * STREAK] {
            let lock = counter();
            (0..entries).for_each(|_| _ = increment(&lock));
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let _cleanup = LocksOnDrop(&lock);
                panic!("outside");
            }));
            assert_eq!(*lock.lock().unwrap(), u64::from(entries) + 1);
        }
    }

    #[test]
    fn any_number_of_threads_get_the_bias_in_turn() {
        fn take_turns(lock: &Lock<u64>, threads: usize) {
            assert_eq!((0..=STREAK).map(|_| increment(lock)).max(), Some(system::register_barrier()));
            if threads > 1 {
                std::thread::scope(|scope| _ = scope.spawn(|| take_turns(lock, threads - 1)));
            }
        }
        take_turns(&counter(), 40);
    }

    #[test]
    fn asking_whether_it_is_held_leaves_the_bias() {
        for entries in [0, 2 * STREAK] {
            let lock = counter();
            let is_held = || std::thread::scope(|scope| scope.spawn(|| lock.is_held()).join().unwrap());
            (0..entries).for_each(|_| _ = increment(&lock));
            assert_eq!((lock.lock().map(|_guard| is_held()), is_held()), (Some(true), false));
            assert_eq!(increment(&lock), entries > 0 && system::register_barrier());
        }
    }
}
