//! What the ids of one process share: a context, a protection domain, and the way from the core's
//! ids to the program's.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nicless_core::CmId;
use nicless_devices::Adapter;

use nicless_verbs_sys::*;

use crate::argument::Ptr;
use crate::boundary::{Result, or_null};
use crate::context::{self, ContextHandle};
use crate::device::Device;
use crate::events::{Changes, QUIET_WAIT, explain_wait};
use crate::memory;
use crate::object::Session;

/// NULL, or a leaked box. A forked child replaces its parent's.
static CURRENT: AtomicPtr<Manager> = AtomicPtr::new(ptr::null_mut());

pub struct Entry {
    /// Alive while the entry is.
    pub id: *mut rdma_cm_id,
    /// Events that the program holds. A connect request counts for its listener.
    pub unacknowledged: u32,
}

/// Whoever holds this may take the adapter's lock, and not the other way round. Events leave their
/// channel only under it, so an id cannot go between its event being taken and being counted.
pub type Ids<'a> = MutexGuard<'a, HashMap<CmId, Entry>>;

/// Lasts until exit, since programs keep `id->verbs` and `id->pd` beyond their ids.
pub struct Manager {
    pub context: ContextHandle,
    pub default_pd: *mut ibv_pd,
    pub adapter: Arc<Adapter>,
    device: &'static Device,
    ids: Mutex<HashMap<CmId, Entry>>,
    acknowledged: Changes,
}

fn latest() -> Option<&'static Manager> {
    // SAFETY: see `CURRENT`.
    unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
}

/// Whether a context or protection domain is one that all ids share, which no program may free.
pub fn shares<T>(object: *mut T) -> bool {
    latest().is_some_and(|manager| [manager.context.raw().addr(), manager.default_pd.addr()].contains(&object.addr()))
}

/// Closes the shared context, unless the program has left objects in it. No verb may follow.
pub fn release() {
    let is_idle = |manager: &&Manager| {
        !manager.adapter.is_inherited() && manager.session().is_ok_and(|session| session.object_count() == 1)
    };
    if let Some(context) = latest().filter(is_idle).map(|manager| manager.context) {
        // SAFETY: it is the box that `Manager::get` made, and no id, channel or other thread is left to use it.
        let manager = unsafe { Box::from_raw(CURRENT.swap(ptr::null_mut(), Ordering::AcqRel)) };
        context::close(context);
        drop(manager);
    }
}

impl Manager {
    pub fn get() -> Result<&'static Self> {
        let known = latest();
        if let Some(manager) = known.filter(|manager| !manager.adapter.is_inherited()) {
            return Ok(manager);
        }
        let device = Device::selected()?;
        // A child may hold its parent's `id->verbs`, and expects its own ids to name the same.
        let inherited = known.filter(|parent| ptr::eq(parent.device, device)).map(|parent| parent.context);
        let context = inherited.map_or_else(|| ContextHandle::open(device), Ok)?;
        let (adapter, default_pd) = (Arc::clone(&context.session()?.adapter), memory::create_lasting_pd(context)?);
        let (ids, acknowledged) = Default::default();
        let fresh = Box::into_raw(Box::new(Self { context, default_pd, adapter, device, ids, acknowledged }));
        let known = known.map_or(ptr::null(), ptr::from_ref).cast_mut();
        if CURRENT.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread came first, so nobody else has seen this box.
            drop(unsafe { Box::from_raw(fresh) });
            if inherited.is_none() {
                context::close(context);
            }
        }
        Self::get()
    }

    pub fn session(&self) -> Result<&Session> {
        self.context.session()
    }

    pub fn ids(&self) -> Ids<'_> {
        self.ids.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn acknowledge(&self, id: CmId) {
        if let Some(entry) = self.ids().get_mut(&id) {
            entry.unacknowledged -= 1;
        }
        self.acknowledged.notify_all();
    }

    /// Holds `call` back while another thread may still handle an event of the id.
    /// The caller holds no lock, and gets the ids with none of this one's events owed.
    pub fn wait_for_acknowledgements(&self, call: &str, id: CmId) -> Result<Ids<'_>> {
        let owed = |ids: &Ids<'_>| ids.get(&id).map_or(0, |entry| entry.unacknowledged);
        let settled = || Some(self.ids()).filter(|ids| owed(ids) == 0);
        if let Some(ids) = self.acknowledged.wait_for(Some(QUIET_WAIT), settled) {
            return Ok(ids);
        }
        let count = owed(&self.ids());
        explain_wait(call, format_args!("rdma_ack_cm_event on {count} events"))?;
        Ok(self.acknowledged.wait_for(None, settled).expect("a wait without a limit ends only in success"))
    }
}

/// The shared context, and the closing NULL.
type List = [*mut ibv_context; 2];

pub extern "C" fn list_devices(length: Ptr<i32>) -> *mut List {
    length.store(0);
    or_null("rdma_get_devices", || {
        let context = Manager::get()?.context.raw();
        length.store(1);
        crate::allocator::visible::in_malloc([context, ptr::null_mut()])
    })
}
