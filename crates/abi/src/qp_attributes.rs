//! A queue pair's attributes, to and from their C form.

use nicless_core::{Access, Mtu, Psn, Qp, QpAttributes, QpCapacity, QpMask, QpState, Qpn, refuse};
use nicless_verbs_sys::*;

use crate::address;
use crate::error::Result;

pub fn capacity_from_c(cap: ibv_qp_cap) -> QpCapacity {
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    QpCapacity { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

pub fn capacity_to_c(capacity: QpCapacity) -> ibv_qp_cap {
    let QpCapacity { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = capacity;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

pub fn decode<T>(name: &str, code: u32, from_code: fn(u32) -> Option<T>) -> Result<T> {
    match from_code(code) {
        Some(value) => Ok(value),
        None => refuse!(Invalid, "{name} is {code}, which is not a value of its enumeration"),
    }
}

/// Reads only what `mask` selects: the caller may have left the rest uninitialised.
pub fn from_c(attr: &ibv_qp_attr, mask: QpMask) -> Result<QpAttributes> {
    let mut new = QpAttributes::default();
    for bit in mask {
        match bit {
            QpMask::STATE => new.state = decode("qp_state", attr.qp_state, QpState::from_code)?,
            QpMask::CUR_STATE => new.assumed_state = decode("cur_qp_state", attr.cur_qp_state, QpState::from_code)?,
            QpMask::EN_SQD_ASYNC_NOTIFY => new.notify_when_drained = attr.en_sqd_async_notify != 0,
            // Programs pass their regions' flags here, and drivers pick out those that apply.
            QpMask::ACCESS_FLAGS => new.access = Access::from_bits_truncate(attr.qp_access_flags),
            QpMask::PKEY_INDEX => new.pkey_index = attr.pkey_index,
            QpMask::PORT => new.port = attr.port_num,
            QpMask::QKEY => new.qkey = attr.qkey,
            QpMask::AV => new.address = address::from_c(&attr.ah_attr),
            QpMask::PATH_MTU => new.path_mtu = decode("path_mtu", attr.path_mtu, Mtu::from_code)?,
            QpMask::TIMEOUT => new.timeout = attr.timeout,
            QpMask::RETRY_CNT => new.retry_count = attr.retry_cnt,
            QpMask::RNR_RETRY => new.rnr_retry = attr.rnr_retry,
            QpMask::MIN_RNR_TIMER => new.min_rnr_timer = attr.min_rnr_timer,
            QpMask::RQ_PSN => new.receive_psn = Psn::new(attr.rq_psn),
            QpMask::SQ_PSN => new.send_psn = Psn::new(attr.sq_psn),
            QpMask::MAX_QP_RD_ATOMIC => new.requester_depth = attr.max_rd_atomic,
            QpMask::MAX_DEST_RD_ATOMIC => new.responder_depth = attr.max_dest_rd_atomic,
            QpMask::PATH_MIG_STATE => new.arms_migration = attr.path_mig_state != 0,
            QpMask::DEST_QPN => new.peer_qp = Qpn::new(attr.dest_qp_num),
            _ => {}
        }
    }
    Ok(new)
}

pub fn to_c(qp: &Qp) -> ibv_qp_attr {
    let (cap, sq_draining) = (capacity_to_c(qp.options().capacity), qp.is_draining().into());
    ibv_qp_attr { cap, sq_draining, ..settable_to_c(qp.attributes()) }
}

pub fn settable_to_c(now: &QpAttributes) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: now.state as u32,
        cur_qp_state: now.state as u32,
        path_mtu: now.path_mtu as u32,
        qkey: now.qkey,
        rq_psn: now.receive_psn.get(),
        sq_psn: now.send_psn.get(),
        dest_qp_num: now.peer_qp.get(),
        qp_access_flags: now.access.bits(),
        ah_attr: address::to_c(&now.address),
        pkey_index: now.pkey_index,
        en_sqd_async_notify: now.notify_when_drained.into(),
        max_rd_atomic: now.requester_depth,
        max_dest_rd_atomic: now.responder_depth,
        min_rnr_timer: now.min_rnr_timer,
        port_num: now.port,
        timeout: now.timeout,
        retry_cnt: now.retry_count,
        rnr_retry: now.rnr_retry,
        ..Default::default()
    }
}
