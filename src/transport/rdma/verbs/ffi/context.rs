//! An open device with its protection domain: queries, events and memory registration.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use super::{ListedDevice, RawObject, VerbsLibrary, WatchedFd, check, destroyed, sys, watch};
use crate::transport::rdma::messages::GidKind;
use crate::transport::rdma::verbs::gid::GidEntry;

struct OpenContext {
    library: Arc<VerbsLibrary>,
    handle: RawObject<sys::ibv_context>,
    /// What keeps the device open, if another library has opened it.
    opener: Option<Arc<dyn Send + Sync>>,
}

impl Drop for OpenContext {
    fn drop(&mut self) {
        if self.opener.is_none() {
            // SAFETY: whatever was made on the context kept it alive, and is gone.
            destroyed("context", unsafe { (self.library.ibv_close_device)(self.handle.as_ptr()) });
        }
    }
}

/// The table's length in bytes must fit 16 bits. That is enough, since only entries in use are returned.
const MOST_GIDS: usize = 2047;

pub(crate) struct DeviceContext {
    pub(crate) name: String,
    pub(crate) sysfs: PathBuf,
    pub(crate) limits: DeviceLimits,
    domain: RawObject<sys::ibv_pd>,
    opened: OpenContext,
}

#[derive(Clone, Copy)]
pub(crate) struct DeviceLimits {
    pub(crate) ports: u8,
    pub(crate) region_bytes: u64,
    pub(crate) requests: usize,
    /// The most scatter-gather entries of one request, whether it is a READ or a WRITE.
    pub(crate) entries: usize,
    pub(crate) cq_depth: usize,
    /// How many READs one queue pair may have started, and may serve, at once.
    pub(crate) reads_started: u8,
    pub(crate) reads_served: u8,
}

#[derive(Clone, Copy)]
pub(crate) struct PortState {
    pub(crate) active: bool,
    pub(crate) ethernet: bool,
    pub(crate) lid: u16,
    pub(crate) mtu: u32,
    pub(crate) message_bytes: u64,
    pub(crate) needs_global_route: bool,
    gids: usize,
}

pub(crate) enum AsyncEvent {
    PortChanged,
    DeviceFailed,
    QueueFailed,
    /// Any other event, with its type. That includes errors of queue pairs, which completions report too.
    Other(u32),
}

impl DeviceContext {
    pub(crate) fn open(listed: &ListedDevice) -> io::Result<Arc<Self>> {
        let library = Arc::clone(listed.library());
        // SAFETY: `listed` keeps the device alive.
        let handle = RawObject::new(unsafe { (library.ibv_open_device)(listed.as_ptr()) })?;
        Self::with_domain(
            OpenContext { library, handle, opener: None },
            listed.name.clone(),
            listed.sysfs.clone(),
        )
    }

    /// Makes a protection domain of our own, on a device that another library has opened.
    ///
    /// # Safety
    ///
    /// `context` must be open for as long as `opener` lives.
    pub(crate) unsafe fn adopt(
        library: Arc<VerbsLibrary>,
        context: *mut sys::ibv_context,
        opener: Arc<dyn Send + Sync>,
    ) -> io::Result<Arc<Self>> {
        let opened =
            OpenContext { library, handle: RawObject::new(context)?, opener: Some(opener) };
        Self::with_domain(opened, String::new(), PathBuf::new())
    }

    fn with_domain(opened: OpenContext, name: String, sysfs: PathBuf) -> io::Result<Arc<Self>> {
        let (library, context) = (&opened.library, opened.handle.as_ptr());
        let mut device = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and it writes only `device`.
        check(unsafe { (library.ibv_query_device)(context, &raw mut device) })?;
        let count = |value: i32| value.max(1) as usize;
        let reads = |value: i32| value.clamp(1, u8::MAX.into()) as u8;
        let limits = DeviceLimits {
            ports: device.phys_port_cnt,
            region_bytes: device.max_mr_size,
            requests: count(device.max_qp_wr),
            entries: count(device.max_sge.min(device.max_sge_rd)),
            cq_depth: count(device.max_cqe),
            reads_started: reads(device.max_qp_init_rd_atom),
            reads_served: reads(device.max_qp_rd_atom),
        };
        // SAFETY: the context is open.
        let domain = RawObject::new(unsafe { (library.ibv_alloc_pd)(context) })?;

        Ok(Arc::new(Self { name, sysfs, limits, domain, opened }))
    }

