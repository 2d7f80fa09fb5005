//! An open device: its lock, and the calls that concern the progress thread.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nicless_core::{
    Caller, CmChannel, CmId, Completion, CqId, Nic, Notify, PdId, PortSpace, Profile, QpId, QpOptions, Refusal,
    RefusalKind, refuse,
};
use nicless_host::log;
use nicless_host::process::fork::Process;
use nicless_host::process::{exit, thread};
use nicless_host::report::diagnostics::{Diagnostics, Scope};
use nicless_host::wait::lock::{self, Lock};
use nicless_host::wait::reactor::Reactor;
use rustix::io::Errno;

use crate::aids::Aids;
use crate::attendance::Attendance;
use crate::link_watch::LinkWatch;
use crate::settings::Settings;
use crate::shared::{PANICKED, Shared, State};
use crate::{progress, registry, stat, transports};

/// How often a poller that finds nothing asks whether it is in its peer's way: about every 10 us.
const POLLS_BETWEEN_CHECKS: u32 = 256;
/// If the transport cannot tell, it assumes so after this many.
const POLLS_BEFORE_YIELDING: u32 = 4096;
/// A real-time poller's yield lets no lesser thread run, so after this many it sleeps for a moment.
/// The progress thread may need that, where both have only one processor.
const POLLS_BEFORE_SLEEPING: u32 = 1 << 16;
const MOMENT: Duration = Duration::from_micros(20);

/// One device in this process. All its contexts share it; it closes when the last is dropped.
pub struct Adapter {
    shared: Arc<Shared>,
    device: Profile,
    owner: Process,
    thread: OnceLock<JoinHandle<()>>,
    starting: Mutex<()>,
}

impl Adapter {
    /// The adapter for `settings`, which is opened unless this process has it open already. Its
    /// diagnostics and faults are its own, unless [`Settings::apply_to_process`] has come first.
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Refusal> {
        exit::at_end(registry::flush_all);
        let diagnostics = Some(settings.diagnostics()).filter(|&own| own != Diagnostics::of_process());
        let _scope = diagnostics.map(Diagnostics::enter);
        let new = Self::new(settings, diagnostics)?;
        loop {
            let adapter = registry::find_or_add(settings, &new);
            let (has_failed, has_link) = adapter.lock().map(|nic| (nic.has_failed(), nic.state.link.is_some()))?;
            if has_failed && !Arc::ptr_eq(&adapter, &new) {
                registry::forget(&adapter);
                continue;
            }
            // Even a context without a queue pair hears of its port.
            if has_link || adapter.shared.aids.has_timed_faults() {
                adapter.shared.aids.follow_clock(&mut *adapter.lock_with_thread()?, &adapter.shared.reactor);
            }
            return Ok(adapter);
        }
    }

    #[inline(never)]
    fn new(settings: &Settings, diagnostics: Option<Diagnostics>) -> Result<Arc<Self>, Refusal> {
        let reactor = Arc::new(Reactor::new().map_err(|error| Refusal::system("open the device", error))?);
        let (device, link) = LinkWatch::open(settings, &reactor)?;
        let aids = Aids::open(settings)?;
        let transport = transports::open(settings, aids.clone(), Arc::clone(&reactor));
        // Apart, so that the copies of the device's large state are not all on the stack at once.
        let nic = in_own_frame(|| Box::new(Nic::new(device.clone(), transport, Arc::new(nicless_core::Machine))));
        let shared = in_own_frame(|| {
            let state = State::new(*nic, link, Arc::clone(&reactor));
            let (state, attendance) = (Lock::new(state, |state| state.fail(PANICKED)), Attendance::default());
            Arc::new(Shared { state, reactor, attendance, aids, transport: settings.transport, diagnostics })
        });
        let owner = Process::current();
        Ok(Arc::new(Self { shared, device, owner, thread: OnceLock::new(), starting: Mutex::default() }))
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.shared
    }

    pub fn profile(&self) -> &Profile {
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
        let state = self.shared.state.lock().ok_or_else(reentered)?;
        Ok(Guard { state, _scope: self.shared.enter() })
    }

