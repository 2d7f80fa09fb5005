//! Completion channels.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use nicless_core::{CompletionChannel, refuse};
use nicless_verbs_sys::*;

use crate::argument::Ptr;
use crate::boundary::{Result, fast, or_errno, or_null};
use crate::context::ContextHandle;
use crate::events;
use crate::object::{Handle, Kind, Object, from_cookie};

pub struct Channel {
    pub queue: Arc<CompletionChannel>,
}

impl Kind for Channel {
    type Base = ibv_comp_channel;
    type Public = ibv_comp_channel;
    const NAME: &str = "the completion channel";
}

impl Object<Channel> {
    /// How many completion queues report here.
    pub fn users(&self) -> &AtomicI32 {
        // SAFETY: the member lives as long as `self`, and only this function leads to it.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.public()).refcnt) }
    }
}

pub fn create_channel(context: ContextHandle) -> Result<*mut ibv_comp_channel> {
    context.session()?.create(|_| {
        let queue = nicless_devices::event_queue()?;
        Ok((ibv_comp_channel { context: context.raw(), fd: queue.as_fd().as_raw_fd(), refcnt: 0 }, Channel { queue }))
    })
}

pub extern "C" fn create(context: ContextHandle) -> *mut ibv_comp_channel {
    or_null("ibv_create_comp_channel", || create_channel(context))
}

pub extern "C" fn destroy(channel: Handle<Channel>) -> i32 {
    or_errno("ibv_destroy_comp_channel", || {
        channel.destroy(|channel| match channel.users().load(Ordering::Acquire) {
            0 => Ok(()),
            users => refuse!(Busy, "{users} completion queues still use the channel; destroy them first"),
        })
    })
}

pub extern "C-unwind" fn get_event(
    channel: Handle<Channel>,
    cq_out: Ptr<*mut ibv_cq>,
    context_out: Ptr<*mut c_void>,
) -> i32 {
    let channel = fast("ibv_get_cq_event", || {
        cq_out.required("cq")?;
        channel.get()?.session()?;
        channel.get()
    });
    let Some((_, cookie)) = channel.ok().and_then(|channel| events::wait(&channel.queue)) else { return -1 };
    let cq = from_cookie::<ibv_cq>(cookie);
    cq_out.store(cq);
    // SAFETY: the queue is not freed before this event is acknowledged.
    context_out.store(unsafe { (*cq).cq_context });
    0
}
