//! Work requests and completions, in their list and their call-by-call forms.

use std::ffi::c_void;

use crate::{Opaque, ibv_ah, ibv_cq, ibv_mr, ibv_mw, ibv_qp};

c_types! {
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct send_wr_rdma = "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct send_wr_atomic = "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct send_wr_ud = "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    union send_wr_target = "__typeof__(((struct ibv_send_wr *)0)->wr)" {
        rdma: send_wr_rdma,
        atomic: send_wr_atomic,
        ud: send_wr_ud,
    }

    struct send_wr_bind = "__typeof__(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    /// `imm_data` is in network order, and shares its place with `invalidate_rkey`.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: send_wr_target,
        remote_srqn as "qp_type": u32,
        bind_mw: send_wr_bind,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: i32,
    }

    /// `imm_data` is in network order, and shares its place with `invalidated_rkey`.
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: c_fn!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: c_fn!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: c_fn!((*mut ibv_qp_ex, *mut ibv_mw, u32, *mut ibv_mw_bind_info)),
        wr_local_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_rdma_read: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: c_fn!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_send: c_fn!((*mut ibv_qp_ex)),
        wr_send_imm: c_fn!((*mut ibv_qp_ex, u32)),
        wr_send_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_send_tso: c_fn!((*mut ibv_qp_ex, *mut c_void, u16, u16)),
        wr_set_ud_addr: c_fn!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: c_fn!((*mut ibv_qp_ex, u32)),
        wr_set_inline_data: c_fn!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: c_fn!((*mut ibv_qp_ex, usize, *mut ibv_data_buf)),
        wr_set_sge: c_fn!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: c_fn!((*mut ibv_qp_ex, usize, *mut ibv_sge)),
        wr_start: c_fn!((*mut ibv_qp_ex)),
        wr_complete: c_fn!((*mut ibv_qp_ex) -> i32),
        wr_abort: c_fn!((*mut ibv_qp_ex)),
        wr_atomic_write: c_fn!((*mut ibv_qp_ex, u32, u64, *mut c_void)),
        wr_flush: c_fn!((*mut ibv_qp_ex, u32, u64, usize, u8, u8)),
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    /// C repeats the members of [`ibv_cq`] where `cq` stands.
    struct ibv_cq_ex {
        cq as "": ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: c_fn!((*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> i32),
        next_poll: c_fn!((*mut ibv_cq_ex) -> i32),
        end_poll: c_fn!((*mut ibv_cq_ex)),
        read_opcode: c_fn!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: c_fn!((*mut ibv_cq_ex) -> u32),
        read_byte_len: c_fn!((*mut ibv_cq_ex) -> u32),
        read_imm_data: c_fn!((*mut ibv_cq_ex) -> u32),
        read_qp_num: c_fn!((*mut ibv_cq_ex) -> u32),
        read_src_qp: c_fn!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: c_fn!((*mut ibv_cq_ex) -> u32),
        read_slid: c_fn!((*mut ibv_cq_ex) -> u32),
        read_sl: c_fn!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: c_fn!((*mut ibv_cq_ex) -> u8),
        read_completion_ts: c_fn!((*mut ibv_cq_ex) -> u64),
        read_cvlan: Opaque,
        read_flow_tag: Opaque,
        read_tm_info: Opaque,
        read_completion_wallclock_ns: c_fn!((*mut ibv_cq_ex) -> u64),
    }
}
