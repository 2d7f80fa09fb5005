//! An id's options, and enhanced connection establishment (ECE), of which the device has none.

use nicless_core::{CmState, PortSpace, Refusal, RefusalKind, refuse};
use nicless_verbs_sys::*;

use super::id::{IdHandle, immediate};
use crate::argument::Ptr;
use crate::boundary::Result;

fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    match value.try_into() {
        Ok(value) => Ok(value),
        Err(_) => refuse!(Invalid, "optlen is {}, but this option has {N} bytes", value.len()),
    }
}

pub extern "C" fn set(id: IdHandle, level: i32, name: i32, value: Ptr<u8>, length: usize) -> i32 {
    immediate("rdma_set_option", &id, |id| {
        let (value, ids) = (value.list("optval", length)?, id.ids()?);
        let (state, mut options) =
            id.connections()?.query_cm_id(id.id()).map(|cm_id| (cm_id.state(), cm_id.options()))?;
        let flag = || sized(value).map(|int| i32::from_ne_bytes(int) != 0);
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => [options.type_of_service] = sized(value)?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                options.reuse_address = flag()?;
                if state == CmState::Listening || state != CmState::Idle && !options.reuse_address {
                    refuse!(Invalid, "set RDMA_OPTION_ID_REUSEADDR before the id is bound");
                }
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                options.only_own_family = flag()?;
                if !matches!(state, CmState::Idle | CmState::Bound) {
                    refuse!(Invalid, "set RDMA_OPTION_ID_AFONLY before the id listens or resolves an address");
                }
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                options.ack_timeout = Some(u8::from_ne_bytes(sized(value)?));
                if id.space != PortSpace::Tcp {
                    refuse!(Invalid, "only an RDMA_PS_TCP id has an acknowledgement timeout");
                }
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
                refuse!(Unsupported, "the device has one path to each peer; use rdma_resolve_route")
            }
            _ => {
                let reason = format_args!("there is no option {name} at level {level}");
                return Err(Refusal::new(RefusalKind::System(libc::ENOSYS), reason));
            }
        }
        id.placement.on_each(&ids, |worker, id| worker.set_cm_options(id, options))
    })
}

fn exchange_ece(call: &str, id: &IdHandle, exchange: impl FnOnce() -> Result<()>) -> i32 {
    immediate(call, id, |id| {
        if !get!(id, qp).is_null() {
            refuse!(Invalid, "ECE is for an id whose queue pair the program drives itself");
        }
        exchange()
    })
}

/// No peer of ours negotiates ECE, so the options are checked and then dropped.
pub extern "C" fn set_local_ece(id: IdHandle, ece: Ptr<ibv_ece>) -> i32 {
    exchange_ece("rdma_set_local_ece", &id, || match ece.get("ece")? {
        ibv_ece { vendor_id: 1.., comp_mask: 0, .. } => Ok(()),
        _ => refuse!(Invalid, "ece needs a vendor_id, and a comp_mask of 0"),
    })
}

/// Zeros say that the peer has offered nothing.
pub extern "C" fn get_remote_ece(id: IdHandle, out: Ptr<ibv_ece>) -> i32 {
    exchange_ece("rdma_get_remote_ece", &id, || out.required("ece").map(|out| out.store(ibv_ece::default())))
}
