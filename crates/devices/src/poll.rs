//! Polling and arming a CQ: how the program's threads drive the workers, and hand them back to the progress thread.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nicless_core::{Caller, Completion, CqId, Home, Notify, Refusal, Worker, members};
use nicless_host::process::thread;

use crate::adapter::{Adapter, Guard};

/// How often a poller that finds nothing asks whether it is in its peer's way: about every 10 us.
const POLLS_BETWEEN_CHECKS: u32 = 256;
/// If the transport cannot tell, it assumes so after this many.
const POLLS_BEFORE_YIELDING: u32 = 4096;
/// A real-time poller's yield lets no lesser thread run, so after this many it sleeps for a moment.
/// The progress thread may need that, where both have only one processor.
const POLLS_BEFORE_SLEEPING: u32 = 1 << 16;
const MOMENT: Duration = Duration::from_micros(20);
/// How often an empty poll drives the thread's other workers, where nothing suggests that they have work.
const POLLS_BETWEEN_ROUNDS: u32 = 16;

impl Adapter {
    /// Hands over up to `most` completions, and returns how many. If the queue is empty, the
    /// caller does the transport's work first. `take` runs under the worker's lock.
    #[inline(always)]
    pub fn poll(&self, home: &Home, cq: CqId, most: usize, mut take: impl FnMut(Completion)) -> Result<usize, Refusal> {
        // The queue may be moving, and then these hints go to the worker that had it.
        let activity = &self.shared().activities[home.get()];
        // Idling after the look would return an "empty" that is a time slice old. libfabric takes
        // its word, reads a disconnection next, and destroys the completions that came meanwhile.
        if activity.idling.is_due.load(Relaxed) {
            std::hint::cold_path();
            self.idle(home)?;
        }
        self.with_worker(
            home,
            #[inline(always)]
            move |worker| {
                let mut worked = false;
                if !worker.has_completions(cq)? {
                    activity.owner.claim(thread::id());
                    worked = worker.progress(Caller::Poller);
                    activity.detector.polled(worked);
                }
                let taken = worker.take_completions(cq, most, &mut take);
                if taken > 0 {
                    activity.idling.in_vain.store(0, Relaxed);
                } else {
                    self.note_empty_poll(worker, worked);
                }
                Ok(taken)
            },
        )
    }

    #[inline(never)]
    fn note_empty_poll(&self, worker: &mut Worker, worked: bool) {
        let (idling, workers) = (&self.shared().activities[worker.index()].idling, self.shared().device.workers());
        let in_vain = if worked { 0 } else { idling.in_vain.load(Relaxed).wrapping_add(1) };
        idling.in_vain.store(in_vain, Relaxed);
        let in_the_way = is_last_of(POLLS_BETWEEN_CHECKS, in_vain)
            && (is_last_of(POLLS_BEFORE_SLEEPING, in_vain)
                || worker.shares_processor().unwrap_or(in_vain >= POLLS_BEFORE_YIELDING));
        let owes_yield = in_the_way || workers.get(worker.index()).is_wanted();
        idling.owes_yield.store(owes_yield, Relaxed);
        idling.is_due.store(owes_yield || workers.count() > 1, Relaxed);
    }

    /// After an empty poll: gives way to other threads, and drives the other workers that are this thread's to drive.
    #[inline(never)]
    fn idle(&self, home: &Home) -> Result<(), Refusal> {
        let (index, partners) = self.with_worker(home, |worker| Ok((worker.index(), worker.partners())))?;
        let idling = &self.shared().activities[index].idling;
        idling.is_due.store(false, Relaxed);
        if idling.owes_yield.load(Relaxed) {
            give_way(is_last_of(POLLS_BEFORE_SLEEPING, idling.in_vain.load(Relaxed)));
        }
        let polls = idling.empty_polls.load(Relaxed).wrapping_add(1);
        idling.empty_polls.store(polls, Relaxed);
        let busy = if is_last_of(POLLS_BEFORE_YIELDING, polls) { 0 } else { idling.busy_siblings.load(Relaxed) };
        let due = if is_last_of(POLLS_BETWEEN_ROUNDS, polls) { u64::MAX } else { partners | busy };
        let worked = self.help(due & !(1 << index), partners);
        idling.busy_siblings.store(busy | worked, Relaxed);
        if worked != 0 {
            idling.in_vain.store(0, Relaxed);
        }
        Ok(())
    }

    /// Drives those of `siblings` that this thread owns, or can adopt among `partners`. Returns those that had work.
    fn help(&self, siblings: u64, partners: u64) -> u64 {
        let (shared, this_thread, mut worked) = (self.shared(), thread::id(), 0);
        let workers = shared.device.workers();
        for index in members(siblings).take_while(|&index| index < workers.count()) {
            let activity = &shared.activities[index];
            let is_ours =
                activity.owner.is(this_thread) || partners >> index & 1 == 1 && activity.owner.adopt(this_thread);
            if is_ours
                && !workers.get(index).is_held()
                && let Ok(mut sibling) = self.worker_numbered(index)
            {
                let has_worked = sibling.progress(Caller::Poller);
                activity.detector.polled(has_worked);
                worked |= u64::from(has_worked) << index;
            }
        }
        worked
    }

    /// [`Worker::arm_cq`]. The thread may now sleep, so traffic for any worker that it drove wakes the progress thread again.
    pub fn arm_cq(&self, home: &Home, cq: CqId, notify: Notify) -> Result<(), Refusal> {
        let (shared, this_thread) = (self.shared(), thread::id());
        let mut worker = self.worker(home)?;
        worker.arm_cq(cq, notify)?;
        shared.activities[worker.index()].owner.claim(this_thread);
        self.leave(worker);
        for (index, activity) in shared.activities.iter().enumerate().take(shared.device.workers().count()) {
            if activity.owner.is(this_thread) && activity.detector.has_returned() {
                self.leave(self.worker_numbered(index)?);
            }
        }
        Ok(())
    }

    fn leave(&self, mut worker: Guard<'_, Worker>) {
        self.shared().activities[worker.index()].detector.may_sleep();
        worker.watch(true);
        if worker.progress(Caller::Thread) {
            self.shared().ports[worker.index()].wake_by(Instant::now());
        }
    }
}

#[inline(always)]
fn is_last_of(period: u32, polls: u32) -> bool {
    polls % period == period - 1
}

fn give_way(has_polled_long: bool) {
    if has_polled_long && thread::is_real_time() { thread::sleep(MOMENT) } else { rustix::thread::sched_yield() }
}
