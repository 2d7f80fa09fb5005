//! A context's asynchronous events.

use nicless_core::Delivered;
use nicless_verbs_sys::*;

use crate::argument::Ptr;
use crate::boundary::control;
use crate::context::ContextHandle;
use crate::cq::Cq;
use crate::events::{acknowledge_on, owe, wait};
use crate::object::{Handle, from_cookie};
use crate::qp::Qp;
use crate::srq::Srq;

pub extern "C-unwind" fn get(context: ContextHandle, out: Ptr<ibv_async_event>) -> i32 {
    let session = control("ibv_get_async_event", || out.required("event").and_then(|_| context.session()));
    let Some(event) = session.ok().and_then(|session| wait(&session.events)) else { return -1 };
    out.store(ibv_async_event { element: from_cookie(event.cookie), event_type: event.kind as u32 });
    0
}

pub extern "C" fn acknowledge(event: Option<&ibv_async_event>) {
    const ONE: Delivered = Delivered { completion_events: 0, async_events: 1 };
    let Some(&ibv_async_event { element, event_type }) = event else { return };
    // SAFETY: the event's type says what its element is, which lives until this acknowledgement.
    unsafe {
        match event_type {
            IBV_EVENT_CQ_ERR => acknowledge_on(Handle::<Cq>::from_member(element.cast()).optional(), ONE),
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                acknowledge_on(Handle::<Qp>::from_member(element.cast()).optional(), ONE);
            }
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                acknowledge_on(Handle::<Srq>::from_member(element.cast()).optional(), ONE);
            }
            _ => owe(-1),
        }
    }
}
