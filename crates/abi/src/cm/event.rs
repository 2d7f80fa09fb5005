//! Events as the program gets them, and their acknowledgement.

use std::ptr;
use std::sync::atomic::Ordering;

use nicless_core::{CmChannel, CmEvent, CmEventKind, PortSpace};
use nicless_verbs_sys::*;

use super::id::{self, Id, IdHandle};
use super::manager::{Ids, Key, Manager};
use super::placement::Placement;
use crate::argument::null;
use crate::boundary::{Result, or_minus_one};
use crate::object::{Object, from_cookie};
use crate::{address, multicast};

#[repr(C)]
pub struct Event {
    public: rdma_cm_event,
    private_data: [u8; u8::MAX as usize],
    manager: &'static Manager,
    /// The id that cannot go before this is acknowledged.
    holder: IdHandle,
}

fn parameters(reported: &CmEvent, space: PortSpace, private_data: &[u8]) -> rdma_event_param {
    let (params, private_data_len) = (&reported.params, private_data.len() as u8);
    let private_data = match reported.kind {
        CmEventKind::MulticastJoin | CmEventKind::MulticastError => from_cookie(reported.cookie),
        _ if private_data.is_empty() => ptr::null(),
        _ => private_data.as_ptr().cast(),
    };
    let mut param = rdma_event_param::default();
    match space {
        PortSpace::Tcp => {
            param.conn = rdma_conn_param {
                private_data,
                private_data_len,
                responder_resources: params.requester_depth,
                initiator_depth: params.responder_depth,
                flow_control: params.flow_control.into(),
                retry_count: params.retry_count,
                rnr_retry_count: params.rnr_retry,
                srq: params.has_srq.into(),
                qp_num: params.qp.get(),
            };
        }
        PortSpace::Udp => {
            let (ah_attr, qp_num, qkey) =
                reported.address.map(|to| (address::to_c(&to), params.qp.get(), params.qkey)).unwrap_or_default();
            param.ud = rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
        }
    }
    param
}

/// Makes the program's id for a request that has come to `listener`.
fn register_request(ids: &mut Ids<'_>, listener: &Object<Id>, request: Key) -> Result<*mut rdma_cm_id> {
    let channel = if listener.is_synchronous() {
        let queue = nicless_devices::event_queue()?;
        listener.manager.connections(request)?.migrate_cm_id(request.id, &queue)?;
        id::Reports::Privately(queue)
    } else {
        id::Reports::To(listener.channel().raw())
    };
    let placement = Placement::on(listener.manager, request);
    id::register(listener.manager, ids, placement, listener.space, channel, get!(listener, context))
}

/// Takes the next event of `queue`, whose descriptor the caller has read. `None` if the event was withdrawn.
pub fn take(manager: &'static Manager, queue: &CmChannel) -> Result<Option<*mut rdma_cm_event>> {
    let mut ids = manager.ids();
    let Some(mut reported) = queue.pop() else { return Ok(None) };
    let key = Key { device: reported.origin, id: reported.id };
    // SAFETY: the ids there are alive, and a CM id takes its events with it when it goes.
    let holder = unsafe { IdHandle::from_member(ids[&Key { id: reported.listener.unwrap_or(key.id), ..key }]) };
    let (mut id, mut listen_id) = (holder.raw(), ptr::null_mut());
    if reported.listener.is_some() {
        listen_id = id;
        id = register_request(&mut ids, holder.get()?, key).inspect_err(|_| {
            let _ = manager.connections(key).and_then(|mut worker| {
                worker.note_taken(&mut reported);
                worker.destroy_cm_id(reported.id)
            });
        })?;
    }
    // SAFETY: it is the holder, or was just made.
    let subject = unsafe { IdHandle::from_member(id) };
    let (subject, mut worker) = (subject.get()?, manager.connections(key)?);
    // A program that has cleared `id->qp` since it connected drives the queue pair itself.
    if reported.kind == CmEventKind::ConnectResponse && get!(subject, qp).is_null() {
        worker.disown_qp(reported.id)?;
    }
    worker.note_taken(&mut reported);
    // An id that is on several devices has nothing to show of any but the current.
    if subject.placement.key() == key {
        subject.show_route(&worker, reported.kind != CmEventKind::AddressResolved)?;
        subject.show_qp_state(&worker);
    }
    holder.get()?.unacknowledged.fetch_add(1, Ordering::Relaxed);

    let public =
        rdma_cm_event { id, listen_id, event: reported.kind as u32, status: reported.status, ..Default::default() };
    let event = Box::leak(Box::new(Event { public, private_data: [0; _], manager, holder: holder.again() }));
    let length = reported.params.private_data.len().min(event.private_data.len());
    event.private_data[..length].copy_from_slice(&reported.params.private_data[..length]);
    event.public.param = parameters(&reported, subject.space, &event.private_data[..length]);
    let joined_by = worker.joined_by().filter(|_| reported.kind == CmEventKind::MulticastJoin);
    drop((worker, ids));
    multicast::await_join(joined_by);
    Ok(Some(ptr::from_mut(event).cast()))
}

pub extern "C" fn acknowledge(event: Option<Box<Event>>) -> i32 {
    or_minus_one("rdma_ack_cm_event", || {
        let event = event.ok_or_else(|| null("event"))?;
        if !event.manager.is_inherited() {
            event.manager.acknowledge(&event.holder.get()?.unacknowledged);
        }
        Ok(())
    })
}
