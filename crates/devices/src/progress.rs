//! The progress thread: it stands in for the program whenever the program is not polling.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nicless_core::{Caller, Code};
use nicless_host::explain;
use nicless_host::process::thread;
use nicless_host::report::stderr;
use nicless_host::wait::backoff::Backoff;
use nicless_host::wait::lock::Guard;
use nicless_host::wait::reactor::Reactor;

use crate::shared::{PANICKED, Shared, State};
use crate::{link_watch, stat};

/// How often the thread checks that a polling program has not stopped.
const TICK: Duration = Duration::from_millis(1);
/// How long it may look for more work before it sleeps: a few times the cost of being woken.
const LINGER: Duration = Duration::from_micros(50);
/// How long it waits for the program's threads to take the lock that they asked for.
const GIVE_WAY: Duration = Duration::from_micros(200);

/// How often it tries again to write lines that standard error had no room for.
const LOG_RETRY: Duration = Duration::from_millis(50);

type Locked<'a> = Guard<'a, State>;

struct Thread<'a> {
    shared: &'a Shared,
    last_score: u32,
    backoff: Backoff,
}

pub(crate) fn run(shared: &Shared) {
    let _scope = shared.enter();
    let mut thread = Thread { shared, last_score: 0, backoff: Backoff::default() };
    let outcome = catch_unwind(AssertUnwindSafe(|| thread.run()));
    let broken = shared.state.lock().and_then(|mut state| {
        if !state.closing {
            state.fail(if outcome.is_err() { PANICKED } else { "its progress thread has had to stop" });
        }
        state.broken.take()
    });
    drop(broken);
}

impl<'a> Thread<'a> {
    /// Ends when the adapter closes or fails, or when it cannot wait any longer.
    fn run(&mut self) -> Option<()> {
        let mut ready = Vec::with_capacity(32);
        let mut ticking = true;
        loop {
            thread::start_requested();
            let timeout = ticking.then_some(TICK).into_iter().chain(stderr::retry().then_some(LOG_RETRY)).min();
            if let Err(error) = self.shared.reactor.wait(timeout, &mut ready) {
                explain!(
                    Error,
                    Code::DescriptorClosed,
                    "the progress thread stops: {error}; did the program close descriptors that it does not own?"
                );
                return None;
            }
            let attended = self.attended();
            if attended && ticking && ready.is_empty() {
                continue;
            }
            let mut state = self.lock()?;
            for &token in &ready {
                match token {
                    Reactor::ALARM => self.shared.reactor.silence_alarm(),
                    token => self.serve(&mut state, token),
                }
            }
            self.follow_faults(&mut state);
            ticking = if attended && !self.shared.attendance.is_leaving() {
                state.nic.watch(false);
                state.nic.progress(Caller::Thread);
                true
            } else {
                self.stand_in(state, &mut ready)?
            };
        }
    }

    fn serve(&self, state: &mut State, token: u64) {
        match &state.window {
            Some(window) if token == stat::TOKEN => window.serve(state.nic.verbs(), self.shared.transport.name()),
            _ if token == link_watch::TOKEN => state.follow_link(),
            _ => state.nic.descriptor_ready(token),
        }
    }

    fn follow_faults(&self, state: &mut State) {
        self.shared.aids.crash_if_due();
        self.shared.aids.follow_clock(&mut state.nic, &self.shared.reactor);
    }

    fn attended(&mut self) -> bool {
        self.shared.attendance.look(&mut self.last_score)
    }

    fn lock(&self) -> Option<Locked<'a>> {
        self.shared.state.lock().filter(|state| !state.closing && !state.nic.has_failed())
    }

    /// Works until nothing is left, and returns false; or until the program is back.
    fn stand_in(&mut self, mut state: Locked<'a>, ready: &mut Vec<u64>) -> Option<bool> {
        let completions = state.nic.completions();
        let mut last_look = Instant::now();
        let mut worked = false;
        let mut lingering_since = None;
        loop {
            if state.nic.progress(Caller::Thread) {
                state.nic.watch(false);
                worked = true;
                if lingering_since.take().is_some() {
                    self.backoff.succeeded();
                }
                if last_look.elapsed() > TICK {
                    last_look = Instant::now();
                    if self.attended() {
                        return Some(true);
                    }
                    state = self.serve_descriptors(state, ready)?;
                }
            } else if lingering_since.is_some_and(|since: Instant| since.elapsed() < LINGER) {
                std::hint::spin_loop();
            // A completion means that the program has work, and needs the processor more.
            } else if std::mem::take(&mut worked) && state.nic.completions() == completions && self.backoff.should_try()
            {
                lingering_since = Some(Instant::now());
            } else {
                if lingering_since.take().is_some() {
                    self.backoff.failed();
                }
                state.nic.watch(true);
                if !state.nic.progress(Caller::Thread) {
                    return Some(false);
                }
                worked = true;
            }
            state = self.give_way(state)?;
        }
    }

    /// New peers and dead ones must be noticed during a long stream too.
    fn serve_descriptors(&self, mut state: Locked<'a>, ready: &mut Vec<u64>) -> Option<Locked<'a>> {
        self.shared.reactor.wait(Some(Duration::ZERO), ready).ok()?;
        ready.drain(..).filter(|&token| token != Reactor::ALARM).for_each(|token| self.serve(&mut state, token));
        self.follow_faults(&mut state);
        Some(state)
    }

    fn give_way(&self, state: Locked<'a>) -> Option<Locked<'a>> {
        if !self.shared.state.is_wanted() && !thread::any_requested() {
            return Some(state);
        }
        drop(state);
        thread::start_requested();
        let since = Instant::now();
        while self.shared.state.is_wanted() && since.elapsed() < GIVE_WAY {
            rustix::thread::sched_yield();
        }
        self.lock()
    }
}
