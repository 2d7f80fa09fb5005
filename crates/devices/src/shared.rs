//! What the program's threads share with the progress thread.

use std::sync::Arc;
use std::time::Instant;

use nicless_core::{Nic, Transport};
use nicless_host::report::diagnostics::{Diagnostics, Scope};
use nicless_host::report::log;
use nicless_host::wait::lock::Lock;
use nicless_host::wait::reactor::Reactor;

use crate::aids::Aids;
use crate::attendance::Attendance;
use crate::link_watch::LinkWatch;
use crate::stat;
use crate::transports::TransportKind;

pub(crate) const PANICKED: &str = "nicless has met an internal error; please report it, with the lines above";

pub(crate) struct State {
    pub(crate) nic: Nic,
    pub(crate) closing: bool,
    pub(crate) window: Option<stat::Window>,
    pub(crate) link: Option<LinkWatch>,
    /// The transport of a device that has failed. Closing it may take time, so the progress thread
    /// does that, without the lock.
    pub(crate) broken: Option<Box<dyn Transport>>,
    pub(crate) polls_in_vain: u32,
    /// The last poll found nothing, and the next gives way to others before it looks.
    pub(crate) owes_yield: bool,
    reactor: Arc<Reactor>,
}

impl State {
    pub(crate) fn new(nic: Nic, link: Option<LinkWatch>, reactor: Arc<Reactor>) -> Self {
        Self { nic, closing: false, window: None, link, broken: None, polls_in_vain: 0, owes_yield: false, reactor }
    }

    pub(crate) fn fail(&mut self, cause: &str) {
        if let Some(broken) = self.nic.fail_device(cause) {
            (self.broken, self.window, self.link) = (Some(broken), None, None);
            self.reactor.wake_by(Instant::now());
        }
    }

    pub(crate) fn follow_link(&mut self) {
        if let Some(link) = &mut self.link {
            link.serve(&mut self.nic);
        }
    }
}

pub(crate) struct Shared {
    pub(crate) state: Lock<State>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) attendance: Attendance,
    pub(crate) aids: Aids,
    pub(crate) transport: TransportKind,
    /// `None` where they are the process's.
    pub(crate) diagnostics: Option<Diagnostics>,
}

impl Shared {
    /// Makes the device's diagnostics current in this thread.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Option<Scope> {
        self.diagnostics.map(Diagnostics::enter)
    }

    /// For the device's end, or the process's.
    pub(crate) fn sum_up(&self, nic: &Nic) {
        if log::enabled(log::Level::Info) {
            let counters: Vec<_> = nic.verbs().all_counters().map(|(name, count)| format!("{name}={count}")).collect();
            log::write_always(format_args!("counters of {}: {}", nic.verbs().profile().name, counters.join(" ")));
        }
        self.aids.report_unfired();
    }
}
