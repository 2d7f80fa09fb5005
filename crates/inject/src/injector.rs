//! A plan at work in one process, or for one device of the Rust API.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use nicless_host::explain;
use nicless_host::process::fork::{self, Process};
use nicless_host::report::code::Code;

use crate::plan::{Fault, Plan};

static ARMED: Mutex<Vec<Arc<Injector>>> = Mutex::new(Vec::new());

fn with_armed<T>(visit: impl FnOnce(&mut Vec<Arc<Injector>>) -> T) -> T {
    fork::without_fork(|| {
        let mut armed = ARMED.lock().unwrap_or_else(PoisonError::into_inner);
        armed.retain(|injector| injector.owner.is_current());
        visit(&mut armed)
    })
}

#[derive(Default)]
pub(crate) struct Tally {
    /// The packets or calls that it could have struck.
    pub(crate) chances: AtomicU64,
    pub(crate) fired: AtomicBool,
}

pub struct Injector {
    pub(crate) plan: Plan,
    tallies: Vec<Tally>,
    since: Instant,
    pub(crate) owner: Process,
}

impl Injector {
    /// One whose counts and times begin now, and are its owner's alone.
    pub fn new(plan: &Plan) -> Option<Arc<Self>> {
        let tallies = plan.faults.iter().map(|_| Tally::default()).collect();
        (!plan.is_empty())
            .then(|| Arc::new(Self { plan: plan.clone(), tallies, since: Instant::now(), owner: Process::current() }))
    }

    /// The process's: the same one each time that it asks, so that counts and times go on.
    pub fn of(plan: &Plan) -> Option<Arc<Self>> {
        let new = Self::new(plan)?;
        with_armed(|armed| {
            armed.iter().find(|injector| injector.plan == *plan).cloned().or_else(|| {
                armed.push(Arc::clone(&new));
                Some(new)
            })
        })
    }

    /// The process's, if [`Self::of`] has made one for this plan.
    pub fn armed_for(plan: &Plan) -> Option<Arc<Self>> {
        with_armed(|armed| armed.iter().find(|injector| injector.plan == *plan).cloned())
    }

    pub(crate) fn faults(&self) -> impl Iterator<Item = (&str, Fault, &Tally)> {
        self.plan.faults.iter().zip(&self.tallies).map(|((words, fault), tally)| (words.as_str(), *fault, tally))
    }

    /// Whether any fault strikes at a time, and so needs a thread to watch the clock.
    pub fn has_timed_faults(&self) -> bool {
        self.faults().any(|(_, fault, _)| matches!(fault, Fault::Outage { .. } | Fault::Fatal { .. }))
    }

    fn fatal_faults(&self) -> impl Iterator<Item = (Instant, &Tally)> {
        self.faults().filter_map(|(_, fault, tally)| match fault {
            Fault::Fatal { after } if !tally.fired.load(Ordering::Relaxed) => Some((self.since + after, tally)),
            _ => None,
        })
    }

    /// When the next fatal error is due.
    pub fn next_fatal(&self) -> Option<Instant> {
        self.fatal_faults().map(|(due, _)| due).min()
    }

    /// Whether a fatal error strikes at `now`. Each does so once.
    pub fn is_fatal_at(&self, now: Instant) -> bool {
        self.fatal_faults().any(|(due, tally)| due <= now && !tally.fired.swap(true, Ordering::Relaxed))
    }

    /// Whether the port is down at `now`, and when to ask again.
    pub fn outage_at(&self, now: Instant) -> (bool, Option<Instant>) {
        let (mut down, mut next) = (false, None);
        for (_, fault, tally) in self.faults() {
            let Fault::Outage { after, lasting } = fault else { continue };
            let start = self.since + after;
            let end = lasting.map(|lasting| start + lasting);
            // However short, an outage is seen once.
            let unseen = start <= now && !tally.fired.swap(true, Ordering::Relaxed);
            let active = unseen || start <= now && end.is_none_or(|end| now < end);
            down |= active;
            let change = if active { end } else { Some(start).filter(|&start| now < start) };
            next = next.into_iter().chain(change).min();
        }
        (down, next)
    }

    /// For its end: a test whose fault never struck has shown nothing. Each is reported once.
    pub fn report_unfired(&self) {
        for (words, fault, tally) in self.faults().filter(|(.., tally)| !tally.fired.swap(true, Ordering::Relaxed)) {
            let chances = tally.chances.load(Ordering::Relaxed);
            let why = match fault {
                Fault::Packet(..) => format!("sent {chances} packets"),
                Fault::Outage { .. } | Fault::Fatal { .. } => "had no device open by then".into(),
                Fault::Call { verb, .. } => format!("made {chances} calls of {verb}"),
            };
            explain!(Warn, Code::FaultNeverFired, "--fault {words} never fired: this process {why}");
        }
    }
}

/// [`Injector::report_unfired`] for those of the process, at its end.
pub fn report_unfired() {
    let armed = ARMED.try_lock().map(|mut armed| std::mem::take(&mut *armed)).unwrap_or_default();
    armed.iter().filter(|injector| injector.owner.is_current()).for_each(|injector| injector.report_unfired());
}
