//! The process's one connection manager: a context and a protection domain on each device, and the
//! way from the devices' CM ids to the program's.

use std::collections::HashMap;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nicless_core::{CmId, Worker};
use nicless_devices::{Adapter, Guard};
use nicless_verbs_sys::*;

use crate::argument::Ptr;
use crate::boundary::{Result, control, or_null};
use crate::context::ContextHandle;
use crate::device::{Device, list_in_malloc};
use crate::events::{Changes, QUIET_WAIT, explain_wait};
use crate::object::Session;
use crate::open::tables;
use crate::pd;

/// NULL, or a leaked box. A forked child replaces its parent's.
static CURRENT: AtomicPtr<Manager> = AtomicPtr::new(ptr::null_mut());

/// A CM id of one of [`Manager::devices`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub device: usize,
    pub id: CmId,
}

/// The program's id for each key, which is alive while it is here.
///
/// Whoever holds this may take one adapter's lock, and not the other way round. Events leave their
/// channel only under it, so an id cannot go between its event being taken and being counted.
pub type Ids<'a> = MutexGuard<'a, HashMap<Key, *mut rdma_cm_id>>;

/// What all ids on one device share.
pub struct OpenDevice {
    pub context: ContextHandle,
    pub default_pd: *mut ibv_pd,
    pub adapter: Arc<Adapter>,
    device: &'static Device,
}

/// Lasts until exit, since programs keep `id->verbs` and `id->pd` beyond their ids.
pub struct Manager {
    /// Never empty.
    pub devices: Vec<OpenDevice>,
    ids: Mutex<HashMap<Key, *mut rdma_cm_id>>,
    acknowledged: Changes,
}

fn latest() -> Option<&'static Manager> {
    // SAFETY: see `CURRENT`.
    unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
}

/// Closes the shared contexts, unless the program has left objects in them. No verb may follow.
pub fn release() {
    let is_idle = |open: &OpenDevice| open.context.session().is_ok_and(|session| session.object_count() == 1);
    if latest().is_some_and(|manager| !manager.is_inherited() && manager.devices.iter().all(is_idle)) {
        // SAFETY: it is the box that `Manager::get` made, and no id, channel or other thread is left to use it.
        let manager = unsafe { Box::from_raw(CURRENT.swap(ptr::null_mut(), Ordering::AcqRel)) };
        manager.devices.iter().for_each(|open| _ = control("ibv_close_device", || open.context.close()));
    }
}

impl OpenDevice {
    fn new(device: &'static Device, context: ContextHandle) -> Result<Self> {
        let (adapter, default_pd) = (Arc::clone(&context.session()?.adapter), pd::create(context, true)?);
        Ok(Self { context, default_pd, adapter, device })
    }
}

impl Manager {
    pub fn get() -> Result<&'static Self> {
        let known = latest();
        if let Some(manager) = known.filter(|manager| !manager.is_inherited()) {
            return Ok(manager);
        }
        let mut opened = Vec::new();
        let open = |device: &'static Device| {
            // A child may hold its parent's `id->verbs`, and expects its own ids to name the same.
            let parents = known.and_then(|parent| parent.devices.iter().find(|open| ptr::eq(open.device, device)));
            let context = match parents {
                Some(parents) => parents.context,
                None => ContextHandle::open(device, tables, true).inspect(|&context| opened.push(context))?,
            };
            OpenDevice::new(device, context)
        };
        let devices = Device::selected()?.into_iter().map(open).collect::<Result<_>>();
        let close_opened = || opened.iter().for_each(|&context| _ = context.close());
        let (devices, ids, acknowledged) =
            (devices.inspect_err(|_| close_opened())?, Mutex::default(), Changes::default());
        let fresh = Box::into_raw(Box::new(Self { devices, ids, acknowledged }));
        let known = known.map_or(ptr::null(), ptr::from_ref).cast_mut();
        if CURRENT.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread came first, so nobody else has seen this box.
            drop(unsafe { Box::from_raw(fresh) });
            close_opened();
        }
        Self::get()
    }

    pub fn is_inherited(&self) -> bool {
        self.devices[0].adapter.is_inherited()
    }

    /// Owns the structures of all ids and channels, whichever device they are on.
    pub fn session(&self) -> Result<&Session> {
        self.devices[0].context.session()
    }

    /// Locks the device that has `key`.
    pub fn connections(&self, key: Key) -> Result<Guard<'_, Worker>> {
        self.devices[key.device].adapter.connections()
    }

    pub fn destroy(&self, key: Key) -> Result<()> {
        self.connections(key)?.destroy_cm_id(key.id)
    }

    /// The `items` whose `device` has neither failed nor gone. If there is none, the first stays, to give the reason.
    pub fn working<T: Copy>(&self, mut items: Vec<T>, device: impl Fn(&T) -> usize) -> Vec<T> {
        let first = items[0];
        if items.len() > 1 {
            let adapter = |item: &T| &self.devices[device(item)].adapter;
            items.retain(|item| adapter(item).connections().is_ok_and(|worker| worker.verbs().check_present().is_ok()));
        }
        if items.is_empty() { vec![first] } else { items }
    }

    pub fn ids(&self) -> Ids<'_> {
        self.ids.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts one of an id's `unacknowledged` events as acknowledged. The id may then go at once.
    pub fn acknowledge(&self, unacknowledged: &AtomicU32) {
        let ids = self.ids();
        unacknowledged.fetch_sub(1, Ordering::Relaxed);
        drop(ids);
        self.acknowledged.notify_all();
    }

    /// Holds `call` back while another thread may still handle one of an id's `unacknowledged` events.
    /// The caller holds no lock, and gets the ids with none of those owed.
    pub fn wait_for_acknowledgements(&self, call: &str, unacknowledged: &AtomicU32) -> Result<Ids<'_>> {
        let owed = || unacknowledged.load(Ordering::Relaxed);
        let settled = || Some(self.ids()).filter(|_| owed() == 0);
        if let Some(ids) = self.acknowledged.wait_for(Some(QUIET_WAIT), settled) {
            return Ok(ids);
        }
        explain_wait(call, format_args!("rdma_ack_cm_event on {} events", owed()))?;
        Ok(self.acknowledged.wait_for(None, settled).expect("a wait without a limit ends only in success"))
    }
}

pub extern "C" fn list_devices(length: Ptr<i32>) -> *mut *mut ibv_context {
    length.store(0);
    or_null("rdma_get_devices", || {
        list_in_malloc(&Manager::get()?.devices.iter().map(|open| open.context.raw()).collect::<Vec<_>>(), length)
    })
}