    pub(crate) fn library(&self) -> &VerbsLibrary {
        &self.opened.library
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_context {
        self.opened.handle.as_ptr()
    }

    pub(crate) fn domain(&self) -> *mut sys::ibv_pd {
        self.domain.as_ptr()
    }

    /// The driver's functions to post, poll and arm. The library does not export them as symbols.
    pub(crate) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.as_ptr()).ops }
    }

    pub(super) fn completion_vectors(&self) -> usize {
        // SAFETY: the context is open, and the field never changes.
        unsafe { (*self.as_ptr()).num_comp_vectors }.max(1) as usize
    }

    pub(crate) fn port(&self, port: u8) -> io::Result<PortState> {
        let mut state = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills a prefix of this struct.
        check(unsafe {
            (self.library().ibv_query_port)(self.as_ptr(), port, (&raw mut state).cast())
        })?;
        Ok(PortState {
            active: state.state == sys::IBV_PORT_ACTIVE,
            ethernet: u32::from(state.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            lid: state.lid,
            mtu: 128 << state.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            message_bytes: state.max_msg_sz.max(1).into(),
            needs_global_route: u32::from(state.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gids: state.gid_tbl_len.max(0) as usize,
        })
    }

    /// The entries of a port's GID table that are in use, up to index 255, the highest that a route can
    /// name.
    pub(crate) fn gids(&self, port: u8, state: &PortState) -> io::Result<Vec<GidEntry>> {
        let Some(query_table) = self.library()._ibv_query_gid_table else {
            return Ok((0..=u8::MAX)
                .take(state.gids)
                .filter_map(|at| self.gid(port, state, at))
                .collect());
        };
        let room = state.gids * usize::from(self.limits.ports);
        let mut table = vec![sys::ibv_gid_entry::default(); room.clamp(1, MOST_GIDS)];
        let (entries, size) = (table.as_mut_ptr(), size_of::<sys::ibv_gid_entry>());
        // SAFETY: it writes at most `table.len()` entries of `size` bytes.
        let count = unsafe { query_table(self.as_ptr(), entries, table.len(), 0, size) };
        check(count.min(0) as _)?;
        let ours =
            table.iter().take(count as usize).filter(|entry| entry.port_num == u32::from(port));
        let gids = ours.filter_map(|entry| {
            let kind = match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                _ => GidKind::InfiniBand,
            };
            // SAFETY: both views of a GID are plain bytes.
            let mut gid =
                GidEntry::new(entry.gid_index.try_into().ok()?, unsafe { entry.gid.raw }, kind)?;
            gid.interface = entry.ndev_ifindex;
            Some(gid)
        });
        Ok(gids.collect())
    }

    /// Reads one GID. It is for rdma-core before version 32, as in Ubuntu 20.04, which tells a GID's kind
    /// only through sysfs.
    fn gid(&self, port: u8, state: &PortState, index: u8) -> Option<GidEntry> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: it writes only `gid`, whose views are plain bytes.
        let bytes = unsafe {
            check((self.library().ibv_query_gid)(self.as_ptr(), port, index.into(), &raw mut gid))
                .ok()?;
            gid.raw
        };
        let kind = match std::fs::read_to_string(
            self.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}")),
        ) {
            _ if !state.ethernet => GidKind::InfiniBand,
            Ok(kind) if kind.contains("v2") => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        GidEntry::new(index, bytes, kind)
    }

    /// Gives a descriptor that is readable when `next_event` has an event.
    pub(crate) fn watch_events(&self) -> io::Result<WatchedFd> {
        // SAFETY: the context owns the descriptor until it is closed.
        watch(unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) })
    }

    /// Takes the device's next event. After `watch_events` it never waits. It acknowledges the event at
    /// once, since destroying an object blocks until its events are acknowledged.
    pub(crate) fn next_event(&self) -> io::Result<AsyncEvent> {
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the first call writes only `event`, and the second is given what it wrote.
        unsafe {
            check((self.library().ibv_get_async_event)(self.as_ptr(), &raw mut event))?;
            (self.library().ibv_ack_async_event)(&raw mut event);
        }
        Ok(match event.event_type {
            sys::IBV_EVENT_PORT_ACTIVE | sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortChanged,
            sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
            sys::IBV_EVENT_CQ_ERR => AsyncEvent::QueueFailed,
            other => AsyncEvent::Other(other),
        })
    }

    /// Pins the bytes, with the `IBV_ACCESS_*` rights in `access`. They are found at the offset in
    /// `dma_buf` if that is given, and otherwise by address.
    ///
    /// # Safety
    ///
    /// Until the result is dropped, the bytes must stay allocated, and the device may touch them at
    /// any time.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        len: usize,
        dma_buf: Option<(BorrowedFd, u64)>,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        let (library, domain) = (self.library(), self.domain());

        let address = start.addr() as u64;
        // SAFETY: the domain is alive, and the caller vouches for the bytes.
        let handle = RawObject::new(unsafe {
            match (dma_buf, &library.ibv_reg_dmabuf_mr, &library.ibv_reg_mr_iova2) {
                (Some((file, offset)), Some(register), _) => {
                    register(domain, offset, len, address, file.as_raw_fd(), access as _)
                }
                (Some(_), None, _) => return Err(io::ErrorKind::Unsupported.into()),
                (None, _, Some(register)) => register(domain, start.cast(), len, address, access),
                (None, _, None) => (library.ibv_reg_mr)(
                    domain,
                    start.cast(),
                    len,
                    (access & !sys::IBV_ACCESS_RELAXED_ORDERING) as _,
                ),
            }
        })?;
        // SAFETY: the region was just made.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *handle.as_ptr() };
        Ok(MemoryRegion {
            local_key: lkey,
            remote_key: rkey,
            handle: Some(handle),
            context: Arc::clone(self),
        })
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain kept it alive, and is gone.
        destroyed("protection domain", unsafe { (self.library().ibv_dealloc_pd)(self.domain()) });
    }
}

pub(crate) struct MemoryRegion {
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
    handle: Option<RawObject<sys::ibv_mr>>,
    context: Arc<DeviceContext>,
}

impl MemoryRegion {
    /// After an error, the device can still reach the memory.
    pub(crate) fn deregister(mut self) -> io::Result<()> {
        self.destroy()
    }

    fn destroy(&mut self) -> io::Result<()> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        // SAFETY: the handle is ours, and requests know the region only by its keys.
        let code = unsafe { (self.context.library().ibv_dereg_mr)(handle.as_ptr()) };
        check(code).inspect_err(|error| tracing::error!(%error, "cannot end an RDMA registration"))
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        let _ = self.destroy();
    }
}
