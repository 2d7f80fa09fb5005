//! The reactor's alarms: the progress thread is woken for each worker's timers, and for news left without a lock.

#[path = "../../../host/src/wait/reactor/alarm.rs"]
mod real;
mod system;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use real::Alarm;
use system::{Mutex, Timer};

use crate::atomic::AtomicBool;
use crate::{Flaw, explore};

struct Worker {
    alarm: Alarm,
    timers: Mutex<Vec<u64>>,
    has_news: AtomicBool,
}

impl Worker {
    fn add_timer(&self, due: u64) {
        let mut timers = self.timers.lock().unwrap();
        timers.push(due);
        self.alarm.ring_by(due);
    }

    fn leave_news(&self) {
        self.has_news.store(true, Relaxed);
        self.alarm.ring_now();
    }

    /// What the progress thread does for an alarm that has rung. Returns how much was due.
    fn serve(&self, now: u64) -> usize {
        let news = self.has_news.load(Relaxed) && self.has_news.swap(false, Relaxed);
        let mut timers = self.timers.lock().unwrap();
        let expired = timers.extract_if(.., |due| *due <= now).count();
        timers.iter().for_each(|&due| self.alarm.ring_by(due));
        expired + usize::from(news)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Silence {
    BeforeLooking,
    AfterLooking,
}

/// The first worker has a timer at 20 already. The `program` adds so many `jobs`.
fn run(flaw: Option<Flaw>, silence: Silence, jobs: usize, program: fn(&[Worker; 2])) {
    explore(flaw, 3, move || {
        let first = Alarm::new(Timer::default());
        let worker = |alarm| Worker { alarm, timers: Mutex::default(), has_news: AtomicBool::default() };
        let workers = Arc::new([first.another(), first.another()].map(worker));
        workers[0].add_timer(20);
        let (theirs, mut done) = (Arc::clone(&workers), 0);
        let thread = loom::thread::spawn(move || program(&theirs));
        while done < 1 + jobs {
            let now = first.timer().wait();
            (silence == Silence::BeforeLooking).then(|| first.silence());
            done += workers.iter().filter(|it| it.alarm.has_rung(now)).map(|it| it.serve(now)).sum::<usize>();
            (silence == Silence::AfterLooking).then(|| first.silence());
        }
        thread.join().unwrap();
    });
}

fn earlier_and_later_timers([first, second]: &[Worker; 2]) {
    first.add_timer(30);
    second.add_timer(40);
    first.add_timer(10);
}

fn news_for_both(workers: &[Worker; 2]) {
    workers.iter().for_each(Worker::leave_news);
}

#[test]
fn every_timer_of_every_worker_is_served() {
    run(None, Silence::BeforeLooking, 3, earlier_and_later_timers);
}

#[test]
fn news_is_seen_even_if_its_alarm_is_just_ringing_for_a_timer() {
    run(None, Silence::BeforeLooking, 2, news_for_both);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_news_that_is_not_released() {
    run(Some(Flaw::NoRelease), Silence::BeforeLooking, 2, news_for_both);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_finds_a_timer_that_is_silenced_too_late() {
    run(None, Silence::AfterLooking, 2, news_for_both);
}