    /// Locks the worker that has the CM ids.
    pub fn connections(&self) -> Result<Guard<'_>, Refusal> {
        self.lock()
    }

    /// As [`Self::lock`], with the device brought up to date with its interface.
    pub fn lock_current(&self) -> Result<Guard<'_>, Refusal> {
        let mut nic = self.lock()?;
        nic.state.follow_link();
        Ok(nic)
    }

    /// Runs a verb's short way, if the device can be had at no cost, and returns whether that did it.
    #[inline(always)]
    pub fn try_quickly(&self, verb: impl FnOnce(&mut Nic) -> bool) -> bool {
        !self.is_inherited()
            && self.shared.diagnostics.is_none()
            && self.shared.state.if_biased(|state| verb(&mut state.nic)) == Some(true)
    }

    /// [`Nic::create_qp`]. The first queue pair starts the progress thread.
    pub fn create_qp(&self, pd: PdId, options: QpOptions) -> Result<QpId, Refusal> {
        self.lock_with_thread()?.create_qp(pd, options)
    }

    /// [`Nic::create_cm_id`], which starts the progress thread too.
    pub fn create_cm_id(&self, space: PortSpace, channel: Arc<CmChannel>) -> Result<CmId, Refusal> {
        self.lock_with_thread()?.create_cm_id(space, channel)
    }

    /// Locks the device for a call that makes a queue pair or an id, and starts the progress thread.
    pub fn lock_with_thread(&self) -> Result<Guard<'_>, Refusal> {
        if self.thread.get().is_none() && !self.is_inherited() {
            self.start_thread()?;
        }
        self.lock()
    }

    /// Without the device's lock, since starting a thread calls the program's allocator.
    #[cold]
    fn start_thread(&self) -> Result<(), Refusal> {
        let _starting = self.starting.lock().unwrap_or_else(PoisonError::into_inner);
        if self.thread.get().is_some() {
            return Ok(());
        }
        let shared = Arc::clone(&self.shared);
        let thread = thread::spawn_internal("nicless", move || progress::run(&shared)).map_err(|error| {
            let cure = "raise `ulimit -u` or `ulimit -v`";
            Refusal::new(RefusalKind::Exhausted, format_args!("cannot start the progress thread: {error}; {cure}"))
        })?;
        let _ = self.thread.set(thread);
        let mut nic = self.lock()?;
        let unseen = |error: &_| log!(Info, "`nicless stat` will not see this process: {error}");
        nic.state.window = stat::Window::open(&self.shared.reactor).inspect_err(unseen).ok();
        Ok(())
    }

    /// Hands over up to `most` completions, and returns how many. If the queue is empty, the
    /// caller does the transport's work first. `take` runs under the device's lock.
    #[inline(always)]
    pub fn poll(&self, cq: CqId, most: usize, take: impl FnMut(Completion)) -> Result<usize, Refusal> {
        let mut guard = self.lock()?;
        // Yielding after the look would return an "empty" that is a time slice old. libfabric takes
        // its word, reads a disconnection next, and destroys the completions that came meanwhile.
        if guard.state.owes_yield {
            guard.state.owes_yield = false;
            let has_polled_long = is_last_of(POLLS_BEFORE_SLEEPING, guard.state.polls_in_vain);
            drop(guard);
            give_way(has_polled_long);
            guard = self.lock()?;
        }
        let state = &mut *guard.state;
        let mut worked = false;
        if !state.nic.has_completions(cq)? {
            worked = state.nic.progress(Caller::Poller);
            self.shared.attendance.polled(worked);
        }
        let taken = state.nic.take_completions(cq, most, take);
        let in_vain = if taken > 0 || worked { 0 } else { state.polls_in_vain.wrapping_add(1) };
        state.polls_in_vain = in_vain;
        let in_the_way = is_last_of(POLLS_BETWEEN_CHECKS, in_vain)
            && (is_last_of(POLLS_BEFORE_SLEEPING, in_vain)
                || state.nic.shares_processor().unwrap_or(in_vain >= POLLS_BEFORE_YIELDING));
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

#[inline(always)]
fn is_last_of(period: u32, polls: u32) -> bool {
    polls % period == period - 1
}

#[inline(never)]
fn give_way(has_polled_long: bool) {
    if has_polled_long && thread::is_real_time() { thread::sleep(MOMENT) } else { rustix::thread::sched_yield() }
}

#[inline(never)]
fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cold]
fn reentered() -> Refusal {
    Refusal::new(
        RefusalKind::System(Errno::DEADLK.raw_os_error()),
        "this thread is already in a call on the device, which a signal handler or a callback has interrupted",
    )
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            // The thread is the parent's, and the state may be half changed.
            std::mem::forget((thread, Arc::clone(&self.shared)));
        } else if let Some(thread) = thread {
            let _scope = self.shared.enter();
            let state = self.shared.state.lock().map(|mut state| {
                state.closing = true;
                self.shared.sum_up(&state.nic);
                state
            });
            self.shared.reactor.wake_by(Instant::now());
            drop(state);
            let _ = thread.join();
        }
    }
}

/// The locked device.
pub struct Guard<'a> {
    state: lock::Guard<'a, State>,
    _scope: Option<Scope>,
}

impl Deref for Guard<'_> {
    type Target = Nic;

    #[inline]
    fn deref(&self) -> &Nic {
        &self.state.nic
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Nic {
        &mut self.state.nic
    }
}
