//! An open device: its lock, and the calls that concern the progress thread.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nicless_core::{
    Caller, CmChannel, CmId, Completion, CqId, DeviceInfo, Nic, Notify, PdId, PortSpace, QpId, QpOptions, Refusal,
    refuse,
};
use nicless_host::fork::{self, Process};
use nicless_host::lock::{self, Lock};
use nicless_host::reactor::Reactor;
use nicless_host::{exit, findings, log, signals};

use crate::aids::Aids;
use crate::attendance::Attendance;
use crate::settings::Settings;
use crate::transports::TransportKind;
use crate::{progress, stat, transports};

/// How often a poller that finds nothing asks whether it is in its peer's way: about every 10 us.
const POLLS_BETWEEN_CHECKS: u32 = 256;
/// If the transport cannot tell, it assumes so after this many.
const POLLS_BEFORE_YIELDING: u32 = 4096;

/// How long an exiting process waits for a lock, which the exiting thread may hold itself.
const EXIT_PATIENCE: Duration = Duration::from_millis(200);

static OPEN: Mutex<Vec<(Settings, Process, Weak<Adapter>)>> = Mutex::new(Vec::new());

/// For an exit handler, which must not wait long.
fn visit_open(visit: impl Fn(&Shared, &mut Nic)) {
    let open: Vec<_> = match OPEN.try_lock() {
        Ok(open) => open.iter().filter(|entry| entry.1.is_current()).filter_map(|entry| entry.2.upgrade()).collect(),
        Err(_) => return,
    };
    let deadline = Instant::now() + EXIT_PATIENCE;
    for adapter in open {
        if let Some(mut state) = adapter.shared.state.lock_by(deadline) {
            visit(&adapter.shared, &mut state.nic);
        }
    }
}

/// A program may exit right after its last completion, and its peer still needs the ACK.
extern "C" fn flush_all() {
    visit_open(|shared, nic| {
        nic.flush();
        log_counters(nic);
        shared.aids.capture.iter().for_each(|capture| capture.settle());
    });
    nicless_inject::report_unfired();
}

/// Under `--strict`, looks at what is left once the program's own exit handlers have run.
pub fn audit_at_exit() {
    if findings::are_wanted() {
        visit_open(|_, nic| nic.audit_at_exit());
    }
}

fn log_counters(nic: &Nic) {
    if log::enabled(log::Level::Info) {
        let counters: Vec<_> = nic.verbs().all_counters().map(|(name, count)| format!("{name}={count}")).collect();
        log::write_always(format_args!("counters of {}: {}", nic.verbs().device().name, counters.join(" ")));
    }
}

pub(crate) struct State {
    pub(crate) nic: Nic,
    pub(crate) closing: bool,
    pub(crate) window: Option<stat::Window>,
    polls_in_vain: u32,
    /// The last poll found nothing, and the next gives way to others before it looks.
    owes_yield: bool,
}

/// What the program's threads share with the progress thread.
pub(crate) struct Shared {
    pub(crate) state: Lock<State>,
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) attendance: Attendance,
    pub(crate) aids: Aids,
    pub(crate) transport: TransportKind,
}

/// One device in this process. All its contexts share it; it closes when the last is dropped.
pub struct Adapter {
    shared: Arc<Shared>,
    device: DeviceInfo,
    owner: Process,
    thread: OnceLock<JoinHandle<()>>,
}

