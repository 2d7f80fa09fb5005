//! Threads count under the lock, in a cell that loom watches for races.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use loom::cell::Cell;

use super::Lock;
use crate::{Flaw, explore};

type Counter = Lock<Cell<usize>>;

fn increment(lock: &Counter) {
    // Once loom has found a race, unlocking would panic again.
    let guard = ManuallyDrop::new(lock.lock().unwrap());
    guard.set(guard.get() + 1);
    drop(ManuallyDrop::into_inner(guard));
}

/// The main thread has the bias at the start. It and each of the others enter as often as given.
fn count(flaw: Option<Flaw>, own: usize, others: &'static [usize]) {
    let preemptions = if others.len() == 1 { 3 } else { 2 };
    explore(flaw, preemptions, move || {
        let lock = Arc::new(Counter::new(Cell::new(0), |_| ()));
        increment(&lock);
        let spawn = |&entries: &usize| {
            let lock = Arc::clone(&lock);
            loom::thread::spawn(move || (0..entries).for_each(|_| increment(&lock)))
        };
        let threads: Vec<_> = others.iter().map(spawn).collect();
        (0..own).for_each(|_| increment(&lock));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(lock.with(|count| count.get()), Some(1 + own + others.iter().sum::<usize>()));
    });
}

#[test]
fn the_bias_passes_to_and_fro_and_no_two_are_inside() {
    count(None, 2, &[2]);
}

#[test]
fn a_former_owner_on_its_way_in_disturbs_neither_a_new_one_nor_a_sleeper() {
    count(None, 1, &[1, 1]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_a_missing_membarrier() {
    count(Some(Flaw::NoHeavyBarrier), 1, &[1]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_an_owner_that_is_not_fenced() {
    count(Some(Flaw::NoLightBarrier), 1, &[1]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_finds_a_leaving_that_is_not_released() {
    count(Some(Flaw::NoRelease), 1, &[1]);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_a_sleeper_that_is_not_woken() {
    count(Some(Flaw::NoFutexWake), 1, &[1]);
}
