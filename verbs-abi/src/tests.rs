//! Compares the committed declarations with those of `ibverbs-sys`, which builds its own rdma-core.

#[rustfmt::skip]
#[path = "../../src/transport/rdma/verbs/ffi/sys.rs"]
mod ours;

use std::mem::offset_of;

use ibverbs_sys as theirs;

/// Every field that the engine touches, and the size of each struct that it makes.
macro_rules! same_layout {
    ($($type:ident { $($($field:ident).+),* })+) => {$(
        assert_eq!(size_of::<ours::$type>(), size_of::<theirs::$type>(), stringify!($type));
        assert_eq!(align_of::<ours::$type>(), align_of::<theirs::$type>(), stringify!($type));
        $(assert_eq!(
            offset_of!(ours::$type, $($field).+),
            offset_of!(theirs::$type, $($field).+),
            stringify!($type $($field).+)
        );)*
    )+};
}

macro_rules! same_value {
    ($($name:ident = $theirs:expr,)+) => {
        $(assert_eq!(ours::$name as i64, $theirs as i64, stringify!($name));)+
    };
}

#[test]
fn sizes_and_offsets_agree() {
    same_layout! {
        ibv_device { name, ibdev_path, transport_type }
        ibv_context { ops.poll_cq, ops.req_notify_cq, ops.post_send, async_fd, num_comp_vectors }
        ibv_device_attr {
            phys_port_cnt, max_mr_size, max_qp_wr, max_sge, max_sge_rd, max_cqe,
            max_qp_init_rd_atom, max_qp_rd_atom
        }
        ibv_gid { raw }
        ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_async_event { event_type }
        ibv_mr { lkey, rkey }
        ibv_comp_channel { fd }
        ibv_qp { qp_num }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, sq_sig_all }
        ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
        ibv_ah_attr { grh, dlid, sl, is_global, port_num }
        ibv_qp_attr {
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
        }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr { wr_id, next, sg_list, num_sge, opcode, send_flags, wr.rdma.remote_addr, wr.rdma.rkey }
    }
}

/// Later versions add fields at its end, which the exported function does not write.
#[test]
fn the_ports_attributes_agree_as_far_as_they_are_filled() {
    macro_rules! same_offset {
        ($($field:ident),+) => {
            $(assert_eq!(offset_of!(ours::ibv_port_attr, $field), offset_of!(theirs::ibv_port_attr, $field));)+
        };
    }
    same_offset!(state, active_mtu, gid_tbl_len, max_msg_sz, lid, link_layer, flags);
}

/// Their fields are private, so this reads ours through their accessors.
#[test]
fn completions_agree() {
    let ours = ours::ibv_wc {
        wr_id: 7,
        status: ours::IBV_WC_RETRY_EXC_ERR,
        vendor_err: 9,
        ..Default::default()
    };
    // SAFETY: both are plain integers, and this compiles only if the sizes are equal.
    let theirs: theirs::ibv_wc = unsafe { std::mem::transmute(ours) };
    assert_eq!(
        (theirs.wr_id(), theirs.error()),
        (7, Some((theirs::ibv_wc_status::IBV_WC_RETRY_EXC_ERR, 9)))
    );
}

