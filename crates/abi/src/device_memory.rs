//! Device memory, and regions in it.

use std::ffi::c_void;
use std::ptr;

use nicless_core::{DmId, refuse};
use nicless_host::memory::bytes::Sink;
use nicless_verbs_sys::*;

use crate::argument::{Ptr, only_known, slot4};
use crate::boundary::{Result, fast_or_errno, or_errno, or_null};
use crate::context::ContextHandle;
use crate::memory;
use crate::object::{Handle, Kind};
use crate::pd::Pd;

pub struct Dm {
    id: DmId,
}

impl Kind for Dm {
    type Base = ibv_dm;
    type Public = ibv_dm;
    const NAME: &str = "the device memory";
}

pub extern "C" fn allocate(context: ContextHandle, attr: Ptr<ibv_alloc_dm_attr>) -> *mut ibv_dm {
    or_null("ibv_alloc_dm", || {
        let (session, attr) = (context.session()?, attr.get("attr")?);
        only_known("comp_mask", attr.comp_mask, 0)?;
        // Only an atomic could tell how it is aligned, and a page is enough for that.
        if attr.log_align_req > session.adapter.profile().limits.max_dm_size.max(1).ilog2() {
            refuse!(BeyondLimit, "log_align_req is {}, which is beyond max_dm_size", attr.log_align_req);
        }
        session.create(|_| {
            let id = session.adapter.lock()?.allocate_device_memory(session.id, attr.length)?;
            let public = ibv_dm {
                context: context.raw(),
                memcpy_to_dm: slot4(copy_in),
                memcpy_from_dm: slot4(copy_out),
                comp_mask: IBV_DM_MASK_HANDLE,
                handle: id.index(),
            };
            Ok((public, Dm { id }))
        })
    })
}

pub extern "C" fn free(dm: Handle<Dm>) -> i32 {
    or_errno("ibv_free_dm", || dm.destroy(|dm| dm.adapter.lock()?.free_device_memory(dm.id)))
}

/// Runs `copy` on the device's bytes and the host's.
fn between(dm: &Handle<Dm>, offset: u64, host: Ptr<c_void>, length: usize, copy: fn(Sink<'_>, Sink<'_>)) -> Result<()> {
    let dm = dm.get()?;
    let control = dm.adapter.lock()?;
    let device = control.device_bytes(dm.id, offset, length)?;
    if length > 0 {
        // SAFETY: the caller's buffer has this length, and is written only by the call that fills it.
        copy(device, unsafe { Sink::from_raw(host.required("host_addr")?.raw().cast(), length) });
    }
    Ok(())
}

extern "C" fn copy_in(dm: Handle<Dm>, offset: u64, host: Ptr<c_void>, length: usize) -> i32 {
    fast_or_errno("ibv_memcpy_to_dm", || {
        between(&dm, offset, host, length, |device, host| _ = device.copy_unguarded_from(host.as_source()))
    })
}

extern "C" fn copy_out(host: Ptr<c_void>, dm: Handle<Dm>, offset: u64, length: usize) -> i32 {
    fast_or_errno("ibv_memcpy_from_dm", || {
        between(&dm, offset, host, length, |device, host| _ = host.copy_unguarded_from(device.as_source()))
    })
}

pub extern "C" fn register(pd: Handle<Pd>, dm: Handle<Dm>, offset: u64, length: usize, flags: u32) -> *mut ibv_mr {
    or_null("ibv_reg_dm_mr", || {
        memory::create_region(&pd, ptr::null_mut(), length, |domain| {
            let (id, access) = (domain.sibling(&dm)?.id, memory::access(flags)?);
            domain.adapter.lock()?.register_device_memory(domain.id, id, (offset, length), access)
        })
    })
}
