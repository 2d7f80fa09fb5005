//! Attaching queue pairs to multicast groups. The GID alone names a group, so the LID is unused.

use nicless_core::{Gid, Nic, QpId};

use crate::argument::Ptr;
use crate::boundary::{Result, or_errno};
use crate::object::Handle;
use crate::qp::Qp;

fn change(call: &str, qp: &Handle<Qp>, gid: Ptr<[u8; 16]>, how: fn(&mut Nic, QpId, Gid) -> Result<()>) -> i32 {
    or_errno(call, || how(&mut *qp.get()?.adapter.lock()?, qp.get()?.id, Gid(*gid.get("gid")?)))
}

pub extern "C" fn attach(qp: Handle<Qp>, gid: Ptr<[u8; 16]>, _lid: u16) -> i32 {
    change("ibv_attach_mcast", &qp, gid, Nic::attach_multicast)
}

pub extern "C" fn detach(qp: Handle<Qp>, gid: Ptr<[u8; 16]>, _lid: u16) -> i32 {
    change("ibv_detach_mcast", &qp, gid, Nic::detach_multicast)
}
