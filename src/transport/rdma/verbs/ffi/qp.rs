//! Reliable-connected queue pairs: making, connecting, posting to and destroying them.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::chain::Depths;
use super::{Chain, CompletionQueue, RawObject, check, sys};

/// A queue pair. Dropping it is a fence: afterwards the device touches no memory on its behalf, unless
/// its `DestroyStatus` says otherwise.
pub(crate) struct QueuePair {
    handle: RawObject<sys::ibv_qp>,
    completions: Arc<CompletionQueue>,
    destroy_status: DestroyStatus,
}

/// Tells, once a queue pair has been dropped, whether the device refused to destroy it.
#[derive(Clone, Default)]
pub(crate) struct DestroyStatus(Arc<AtomicBool>);

impl DestroyStatus {
    pub(crate) fn has_failed(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The parameters that connect a queue pair to its peer.
pub(crate) struct QpRoute {
    pub(crate) port: u8,
    pub(crate) mtu: u32,
    pub(crate) peer_number: u32,
    pub(crate) peer_lid: u16,
    /// Our GID's index and the peer's GID, unless a LID is enough.
    pub(crate) global: Option<(u8, [u8; 16])>,
    pub(crate) partition: u8,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) first_packet: u32,
    pub(crate) peer_first_packet: u32,
    pub(crate) ack_timeout: u8,
    pub(crate) retries: u8,
    pub(crate) reads: u8,
    /// Whether the peer may read and write through it.
    pub(crate) serves: bool,
}

impl Depths {
    /// The attributes of a reliable-connected queue pair with these depths, which completes to `queue`.
    pub(crate) fn attributes(self, queue: &CompletionQueue) -> sys::ibv_qp_init_attr {
        let cap = sys::ibv_qp_cap {
            max_send_wr: self.requests as u32,
            max_send_sge: self.entries as u32,
            max_inline_data: self.inline_bytes as u32,
            max_recv_wr: 1,
            max_recv_sge: 1,
        };
        let (send_cq, recv_cq) = (queue.as_ptr(), queue.as_ptr());
        sys::ibv_qp_init_attr {
            send_cq,
            recv_cq,
            qp_type: sys::IBV_QPT_RC,
            cap,
            ..Default::default()
        }
    }
}

impl QueuePair {
    pub(crate) fn new(completions: &Arc<CompletionQueue>, depths: Depths) -> io::Result<Self> {
        let (mut wanted, context) = (depths.attributes(completions), completions.context());
        // SAFETY: the domain and the queue are alive, and it writes only `wanted`.
        let handle = RawObject::new(unsafe {
            (context.library().ibv_create_qp)(context.domain(), &raw mut wanted)
        })?;
        Ok(Self {
            handle,
            completions: Arc::clone(completions),
            destroy_status: DestroyStatus::default(),
        })
    }

    pub(crate) fn destroy_status(&self) -> DestroyStatus {
        self.destroy_status.clone()
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and the field never changes.
        unsafe { (*self.handle.as_ptr()).qp_num }
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: u32) -> io::Result<()> {
        let (library, mask) = (self.completions.context().library(), mask | sys::IBV_QP_STATE);
        // SAFETY: the queue pair is alive, and the kernel checks the attributes.
        check(unsafe {
            (library.ibv_modify_qp)(self.handle.as_ptr(), &raw mut attributes, mask as _)
        })
    }

    /// Connects the queue pair. On RoCE this waits for the neighbour's address to resolve, which can take
    /// seconds.
    pub(crate) fn connect(&self, route: &QpRoute) -> io::Result<()> {
        let remote = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        let global = route.global.map(|(sgid_index, raw)| sys::ibv_global_route {
            dgid: sys::ibv_gid { raw },
            flow_label: 0,
            sgid_index,
            hop_limit: u8::MAX,
            traffic_class: route.traffic_class,
        });
        let all = sys::ibv_qp_attr {
            port_num: route.port,
            pkey_index: route.partition.into(),
            qp_access_flags: if route.serves { remote } else { 0 },
            path_mtu: (route.mtu / 128).max(2).ilog2(),
            dest_qp_num: route.peer_number,
            rq_psn: route.peer_first_packet,
            sq_psn: route.first_packet,
            max_dest_rd_atomic: if route.serves { route.reads } else { 1 },
            max_rd_atomic: if route.serves { 1 } else { route.reads },
            timeout: route.ack_timeout,
            retry_cnt: route.retries,
            ah_attr: sys::ibv_ah_attr {
                is_global: global.is_some().into(),
                grh: global.unwrap_or_default(),
                sl: route.service_level,
                dlid: route.peer_lid,
                port_num: route.port,
                ..Default::default()
            },
            ..Default::default()
        };
        #[rustfmt::skip]
        let steps = [
            (sys::IBV_QPS_INIT, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS),
            (sys::IBV_QPS_RTR, sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN
                | sys::IBV_QP_RQ_PSN | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER),
            (sys::IBV_QPS_RTS, sys::IBV_QP_SQ_PSN | sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT
                | sys::IBV_QP_RNR_RETRY | sys::IBV_QP_MAX_QP_RD_ATOMIC),
        ];
        steps.into_iter().try_for_each(|(qp_state, mask)| {
            self.modify(sys::ibv_qp_attr { qp_state, ..all }, mask)
        })
    }

    /// Posts the chain and empties it. Only its last request is signalled, with `id`. After an
    /// error, any prefix of it may be running.
    ///
    /// # Safety
    ///
    /// The chain's local spans must be valid for reads, since short ones are copied by this call.
    /// Every other access is the device's, which reaches only registered memory.
    pub(crate) unsafe fn post(&self, chain: &mut Chain, id: u64) -> io::Result<()> {
        let post =
            self.completions.context().operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let Some(first) = chain.seal(id) else { return Ok(()) };
        let mut refused = null_mut();
        // SAFETY: `first` heads a list that `chain` owns, and the provider copies what it needs.
        check(unsafe { post(self.handle.as_ptr(), first, &raw mut refused) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // The error state is no fence, but it stops most of the traffic even if destroying fails.
        let _ =
            self.modify(sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() }, 0);
        // SAFETY: the handle is ours.
        let code =
            unsafe { (self.completions.context().library().ibv_destroy_qp)(self.handle.as_ptr()) };
        if let Err(error) = check(code) {
            tracing::error!(%error, "cannot destroy an RDMA queue pair; the memory in its reach stays held");
            self.destroy_status.0.store(true, Ordering::Relaxed);
            std::mem::forget(Arc::clone(&self.completions));
        }
    }
}