impl Adapter {
    /// The adapter for `settings`, which is opened unless this process has it open already.
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Refusal> {
        static FLUSH: Once = Once::new();
        FLUSH.call_once(|| exit::at_exit(flush_all));
        settings.apply_to_process();
        let (device, aids) = (transports::describe(settings)?, Aids::open(settings)?);
        let reactor = Arc::new(Reactor::new().map_err(|error| Refusal::system("open the device", error))?);
        let nic = Nic::new(device.clone(), transports::open(settings, aids.clone(), Arc::clone(&reactor)));
        let state = Lock::new(State { nic, closing: false, window: None, polls_in_vain: 0, owes_yield: false });
        let shared =
            Arc::new(Shared { state, reactor, attendance: Attendance::default(), aids, transport: settings.transport });
        let new = Arc::new(Self { shared, device, owner: Process::current(), thread: OnceLock::new() });
        let adapter = fork::without_fork(|| {
            let mut open = OPEN.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            open.retain(|(_, owner, adapter)| owner.is_current() && adapter.strong_count() > 0);
            open.iter().filter(|entry| entry.0 == *settings).find_map(|entry| entry.2.upgrade()).unwrap_or_else(|| {
                open.push((settings.clone(), new.owner, Arc::downgrade(&new)));
                Arc::clone(&new)
            })
        });
        if adapter.shared.aids.has_outages() {
            adapter.shared.aids.follow_outages(&mut *adapter.lock_with_thread()?, &adapter.shared.reactor);
        }
        Ok(adapter)
    }

    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// Whether it was opened by the parent of this forked process. Every call then fails.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    /// Locks the device for one or more verbs. Use the adapter's own methods where it has them.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_>, Refusal> {
        if self.is_inherited() {
            refuse!(
                Inherited,
                "this object was inherited through fork and still belongs to the parent; create a new one in the child"
            );
        }
        match self.shared.state.lock() {
            Some(state) => Ok(Guard(state)),
            None => Err(Refusal::system("use the device", std::io::Error::other("an internal error has stopped it"))),
        }
    }

    /// Runs a verb's short way, if the device can be had at no cost, and returns whether that did it.
    #[inline(always)]
    pub fn try_quickly(&self, verb: impl FnOnce(&mut Nic) -> bool) -> bool {
        !self.is_inherited() && self.shared.state.if_favoured(|state| verb(&mut state.nic)) == Some(true)
    }

    /// [`Nic::create_qp`]. The first queue pair starts the progress thread.
    pub fn create_qp(&self, pd: PdId, options: QpOptions) -> Result<QpId, Refusal> {
        self.lock_with_thread()?.create_qp(pd, options)
    }

    /// [`Nic::create_endpoint`], which starts the progress thread too.
    pub fn create_endpoint(&self, space: PortSpace, channel: Arc<CmChannel>) -> Result<CmId, Refusal> {
        self.lock_with_thread()?.create_endpoint(space, channel)
    }

    /// Locks the device for a call that makes a queue pair or an id, and starts the progress thread.
    pub fn lock_with_thread(&self) -> Result<Guard<'_>, Refusal> {
        let mut nic = self.lock()?;
        if self.thread.get().is_none() {
            let unseen = |error: &_| log!(Info, "`nicless stat` will not see this process: {error}");
            nic.0.window = stat::Window::open(&self.shared.reactor).inspect_err(unseen).ok();
            let shared = Arc::clone(&self.shared);
            let thread = signals::spawn_deaf("nicless", move || progress::run(&shared));
            let _ = self.thread.set(thread.map_err(|error| Refusal::system("start the progress thread", error))?);
        }
        Ok(nic)
    }

    /// Hands over up to `most` completions, and returns how many. If the queue is empty, the
    /// caller does the transport's work first. `take` runs under the device's lock.
    #[inline(always)]
    pub fn poll(&self, cq: CqId, most: usize, take: impl FnMut(Completion)) -> Result<usize, Refusal> {
        let Guard(mut state) = self.lock()?;
        // Yielding after the look would return an "empty" that is a time slice old. libfabric takes
        // its word, reads a disconnection next, and destroys the completions that came meanwhile.
        if state.owes_yield {
            state.owes_yield = false;
            drop(state);
            rustix::thread::sched_yield();
            Guard(state) = self.lock()?;
        }
        let mut worked = false;
        if !state.nic.has_completions(cq)? {
            worked = state.nic.progress(Caller::Poller);
            self.shared.attendance.polled(worked);
        }
        let taken = state.nic.take_completions(cq, most, take);
        let in_vain = if taken > 0 || worked { 0 } else { state.polls_in_vain.wrapping_add(1) };
        state.polls_in_vain = in_vain;
        let in_the_way = in_vain % POLLS_BETWEEN_CHECKS == POLLS_BETWEEN_CHECKS - 1
            && state.nic.shares_processor().unwrap_or(in_vain >= POLLS_BEFORE_YIELDING);
        state.owes_yield = taken == 0 && (in_the_way || self.shared.state.is_wanted());
        Ok(taken)
    }

    /// [`Nic::arm_cq`]. The program may now sleep, so traffic wakes the progress thread again.
    pub fn arm_cq(&self, cq: CqId, notify: Notify) -> Result<(), Refusal> {
        let mut nic = self.lock()?;
        nic.arm_cq(cq, notify)?;
        self.shared.attendance.may_sleep();
        nic.watch(true);
        if nic.progress(Caller::Thread) {
            self.shared.reactor.wake_by(Instant::now());
        }
        Ok(())
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            // The thread is the parent's, and the state may be half changed.
            std::mem::forget((thread, Arc::clone(&self.shared)));
        } else if let Some(thread) = thread {
            let state = self.shared.state.lock().map(|mut state| {
                state.closing = true;
                log_counters(&state.nic);
                state
            });
            self.shared.reactor.wake_by(Instant::now());
            drop(state);
            let _ = thread.join();
        }
    }
}

/// The locked device.
pub struct Guard<'a>(lock::Guard<'a, State>);

impl Deref for Guard<'_> {
    type Target = Nic;

    #[inline]
    fn deref(&self) -> &Nic {
        &self.0.nic
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Nic {
        &mut self.0.nic
    }
}
