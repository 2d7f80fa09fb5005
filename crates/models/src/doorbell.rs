//! shm's doorbell: a process that falls asleep sees what its peer has published, or is rung for it.

#[path = "../../shm/src/engine/doorbell.rs"]
mod real;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::Notify;

use crate::atomic::{self, AtomicU64};
use crate::{Flaw, explore};

const BLOCKS: u64 = 2;

#[derive(Default)]
struct Link {
    published: AtomicU64,
    asleep: AtomicU64,
    socket: Notify,
}

impl Link {
    fn ring_if(&self, is_wanted: fn(&AtomicU64) -> bool) {
        if is_wanted(&self.asleep) {
            self.socket.notify();
        }
    }

    fn publish(&self, is_wanted: fn(&AtomicU64) -> bool) {
        for block in 1..=BLOCKS {
            self.published.store(block, Release);
            self.ring_if(is_wanted);
        }
    }

    fn await_all(&self) {
        loop {
            real::set_asleep(&self.asleep, true);
            real::before_last_look();
            if self.published.load(Acquire) == BLOCKS {
                return;
            }
            self.socket.wait();
        }
    }
}

fn run(flaw: Option<Flaw>, sender: fn(&Link)) {
    explore(flaw, 3, move || {
        let link = Arc::new(Link::default());
        let theirs = Arc::clone(&link);
        let thread = loom::thread::spawn(move || sender(&theirs));
        link.await_all();
        thread.join().unwrap();
    });
}

#[test]
fn a_sleeper_is_rung_for_every_block() {
    run(None, |link| link.publish(real::is_wanted));
}

#[test]
fn one_fence_before_a_sender_stops_makes_up_for_all_that_it_has_left_out() {
    run(None, |link| {
        link.publish(real::is_wanted_unfenced);
        link.ring_if(real::is_wanted);
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_a_sender_that_stops_without_that_fence() {
    run(None, |link| link.publish(real::is_wanted_unfenced));
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_missing_fences() {
    run(Some(Flaw::NoFence), |link| link.publish(real::is_wanted));
}
