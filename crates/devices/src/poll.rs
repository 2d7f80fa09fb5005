//! Polling a CQ: how the program's threads drive the workers, and give way to each other.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nicless_core::{Caller, Completion, CqId, Home, Refusal, Worker, members};
use nicless_host::process::thread;

use crate::adapter::Adapter;

/// How often a poller that finds nothing asks whether it is in its peer's way, unless it lately has been.
const POLLS_BETWEEN_CHECKS: u32 = 256;
/// A yield that takes this long has let another thread run, and that one waits as we do. After a longer one, the
/// processor is shared with a thread that keeps it, and each further yield would cost a time slice.
const CROWDED: Range<Duration> = Duration::from_micros(3)..Duration::from_millis(1);
/// The scheduler does not always let the other thread run, so one such yield stands for this many.
const PROMPT_YIELDS: u32 = 16;
/// A real-time poller's yield lets no lesser thread run, so after this many it sleeps for a moment.
/// The progress thread may need that, where both have only one processor.
const POLLS_BEFORE_SLEEPING: u32 = 1 << 16;
const MOMENT: Duration = Duration::from_micros(20);
/// How often an empty poll drives the thread's other workers, where nothing suggests that they have work.
const POLLS_BETWEEN_ROUNDS: u32 = 16;
/// How often it forgets which of them have had work.
const POLLS_BEFORE_FORGETTING: u32 = 4096;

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
                    if worker.minds_leaving_poller() {
                        let lock = self.shared().device.workers().get(worker.index());
                        worker.see_off_poller(cq, || lock.is_wanted());
                    }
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
        let is_prompt = !worked && idling.prompt_yields.load(Relaxed) > 0;
        if is_prompt {
            idling.prompt_yields.store(idling.prompt_yields.load(Relaxed).saturating_sub(1), Relaxed);
        }
        let in_the_way = (is_prompt || is_last_of(POLLS_BETWEEN_CHECKS, in_vain))
            && (is_last_of(POLLS_BEFORE_SLEEPING, in_vain) || worker.shares_processor() != Some(false));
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
            let start = Instant::now();
            give_way(is_last_of(POLLS_BEFORE_SLEEPING, idling.in_vain.load(Relaxed)));
            let taken = start.elapsed();
            if taken >= CROWDED.start {
                let is_crowded = taken < CROWDED.end && !thread::is_real_time();
                idling.prompt_yields.store(if is_crowded { PROMPT_YIELDS } else { 0 }, Relaxed);
            }
        }
        let polls = idling.empty_polls.load(Relaxed).wrapping_add(1);
        idling.empty_polls.store(polls, Relaxed);
        let busy = if is_last_of(POLLS_BEFORE_FORGETTING, polls) { 0 } else { idling.busy_siblings.load(Relaxed) };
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
}

#[inline(always)]
fn is_last_of(period: u32, polls: u32) -> bool {
    polls % period == period - 1
}

fn give_way(has_polled_long: bool) {
    if has_polled_long && thread::is_real_time() { thread::sleep(MOMENT) } else { rustix::thread::sched_yield() }
}
