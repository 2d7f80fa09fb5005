//! Completion channels.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nicless_core::{CompletionChannel, refuse};
use nicless_host::wait::spin::Spin;
use nicless_verbs_sys::*;
use rustix::fs::{OFlags, fcntl_getfl};

use crate::argument::Ptr;
use crate::boundary::{Result, fast, or_errno, or_null, set_errno};
use crate::context::ContextHandle;
use crate::deferral::is_interrupted;
use crate::events;
use crate::object::{Handle, Kind, Object, from_cookie};

pub struct Channel {
    pub queue: Arc<CompletionChannel>,
    /// Of the one thread that may spin for an event.
    spin: Mutex<Spin>,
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

    /// Does the device's work for a moment before the caller sleeps, which saves two wake-ups if the event comes
    /// soon. Returns false if a signal has ended the wait.
    fn spin_for_event(&self) -> Result<bool> {
        let would_sleep = || fcntl_getfl(&*self.queue).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
        if self.queue.is_empty()
            && let Ok(mut spin) = self.spin.try_lock()
            && spin.is_worth_trying(Instant::now())
            && would_sleep()
        {
            self.adapter.spin_before_sleeping(&mut spin, || !self.queue.is_empty())?;
            return Ok(!(self.queue.is_empty() && is_interrupted()));
        }
        Ok(true)
    }
}

pub fn create_channel(context: ContextHandle) -> Result<*mut ibv_comp_channel> {
    context.session()?.create(|_| {
        let queue = nicless_devices::event_queue()?;
        let public = ibv_comp_channel { context: context.raw(), fd: queue.as_fd().as_raw_fd(), refcnt: 0 };
        Ok((public, Channel { queue, spin: Mutex::default() }))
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
        let channel = channel.get()?;
        channel.session()?;
        Ok(channel.spin_for_event()?.then_some(channel))
    });
    if matches!(channel, Ok(None)) {
        set_errno(libc::EINTR);
    }
    let Some((_, cookie)) = channel.ok().flatten().and_then(|channel| events::wait(&channel.queue)) else { return -1 };
    let cq = from_cookie::<ibv_cq>(cookie);
    cq_out.store(cq);
    // SAFETY: the queue is not freed before this event is acknowledged.
    context_out.store(unsafe { (*cq).cq_context });
    0
}
