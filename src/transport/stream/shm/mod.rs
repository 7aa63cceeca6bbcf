//! The transport between processes on one host, which users know as `local`.
//!
//! A lane's frames go through a ring in shared memory. Most payloads do not: their owner *offers* them,
//! and the destination's owner *pulls* them in one copy. An offer that cannot be pulled is declined, and
//! its bytes then go through the ring. So a process writes only its own memory, and checks grants and
//! bounds as it does on TCP. Device memory that cannot be pulled is left to the link's RDMA path first.
//!
//! ```text
//! Shm            an engine's part: what it allows, and what it has mapped of its peers
//!  └─ ShmStream    one lane's ring, and the Unix socket that wakes its other end
//!      ├─ Offers     offers leased bytes, and takes them back when their gate closes
//!      └─ Puller     knows the peer's regions, and pulls from them
//! ```

mod export;
mod fallbacks;
mod imports;
mod offers;
mod puller;
mod ring;
mod socket;
mod stream;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use tokio::sync::Semaphore;

use self::imports::Imports;
use self::ring::Ring;
use self::stream::ShmStream;
use super::byte_stream::ByteStream;
use super::establish;
use super::establish::LaneOffer;
use super::path::LaneDialler;
use crate::config::Config;
use crate::device::Devices;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::memory::{Grants, HUGE_PAGE, Memory};
use crate::net::handshake::cut_short;
use crate::net::{self, Joining};
use crate::transport::{Backend, Coverage, LinkInfo, ListenerInfo, PendingPath};
use crate::wire::codec;

/// The methods by which one process can pull from another, as bits.
mod method {
    /// `process_vm_readv`
    pub(super) const ATTACH: u64 = 1;
    /// It maps the peer's memory files.
    pub(super) const MAP: u64 = 2;
    /// It opens the peer's GPU allocations.
    pub(super) const IPC: u64 = 4;
    /// The two are one process.
    pub(super) const DIRECT: u64 = 8;
}

struct Shm {
    pulls: bool,
    imports: Arc<Imports>,
    shared_regions: Arc<Semaphore>,
}

#[derive(Serialize, Deserialize)]
struct ShmReply {
    #[serde(flatten)]
    lanes: LaneOffer,
    /// The name of the Unix socket at which the link's lanes join.
    socket: ByteArray<16>,
    /// Where that name counts. See `socket::namespace`.
    namespace: Option<String>,
}

pub(crate) fn probe(_: &Config) -> Result<()> {
    let tried = Ring::create().and_then(|_| socket::bind());
    tried.map(drop).map_err(|error| {
        Error::unsupported(format!("cannot make shared memory or a Unix socket: {error}"))
    })
}

pub(crate) fn open(
    config: &Config,
    grants: &Arc<Grants>,
    devices: &Arc<Devices>,
) -> Result<Arc<dyn Backend>> {
    probe(config)?;
    let setting = |name| std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    // Yama does not guard /proc/PID/fd, so a memory file would get round it. And under strict
    // accounting a file's pages are refused only when they are touched, by SIGBUS.
    let shares = config.local_pull
        && matches!(setting("kernel/yama/ptrace_scope").trim(), "" | "0")
        && setting("vm/overcommit_memory").trim() != "2";
    Ok(Arc::new(Shm {
        pulls: config.local_pull,
        imports: Imports::new(&grants.allocator, devices),
        shared_regions: Arc::new(Semaphore::new(if shares { limits::SHARED_REGIONS } else { 0 })),
    }))
}

impl Shm {
    /// Both ends must have mapped the ring.
    fn stream(&self, socket: Arc<OwnedFd>, mut ring: Ring) -> Result<Arc<dyn ByteStream>> {
        let (pid, is_our_user) = net::peer_of(&socket).map_err(cut_short)?;
        ring.set_importer_id(self.imports.devices.importer_id.get());
        if let Err(error) = ring.meet(pid, is_our_user, self.pulls) {
            self.imports.fallbacks.no_host_pull(format_args!("no cross-memory attach: {error}"));
        }
        Ok(Arc::new(ShmStream {
            ring: Arc::new(ring),
            doorbell: socket,
            peer_polls: false.into(),
            imports: Arc::clone(&self.imports),
        }))
    }
}

