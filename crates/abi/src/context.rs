//! Opening and closing a device, and the tables that the header's inline functions call through.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use nicless_verbs_sys::*;

use crate::argument::{Argument, null, slot1, slot2, slot3, slot4, slot5, unwinding_slot3};
use crate::boundary::{Result, or_minus_one, or_null};
use crate::device::Device;
use crate::object::Session;
use crate::{clock, cm, cq, cq_ex, device_memory, memory, parent_domain, post, qp, query, srq, xrc};

#[repr(C)]
struct Context {
    public: UnsafeCell<verbs_context>,
    device: &'static Device,
    /// A box. One that a fork has made stale is replaced, but never freed.
    session: AtomicPtr<Session>,
}

/// NULL, or a context that we opened and that the program has not closed.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct ContextHandle(*mut ibv_context);

// SAFETY: `ContextHandle` is transparent.
unsafe impl Argument for ContextHandle {
    type C = *mut ibv_context;
}

impl ContextHandle {
    pub fn open(device: &'static Device) -> Result<Self> {
        let session = Session::open(&device.settings)?;
        let mut public = tables();
        public.context.device = ptr::from_ref(device).cast_mut().cast();
        public.context.async_fd = session.events.as_fd().as_raw_fd();
        // There are no commands, but programs duplicate this descriptor to try ibv_import_device.
        public.context.cmd_fd = public.context.async_fd;
        public.context.num_comp_vectors = completion_vectors();
        let context =
            Context { public: UnsafeCell::new(public), device, session: AtomicPtr::new(Box::into_raw(session)) };
        Ok(Self(Box::into_raw(Box::new(context)).wrapping_byte_add(offset_of!(verbs_context, context)).cast()))
    }

    pub fn raw(self) -> *mut ibv_context {
        self.0
    }

    fn whole(self) -> Result<*mut Context> {
        if self.0.is_null() {
            return Err(null("the context"));
        }
        Ok(self.0.wrapping_byte_sub(offset_of!(verbs_context, context)).cast())
    }

    /// This process's session, which a forked child opens on first use.
    pub fn session(&self) -> Result<&Session> {
        // SAFETY: the type's promise, and every session that a context has had outlives it.
        let (context, known) = unsafe {
            let context = &*self.whole()?;
            (context, &*context.session.load(Ordering::Acquire))
        };
        if !known.adapter.is_inherited() {
            return Ok(known);
        }
        let fresh = Session::open(&context.device.settings)?;
        let fd = fresh.events.as_fd().as_raw_fd();
        let (stale, fresh) = (ptr::from_ref(known).cast_mut(), Box::into_raw(fresh));
        // SAFETY: only the thread that wins writes the context; one that loses still owns its box.
        // Reading a descriptor's flags is harmless, whatever its number has come to mean.
        unsafe {
            if context.session.compare_exchange(stale, fresh, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                let flags = libc::fcntl(ptr::replace(&raw mut (*self.0).async_fd, fd), libc::F_GETFL);
                libc::fcntl(fd, libc::F_SETFL, flags.max(0) & libc::O_NONBLOCK);
                (*self.0).cmd_fd = fd;
            } else {
                Box::from_raw(fresh).close()?;
            }
        }
        self.session()
    }
}

/// A NULL slot makes the header's inline function fail with EOPNOTSUPP.
fn tables() -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: slot2(query::device),
        _compat_query_port: slot3(query::port_compatible),
        alloc_mw: slot2(memory::alloc_window),
        bind_mw: slot3(post::bind_window),
        dealloc_mw: slot1(memory::dealloc_window),
        poll_cq: unwinding_slot3(cq::poll),
        req_notify_cq: slot2(cq::request_notification),
        post_srq_recv: unwinding_slot3(post::shared_receive),
        post_send: unwinding_slot3(post::send),
        post_recv: unwinding_slot3(post::receive),
        ..Default::default()
    };
    verbs_context {
        query_port: slot4(query::port),
        query_device_ex: slot4(query::device_extended),
        create_cq_ex: slot2(cq_ex::create),
        create_qp_ex: slot2(qp::create_extended),
        create_srq_ex: slot2(srq::create_extended),
        open_xrcd: slot2(xrc::open),
        close_xrcd: slot1(xrc::close),
        get_srq_num: slot2(srq::number),
        open_qp: slot2(qp::open),
        advise_mr: slot5(memory::advise),
        alloc_dm: slot2(device_memory::allocate),
        free_dm: slot1(device_memory::free),
        reg_dm_mr: slot5(device_memory::register),
        alloc_td: slot2(parent_domain::alloc_td),
        dealloc_td: slot1(parent_domain::dealloc_td),
        alloc_parent_domain: slot2(parent_domain::allocate),
        query_rt_values: slot2(clock::query),
        sz: size_of::<verbs_context>(),
        // All ones says that the `verbs_context` is there.
        context: ibv_context { ops, abi_compat: ptr::without_provenance_mut(usize::MAX), ..Default::default() },
        ..Default::default()
    }
}

/// One for each processor, as the kernel's software devices have. All are served alike.
pub fn completion_vectors() -> i32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as i32
}

pub extern "C" fn open(device: Option<&'static Device>) -> *mut ibv_context {
    or_null("ibv_open_device", || Ok(ContextHandle::open(device.ok_or_else(|| null("the device"))?)?.raw()))
}

pub extern "C" fn close(context: ContextHandle) -> i32 {
    or_minus_one("ibv_close_device", || {
        if cm::manager::shares(context.raw()) {
            return Ok(());
        }
        // SAFETY: `open` made both boxes, and the program gives the context up.
        unsafe { Box::from_raw(Box::from_raw(context.whole()?).session.into_inner()) }.close()
    })
}
