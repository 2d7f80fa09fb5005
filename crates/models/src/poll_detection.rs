//! Poll detection: the progress thread never masks the traffic of a program that has armed its CQ and gone to sleep.

#[expect(dead_code, reason = "the file has hints too, which need no model")]
#[path = "../../devices/src/activity.rs"]
mod real;

use std::sync::Arc;

use loom::sync::Mutex;
use real::PollDetector;

use crate::{Flaw, atomic, explore};

#[derive(Default)]
struct Worker {
    detector: PollDetector,
    /// Whether traffic is kept from waking the progress thread. The mutex is the worker's lock.
    is_masked: Mutex<bool>,
}

/// The thread looks without the lock, and so must ask again once it has it.
fn run(flaw: Option<Flaw>, asks_again: bool) {
    explore(flaw, 3, move || {
        let worker = Arc::new(Worker::default());
        let theirs = Arc::clone(&worker);
        let program = loom::thread::spawn(move || {
            theirs.is_masked.lock().map(|_locked| theirs.detector.polled(true)).unwrap();
            let mut is_masked = theirs.is_masked.lock().unwrap();
            theirs.detector.may_sleep();
            *is_masked = false;
        });
        let mut last_score = 0;
        for _tick in 0..2 {
            let is_polled = worker.detector.look(&mut last_score);
            let mut is_masked = worker.is_masked.lock().unwrap();
            *is_masked = is_polled && !(asks_again && worker.detector.is_leaving());
        }
        program.join().unwrap();
        let is_masked = *worker.is_masked.lock().unwrap();
        assert!(!is_masked, "a sleeping program's traffic is masked");
    });
}

#[test]
fn traffic_wakes_the_thread_once_the_program_has_armed() {
    run(None, true);
}

#[test]
#[should_panic(expected = "traffic is masked")]
fn the_model_finds_a_look_that_is_not_repeated_under_the_lock() {
    run(None, false);
}

#[test]
#[should_panic(expected = "traffic is masked")]
fn the_model_finds_an_arming_that_is_not_released() {
    run(Some(Flaw::NoRelease), true);
}
