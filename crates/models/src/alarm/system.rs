//! Stands in for the reactor's timer. Time passes only while the progress thread waits.

use loom::sync::Condvar;
pub(super) use loom::sync::Mutex;

pub(super) use crate::atomic::AtomicU64;

#[derive(Debug, Default)]
struct Clock {
    now: u64,
    due: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Timer(Mutex<Clock>, Condvar);

impl Timer {
    pub(super) fn set(&self, due: u64) {
        self.0.lock().unwrap().due = Some(due);
        self.1.notify_one();
    }

    pub(super) fn drain(&self) {
        let Clock { now, due } = &mut *self.0.lock().unwrap();
        due.take_if(|due| due <= now);
    }

    /// Sleeps until it expires, and returns the time.
    pub(super) fn wait(&self) -> u64 {
        let mut clock = self.0.lock().unwrap();
        while clock.due.is_none() {
            clock = self.1.wait(clock).unwrap();
        }
        clock.now = clock.now.max(clock.due.unwrap());
        clock.now
    }
}
