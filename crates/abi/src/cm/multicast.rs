//! Joining and leaving multicast groups.

use std::ffi::c_void;

use libc::sockaddr;
use nicless_core::refuse;
use nicless_verbs_sys::*;

use super::id::{Id, IdHandle, eventual, immediate};
use super::socket_address;
use crate::argument::{Ptr, only_supported};
use crate::boundary::Result;
use crate::object::Object;

fn start_joining(id: &Object<Id>, group: Ptr<sockaddr>, send_only: bool, context: *mut c_void) -> Result<bool> {
    let (group, mut worker) = (socket_address::required("addr", group)?.ip(), id.connections()?);
    id.follow_qp_member(&mut worker)?;
    worker.join_multicast(id.id(), group, send_only, context.expose_provenance() as u64).map(|()| true)
}

pub extern "C-unwind" fn join(id: IdHandle, group: Ptr<sockaddr>, context: *mut c_void) -> i32 {
    eventual("rdma_join_multicast", &id, |id| start_joining(id, group, false, context))
}

pub extern "C-unwind" fn join_extended(id: IdHandle, attr: Ptr<rdma_cm_join_mc_attr_ex>, context: *mut c_void) -> i32 {
    const MEMBERS: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    eventual("rdma_join_multicast_ex", &id, |id| {
        let attr = attr.get("mc_join_attr")?;
        only_supported("comp_mask", attr.comp_mask, MEMBERS)?;
        if attr.comp_mask != MEMBERS {
            refuse!(Invalid, "comp_mask needs both RDMA_CM_JOIN_MC_ATTR_ADDRESS and RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS");
        }
        let send_only = match attr.join_flags {
            RDMA_MC_JOIN_FLAG_FULLMEMBER => false,
            RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER => true,
            other => refuse!(Invalid, "join_flags is {other}, which is not in enum rdma_cm_mc_join_flags"),
        };
        // SAFETY: the mask says that the member is in use.
        start_joining(id, unsafe { Ptr::from_member(attr.addr) }, send_only, context)
    })
}

pub extern "C" fn leave(id: IdHandle, group: Ptr<sockaddr>) -> i32 {
    immediate("rdma_leave_multicast", &id, |id| {
        id.connections()?.leave_multicast(id.id(), socket_address::required("addr", group)?.ip())
    })
}
