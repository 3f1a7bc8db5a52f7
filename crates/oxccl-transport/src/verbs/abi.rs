//! The structures and constants of `verbs.h` that are used here. A test compiles `FACTS` against the real header.

use std::ffi::{c_char, c_int, c_void};

/// Declares constants and structures. A `whole` structure is one that we make; of a `prefix` we only read the start.
/// A field whose name starts with `_` stands for unused ones, and `as` gives a field's path in C.
macro_rules! mirror {
    (
        $(const $constant:ident: $type:ty = $value:expr;)*
        $(struct $name:ident = $extent:ident $c_name:literal { $($field:ident $(as $path:literal)?: $of:ty),* $(,)? })*
    ) => {
        $(pub const $constant: $type = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $of),* }
            mirror!(@$extent $name);
        )*

        /// C expressions, and the values that this file gives them.
        #[cfg(test)]
        #[allow(dead_code)]
        pub const FACTS: fn() -> Vec<(String, usize)> = || {
            let mut facts = vec![$((format!("IBV_{}", stringify!($constant)), $constant as usize)),*];
            $(
                if stringify!($extent) == "whole" {
                    facts.push((format!("sizeof(struct {})", $c_name), size_of::<$name>()));
                }
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        facts.push((format!("offsetof(struct {}, {path})", $c_name), std::mem::offset_of!($name, $field)));
                        facts.push((format!("sizeof(((struct {} *)0)->{path})", $c_name), size_of::<$of>()));
                    }
                )*
            )*
            facts
        };
    };
    (@prefix $name:ident) => {};
    (@whole $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: it holds only numbers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    };
}

mirror! {
    const ACCESS_LOCAL_WRITE: u32 = 1;
    const ACCESS_REMOTE_WRITE: u32 = 1 << 1;
    const ACCESS_REMOTE_READ: u32 = 1 << 2;
    const ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
    const ACCESS_ON_DEMAND: u32 = 1 << 6;
    const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
    const FORK_UNNEEDED: c_int = 2;
    const GID_TYPE_ROCE_V2: u32 = 2;
    const LINK_LAYER_ETHERNET: u8 = 2;
    const MTU_4096: u32 = 5;
    const PORT_ACTIVE: u32 = 4;
    const QPF_GRH_REQUIRED: u8 = 1;
    const QPS_ERR: u32 = 6;
    const QPS_INIT: u32 = 1;
    const QPS_RTR: u32 = 2;
    const QPS_RTS: u32 = 3;
    const QPT_RC: u32 = 2;
    const QP_STATE: c_int = 1;
    const QP_ACCESS_FLAGS: c_int = 1 << 3;
    const QP_PKEY_INDEX: c_int = 1 << 4;
    const QP_PORT: c_int = 1 << 5;
    const QP_AV: c_int = 1 << 7;
    const QP_PATH_MTU: c_int = 1 << 8;
    const QP_TIMEOUT: c_int = 1 << 9;
    const QP_RETRY_CNT: c_int = 1 << 10;
    const QP_RNR_RETRY: c_int = 1 << 11;
    const QP_RQ_PSN: c_int = 1 << 12;
    const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const QP_SQ_PSN: c_int = 1 << 16;
    const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const QP_DEST_QPN: c_int = 1 << 20;
    const SEND_SIGNALED: u32 = 1 << 1;
    const SEND_INLINE: u32 = 1 << 3;
    const TRANSPORT_IB: c_int = 0;
    const WC_SUCCESS: u32 = 0;
    const WC_RETRY_EXC_ERR: u32 = 12;
    const WR_RDMA_WRITE: u32 = 0;
    const WR_RDMA_WRITE_WITH_IMM: u32 = 1;

    struct Device = prefix "ibv_device" { _ops: [usize; 2], _node: c_int, transport_type: c_int, name: [c_char; 64] }
    struct Context = prefix "ibv_context" {
        device: *mut Device,
        _first: [usize; 11],
        poll_cq as "ops.poll_cq": unsafe extern "C" fn(*mut Cq, c_int, *mut Completion) -> c_int,
        req_notify_cq as "ops.req_notify_cq": unsafe extern "C" fn(*mut Cq, c_int) -> c_int,
        _between: [usize; 12],
        post_send as "ops.post_send": unsafe extern "C" fn(*mut Qp, *mut SendRequest, *mut *mut SendRequest) -> c_int,
        post_recv as "ops.post_recv": unsafe extern "C" fn(*mut Qp, *mut RecvRequest, *mut *mut RecvRequest) -> c_int,
    }
    struct Pd = prefix "ibv_pd" { context: *mut Context }
    struct Cq = prefix "ibv_cq" { context: *mut Context }
    struct Channel = prefix "ibv_comp_channel" { _context: usize, fd: c_int }
    struct Qp = prefix "ibv_qp" { _first: [usize; 6], _handle: u32, qp_num: u32 }
    struct Mr = prefix "ibv_mr" { _first: [usize; 4], _handle: u32, lkey: u32, rkey: u32 }

    struct DeviceAttr = whole "ibv_device_attr" { _first: [u64; 28], _more: [u8; 3], phys_port_cnt: u8 }
    struct PortAttr = whole "ibv_port_attr" {
        state: u32, _max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, _counters: [u32; 4], _pkeys: u16, lid: u16,
        _subnet: [u8; 7], active_width: u8, active_speed: u8, _phys_state: u8, link_layer: u8, flags: u8,
        _rest: [u16; 2],
    }
    struct GidEntry = whole "ibv_gid_entry" {
        gid: [u8; 16], gid_index: u32, _port: u32, gid_type: u32, _interface: u32,
    }
    struct Capacity = whole "ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    struct QpInit = whole "ibv_qp_init_attr" {
        _context: usize, send_cq: *mut Cq, recv_cq: *mut Cq, _srq: usize, cap: Capacity, qp_type: u32, _all: c_int,
    }
    struct AhAttr = whole "ibv_ah_attr" {
        _align: [u64; 0],
        dgid as "grh.dgid": [u8; 16],
        _flow: u32,
        sgid_index as "grh.sgid_index": u8,
        hop_limit as "grh.hop_limit": u8,
        traffic_class as "grh.traffic_class": u8,
        _padding: u8, dlid: u16, sl: u8, _path: [u8; 2], is_global: u8, port_num: u8,
    }
    struct QpAttr = whole "ibv_qp_attr" {
        qp_state: u32, _current: u32, path_mtu: u32, _migration: [u32; 2], rq_psn: u32, sq_psn: u32, dest_qp_num: u32,
        qp_access_flags: u32, _cap: Capacity, ah_attr: AhAttr, _alternate: AhAttr, pkey_index: u16, _drain: [u8; 4],
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _rest: [u32; 2],
    }
    struct Segment = whole "ibv_sge" { addr: u64, length: u32, lkey: u32 }
    struct SendRequest = whole "ibv_send_wr" {
        wr_id: u64, _next: usize, sg_list: *mut Segment, num_sge: c_int, opcode: u32, send_flags: u32, imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        _rest: [u64; 9],
    }
    struct RecvRequest = whole "ibv_recv_wr" { wr_id: u64, _next: usize, _list: *mut c_void, _count: c_int }
    struct Completion = whole "ibv_wc" {
        wr_id: u64, status: u32, _opcode: u32, vendor_err: u32, _bytes: u32, imm_data: u32, _rest: [u32; 5],
    }
}
