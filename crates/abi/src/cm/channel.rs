//! Event channels, and waiting on them.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use nicless_core::CmChannel;
use nicless_verbs_sys::*;

use super::event;
use super::id::IdHandle;
use super::manager::Manager;
use crate::argument::Ptr;
use crate::boundary::{Result, control, or_errno, or_null};
use crate::events::wait_for_token;
use crate::object::{Handle, Kind};

pub struct EventChannel {
    pub queue: Arc<CmChannel>,
    pub manager: &'static Manager,
}

impl Kind for EventChannel {
    type Base = rdma_event_channel;
    type Public = rdma_event_channel;
    const NAME: &str = "the event channel";
}

pub type ChannelHandle = Handle<EventChannel>;

thread_local! {
    /// Programs destroy a channel under a thread that waits on it, which on Linux sleeps on. So
    /// the waiter holds the queue: here, where a cancelled thread lets go of it too.
    static AWAITED: Cell<Option<Arc<CmChannel>>> = const { Cell::new(None) };
}

pub fn open(manager: &'static Manager, queue: Arc<CmChannel>) -> Result<*mut rdma_event_channel> {
    manager
        .session()?
        .create(|_| Ok((rdma_event_channel { fd: queue.as_fd().as_raw_fd() }, EventChannel { queue, manager })))
}

pub extern "C" fn create() -> *mut rdma_event_channel {
    or_null("rdma_create_event_channel", || open(Manager::get()?, nicless_devices::event_queue()?))
}

/// As on Linux, the ids that are still on the channel lose their ports and connections.
pub extern "C" fn destroy(channel: ChannelHandle) {
    let public = channel.raw();
    or_errno("rdma_destroy_event_channel", || {
        channel.destroy(|channel| {
            let ids = channel.manager.ids();
            for &id in ids.values() {
                // SAFETY: the ids there are alive.
                let handle = unsafe { IdHandle::from_member(id) };
                if handle.get()?.leave_channel(public) {
                    let _ = handle.get()?.placement.destroy(&ids);
                }
            }
            Ok(())
        })
    });
}

/// Takes the next event, or leaves the reason in `errno`. A thread may be cancelled here, with the
/// consequences for its callers that [`wait_for_token`] describes.
pub fn next_event(call: &str, channel: &ChannelHandle) -> Option<*mut rdma_cm_event> {
    let (queue, manager) = control(call, || {
        let channel = channel.get()?;
        channel.session()?;
        let _ = AWAITED.try_with(|awaited| awaited.set(Some(Arc::clone(&channel.queue))));
        Ok((Arc::as_ptr(&channel.queue), channel.manager))
    })
    .ok()?;
    // SAFETY: `AWAITED` keeps the queue; in a thread that is exiting, the program's promise does.
    let queue = unsafe { &*queue };
    let mut taken = Ok(None);
    while taken == Ok(None) && wait_for_token(queue) {
        taken = control(call, || event::take(manager, queue));
    }
    let _ = AWAITED.try_with(Cell::take);
    taken.ok().flatten()
}

pub extern "C-unwind" fn get_event(channel: ChannelHandle, out: Ptr<*mut rdma_cm_event>) -> i32 {
    const CALL: &str = "rdma_get_cm_event";
    let Some(event) = control(CALL, || out.required("event")).ok().and_then(|_| next_event(CALL, &channel)) else {
        return -1;
    };
    out.store(event);
    0
}
