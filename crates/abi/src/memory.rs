//! Protection domains, memory regions and memory windows.

use std::ffi::c_void;

use nicless_core::{Access, MrId, MwId, PdId, Registration, WindowKind, refuse};
use nicless_verbs_sys::*;

use crate::argument::{Ptr, only_supported};
use crate::boundary::{Result, or_errno, or_null};
use crate::context::ContextHandle;
use crate::object::{Handle, Kind};

pub struct Pd {
    pub id: PdId,
    pub context: *mut ibv_context,
}

impl Kind for Pd {
    type Base = ibv_pd;
    type Public = ibv_pd;
    const NAME: &str = "the protection domain";
}

pub struct Mr {
    pub id: MrId,
}

impl Kind for Mr {
    type Base = ibv_mr;
    type Public = ibv_mr;
    const NAME: &str = "the memory region";
}

pub struct Mw {
    pub id: MwId,
    pub kind: WindowKind,
}

impl Kind for Mw {
    type Base = ibv_mw;
    type Public = ibv_mw;
    const NAME: &str = "the memory window";
}

pub fn create_pd(context: ContextHandle) -> Result<*mut ibv_pd> {
    let (session, context) = (context.session()?, context.raw());
    session.create(|_| {
        let id = session.adapter.lock()?.allocate_pd(session.id)?;
        Ok((ibv_pd { context, handle: id.index() }, Pd { id, context }))
    })
}

pub extern "C" fn alloc_pd(context: ContextHandle) -> *mut ibv_pd {
    or_null("ibv_alloc_pd", || create_pd(context))
}

pub extern "C" fn dealloc_pd(pd: Handle<Pd>) -> i32 {
    if crate::cm::manager::shares(pd.raw()) {
        return 0;
    }
    or_errno("ibv_dealloc_pd", || pd.destroy(|pd| pd.adapter.lock()?.free_pd(pd.id)))
}

pub fn access(flags: u32) -> Result<Access> {
    const LACKED: u32 = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT;
    // These are hints, which a device is free to ignore.
    let flags = flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB);
    let Some(access) = Access::from_bits(flags & !LACKED) else {
        refuse!(Invalid, "access {flags:#x} has bits that are not in enum ibv_access_flags");
    };
    only_supported("access", flags, !LACKED)?;
    Ok(access)
}

fn create_region(pd: &Handle<Pd>, addr: *mut c_void, length: usize, iova: u64, flags: u32) -> Result<*mut ibv_mr> {
    let domain = pd.get()?;
    domain.session()?.create(|_| {
        // SAFETY: the memory is the C program's, which must keep it mapped while it is registered.
        let registration = unsafe { Registration::new(addr.cast(), length, iova, access(flags)?) }?;
        let (id, key) = domain.adapter.lock()?.register(domain.id, registration)?;
        let public =
            ibv_mr { context: domain.context, pd: pd.raw(), addr, length, handle: id.index(), lkey: key, rkey: key };
        Ok((public, Mr { id }))
    })
}

pub extern "C" fn register(pd: Handle<Pd>, addr: *mut c_void, length: usize, flags: u32) -> *mut ibv_mr {
    register_at(pd, addr, length, addr.addr() as u64, flags)
}

pub extern "C" fn register_at(pd: Handle<Pd>, addr: *mut c_void, length: usize, iova: u64, flags: u32) -> *mut ibv_mr {
    or_null("ibv_reg_mr", || create_region(&pd, addr, length, iova, flags))
}

pub extern "C" fn register_extended(pd: Handle<Pd>, attr: Ptr<ibv_mr_init_attr>) -> *mut ibv_mr {
    or_null("ibv_reg_mr_ex", || {
        let attr = attr.get("mr_init_attr")?;
        only_supported("comp_mask", attr.comp_mask, IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA)?;
        if attr.comp_mask & IBV_REG_MR_MASK_ADDR == 0 {
            refuse!(Invalid, "comp_mask lacks IBV_REG_MR_MASK_ADDR");
        }
        let iova = if attr.comp_mask & IBV_REG_MR_MASK_IOVA == 0 { attr.addr.addr() as u64 } else { attr.iova };
        create_region(&pd, attr.addr, attr.length, iova, attr.access)
    })
}

pub extern "C" fn deregister(mr: Handle<Mr>) -> i32 {
    or_errno("ibv_dereg_mr", || mr.destroy(|mr| mr.adapter.lock()?.deregister(mr.id)))
}

pub extern "C" fn alloc_window(pd: Handle<Pd>, mw_type: u32) -> *mut ibv_mw {
    or_null("ibv_alloc_mw", || {
        let kind = match mw_type {
            IBV_MW_TYPE_1 => WindowKind::Type1,
            IBV_MW_TYPE_2 => WindowKind::Type2,
            _ => refuse!(Invalid, "the type is {mw_type}, but windows are of type 1 or 2"),
        };
        let domain = pd.get()?;
        domain.session()?.create(|_| {
            let (id, rkey) = domain.adapter.lock()?.allocate_window(domain.id, kind)?;
            Ok((ibv_mw { context: domain.context, pd: pd.raw(), rkey, handle: id.index(), mw_type }, Mw { id, kind }))
        })
    })
}

pub extern "C" fn dealloc_window(mw: Handle<Mw>) -> i32 {
    or_errno("ibv_dealloc_mw", || mw.destroy(|mw| mw.adapter.lock()?.free_window(mw.id)))
}

/// We reach memory by its virtual addresses, so a fork needs no preparation.
pub extern "C" fn prepare_fork() -> i32 {
    0
}

pub extern "C" fn fork_status() -> u32 {
    IBV_FORK_UNNEEDED
}