#[test]
fn constants_agree() {
    use theirs::{ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_send_flags as send, *};
    same_value! {
        IBV_TRANSPORT_IB = IBV_TRANSPORT_IB,
        IBV_LINK_LAYER_ETHERNET = IBV_LINK_LAYER_ETHERNET,
        IBV_PORT_ACTIVE = ibv_port_state::IBV_PORT_ACTIVE,
        IBV_MTU_256 = IBV_MTU_256,
        IBV_MTU_4096 = IBV_MTU_4096,
        IBV_GID_TYPE_ROCE_V1 = IBV_GID_TYPE_ROCE_V1,
        IBV_GID_TYPE_ROCE_V2 = IBV_GID_TYPE_ROCE_V2,
        IBV_EVENT_PORT_ACTIVE = IBV_EVENT_PORT_ACTIVE,
        IBV_EVENT_PORT_ERR = IBV_EVENT_PORT_ERR,
        IBV_EVENT_CQ_ERR = IBV_EVENT_CQ_ERR,
        IBV_FORK_DISABLED = IBV_FORK_DISABLED,
        IBV_EVENT_DEVICE_FATAL = IBV_EVENT_DEVICE_FATAL,
        IBV_ACCESS_LOCAL_WRITE = access::IBV_ACCESS_LOCAL_WRITE.0,
        IBV_ACCESS_REMOTE_WRITE = access::IBV_ACCESS_REMOTE_WRITE.0,
        IBV_ACCESS_REMOTE_READ = access::IBV_ACCESS_REMOTE_READ.0,
        IBV_ACCESS_RELAXED_ORDERING = access::IBV_ACCESS_RELAXED_ORDERING.0,
        IBV_QPT_RC = ibv_qp_type::IBV_QPT_RC,
        IBV_QPS_INIT = ibv_qp_state::IBV_QPS_INIT,
        IBV_QPS_RTR = ibv_qp_state::IBV_QPS_RTR,
        IBV_QPS_RTS = ibv_qp_state::IBV_QPS_RTS,
        IBV_QPS_ERR = ibv_qp_state::IBV_QPS_ERR,
        IBV_QP_STATE = mask::IBV_QP_STATE.0,
        IBV_QP_PKEY_INDEX = mask::IBV_QP_PKEY_INDEX.0,
        IBV_QP_PORT = mask::IBV_QP_PORT.0,
        IBV_QP_ACCESS_FLAGS = mask::IBV_QP_ACCESS_FLAGS.0,
        IBV_QP_AV = mask::IBV_QP_AV.0,
        IBV_QP_PATH_MTU = mask::IBV_QP_PATH_MTU.0,
        IBV_QP_DEST_QPN = mask::IBV_QP_DEST_QPN.0,
        IBV_QP_RQ_PSN = mask::IBV_QP_RQ_PSN.0,
        IBV_QP_SQ_PSN = mask::IBV_QP_SQ_PSN.0,
        IBV_QP_MAX_DEST_RD_ATOMIC = mask::IBV_QP_MAX_DEST_RD_ATOMIC.0,
        IBV_QP_MAX_QP_RD_ATOMIC = mask::IBV_QP_MAX_QP_RD_ATOMIC.0,
        IBV_QP_MIN_RNR_TIMER = mask::IBV_QP_MIN_RNR_TIMER.0,
        IBV_QP_TIMEOUT = mask::IBV_QP_TIMEOUT.0,
        IBV_QP_RETRY_CNT = mask::IBV_QP_RETRY_CNT.0,
        IBV_QP_RNR_RETRY = mask::IBV_QP_RNR_RETRY.0,
        IBV_WR_RDMA_WRITE = ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        IBV_WR_RDMA_READ = ibv_wr_opcode::IBV_WR_RDMA_READ,
        IBV_SEND_SIGNALED = send::IBV_SEND_SIGNALED.0,
        IBV_SEND_INLINE = send::IBV_SEND_INLINE.0,
        IBV_WC_SUCCESS = ibv_wc_status::IBV_WC_SUCCESS,
    }
}

/// The engine takes each symbol's default version, and that must be the one that is declared.
#[test]
fn the_default_version_of_each_symbol_is_the_new_one() {
    // SAFETY: the names end in a NUL, and the addresses are only compared.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null());
        for name in [c"ibv_get_device_list", c"ibv_open_device", c"ibv_reg_mr", c"ibv_create_qp"] {
            let new = libc::dlvsym(library, name.as_ptr(), c"IBVERBS_1.1".as_ptr());
            assert!(!new.is_null() && libc::dlsym(library, name.as_ptr()) == new, "{name:?}");
        }
    }
}
