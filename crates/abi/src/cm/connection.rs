//! Connecting, accepting, rejecting and disconnecting.

use nicless_core::{CmState, ConnectOptions, PortSpace, QpState, Qpn, Worker, refuse};
use nicless_verbs_sys::*;

use super::id::{Id, IdHandle, eventual, immediate};
use crate::argument::Ptr;
use crate::boundary::Result;
use crate::object::Object;
use crate::qp_attributes;

fn private_data(data: Ptr<u8>, length: u8) -> Vec<u8> {
    // librdmacm takes NULL for no data, whatever the length.
    data.list("private_data", length.into()).unwrap_or_default().to_vec()
}

fn options(param: Option<&rdma_conn_param>) -> ConnectOptions {
    const FOR_EVER: u8 = 7;
    let usual = ConnectOptions { readies_with_event: true, ..ConnectOptions::default() };
    let Some(param) = param else {
        return ConnectOptions { retry_count: FOR_EVER, rnr_retry: FOR_EVER, ..usual };
    };
    // SAFETY: the member comes with its length.
    let data = unsafe { Ptr::from_member(param.private_data.cast_mut().cast()) };
    ConnectOptions {
        private_data: private_data(data, param.private_data_len),
        responder_depth: Some(param.responder_resources).filter(|&depth| depth != RDMA_MAX_RESP_RES),
        requester_depth: Some(param.initiator_depth).filter(|&depth| depth != RDMA_MAX_INIT_DEPTH),
        flow_control: param.flow_control != 0,
        retry_count: param.retry_count,
        rnr_retry: param.rnr_retry_count,
        qp: Qpn::new(param.qp_num),
        has_srq: param.srq != 0,
        ..usual
    }
}

/// Takes a step of the handshake. Its event may be taken as soon as the adapter's lock is free.
fn shake_hands(id: &Object<Id>, step: impl FnOnce(&mut Worker) -> Result<()>) -> Result<()> {
    let mut worker = id.connections()?;
    id.follow_qp_member(&mut worker)?;
    step(&mut worker)?;
    id.show_qp_state(&worker);
    Ok(())
}

pub extern "C-unwind" fn connect(id: IdHandle, param: Option<&rdma_conn_param>) -> i32 {
    eventual("rdma_connect", &id, |id| shake_hands(id, |worker| worker.connect(id.id(), options(param))).map(|()| true))
}

pub extern "C-unwind" fn accept(id: IdHandle, param: Option<&rdma_conn_param>) -> i32 {
    eventual("rdma_accept", &id, |id| {
        // Before `rdma_establish` existed, this was how to answer a connect response.
        if id.connections()?.query_cm_id(id.id())?.state() == CmState::Responded {
            return id.connections()?.establish(id.id()).map(|()| false);
        }
        let is_connection = id.space == PortSpace::Tcp;
        shake_hands(id, |worker| worker.accept(id.id(), options(param))).map(|()| is_connection)
    })
}

pub extern "C" fn establish(id: IdHandle) -> i32 {
    immediate("rdma_establish", &id, |id| {
        if !get!(id, qp).is_null() {
            refuse!(Invalid, "the id has a queue pair, so its connection is established without this call");
        }
        id.connections()?.establish(id.id())
    })
}

/// Also `rdma_reject_ece`: no peer of ours has offered options to object to.
pub extern "C" fn reject(id: IdHandle, data: Ptr<u8>, length: u8) -> i32 {
    immediate("rdma_reject", &id, |id| id.connections()?.reject(id.id(), private_data(data, length)))
}

pub extern "C" fn notify(id: IdHandle, event: u32) -> i32 {
    immediate("rdma_notify", &id, |id| {
        if event != IBV_EVENT_COMM_EST {
            refuse!(Invalid, "event is {event}, but only IBV_EVENT_COMM_EST concerns the connection manager");
        }
        id.connections()?.assume_established(id.id())
    })
}

pub extern "C-unwind" fn disconnect(id: IdHandle) -> i32 {
    eventual("rdma_disconnect", &id, |id| {
        let mut worker = id.connections()?;
        let state = worker.query_cm_id(id.id())?.state();
        let was_open = matches!(state, CmState::Accepted | CmState::Established | CmState::Disconnecting);
        worker.disconnect(id.id())?;
        id.show_qp_state(&worker);
        // If the peer came first, the one event is either waiting or has been taken.
        Ok(was_open || id.is_synchronous() && !id.channel().get()?.queue.is_empty())
    })
}

pub extern "C" fn qp_attributes(id: IdHandle, attr: Ptr<ibv_qp_attr>, mask_out: Ptr<u32>) -> i32 {
    immediate("rdma_init_qp_attr", &id, |id| {
        let state = qp_attributes::decode("qp_state", attr.get("qp_attr")?.qp_state, QpState::from_code)?;
        id.context()?;
        let (attributes, mask) = id.connections()?.qp_attributes_for(id.id(), state)?;
        mask_out.required("qp_attr_mask")?.store(mask.bits());
        attr.store(qp_attributes::settable_to_c(&attributes));
        Ok(())
    })
}