fn no_ring(error: io::Error) -> Error {
    Error::io("cannot share memory with the peer", &error)
}

#[async_trait]
impl Backend for Shm {
    fn coverage(&self) -> Coverage {
        Coverage::AllButSlowly
    }

    fn allocate(&self, len: u64) -> Option<Memory> {
        let permit = Arc::clone(&self.shared_regions).try_acquire_owned().ok();
        let permit = permit.filter(|_| (HUGE_PAGE as u64..=isize::MAX as u64).contains(&len))?;
        Memory::allocate_shared(&self.imports.allocator, len, permit)
            .inspect_err(|error| tracing::debug!(%error, "allocating private memory"))
            .ok()
    }

    fn offer(&self, config: &Config) -> Vec<u8> {
        codec::encode_body(&LaneOffer::new(config))
    }

    async fn accept(
        self: Arc<Self>,
        offer: &[u8],
        link: &LinkInfo,
        listener: &ListenerInfo,
    ) -> Result<(Vec<u8>, PendingPath)> {
        let agreed = codec::decode_body::<LaneOffer>(offer)?.agree(&link.env.config)?;
        let socket::LocalListener { name, task: listening, failures } =
            socket::listen(link).map_err(|error| Error::io("cannot make a Unix socket", &error))?;
        let (lanes, socket) = (LaneOffer::new(&link.env.config), name.to_be_bytes().into());
        let reply = ShmReply { lanes, socket, namespace: socket::namespace() };
        let adopt = move |mut joining: Joining| {
            // The socket listens for as long as the link can take lanes.
            let _ = &listening;
            // The kernel drops a descriptor for which we have no room, and a dialler always sends one.
            let missing = || io::Error::from_raw_os_error(libc::EMFILE);
            let file = joining.socket.file.as_ref().ok_or_else(missing);
            let ring = file.and_then(Ring::accept).map_err(no_ring);
            // The ring is met first, since the dialler looks at it as soon as it is answered.
            match ring.and_then(|ring| self.stream(Arc::clone(&joining.socket.fd), ring)) {
                Ok(stream) => joining.confirm().map(|_| stream),
                Err(error) => joining.socket.refuse(error),
            }
        };
        let joined = establish::accept(link, listener, agreed, adopt);
        let joined_or_failed = async move {
            tokio::select! {
                biased;
                joined = joined => joined,
                Ok(error) = failures.recv_async() => Err(error),
            }
        };
        Ok((codec::encode_body(&reply), Box::pin(joined_or_failed)))
    }

    async fn dial(self: Arc<Self>, reply: &[u8], link: &LinkInfo) -> Result<PendingPath> {
        let ShmReply { lanes, socket, namespace } = codec::decode_body(reply)?;
        let name = u128::from_be_bytes(*socket);
        socket::check_is_peers(name, namespace).await.map_err(|error| {
            if error.kind() == ErrorKind::Io {
                return error;
            }
            tracing::debug!(%error, "not on this host");
            Error::unsupported("the two are on different hosts, or in different network namespaces")
        })?;
        let dialler = Arc::new(ShmDialler { shm: self, link: link.clone(), name });
        Ok(establish::dial(link, lanes.agree(&link.env.config)?, dialler))
    }
}

struct ShmDialler {
    shm: Arc<Shm>,
    link: LinkInfo,
    name: u128,
}

#[async_trait]
impl LaneDialler for ShmDialler {
    async fn dial(&self, lane: u16, generation: u32) -> Result<Arc<dyn ByteStream>> {
        let (mut socket, binding) = (socket::connect(self.name).await?, socket::BINDING);
        let theirs =
            establish::ask_to_join(&mut socket, &self.link, binding, (lane, generation)).await?;
        let (ring, file) = Ring::create().map_err(no_ring)?;
        socket::send_file(&socket, file).await.map_err(no_ring)?;
        establish::await_joined(&mut socket, &self.link, theirs).await?;
        self.shm.stream(Arc::new(socket.into_std().map_err(cut_short)?.into()), ring)
    }
}
