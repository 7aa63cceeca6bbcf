//! A server for the clients of Mellanox's rpmem protocol.
//!
//! It needs no engine. One thread accepts clients through rdma_cm, and each client gets a thread of its
//! own. They share `Served`, and only one of them may have the file mapped at a time.

mod client;
mod cm;
mod command;

use std::fmt;
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::thread::Scope;
use std::time::Duration;

pub(crate) use command::BYTES as COMMAND_BYTES;
use rustix_futex_sync::Mutex;
use tokio::sync::Semaphore;

use self::client::Client;
use self::cm::{CmListener, CmRequest};
use crate::memory::Allocator;
use crate::net::{Address, AllowList, Warnings, unmapped};
use crate::pool::Backing;
use crate::runtime::Threads;
use crate::{Config, EngineId, Error, ErrorKind, Result, Trust, limits};

/// Serves one file to existing rpmem clients, over RDMA.
///
/// Dropping it disconnects them, and waits for the disk to finish what it has begun.
///
#[doc = include_str!("../../docs/rpmem.md")]
#[must_use = "dropping it stops the server"]
pub struct RpmemServer {
    address: SocketAddr,
    /// Closing this pipe wakes every thread. It is declared before `_threads`, so that it closes before
    /// they are joined.
    _stop: std::io::PipeWriter,
    _threads: Threads,
}

/// What the clients share.
struct Served {
    backing: Backing,
    /// It is locked by the client that has the file mapped.
    mapped: Mutex<()>,
    most_mapped: u64,
    /// There is no engine, but every `Memory` needs an allocator.
    allocator: Arc<Allocator>,
    allow_list: Arc<AllowList>,
    warnings: Warnings,
    room: Semaphore,
    /// How long a client may be silent before it is probed.
    timeout: Duration,
    stop: OwnedFd,
}

fn open(path: &Path) -> Result<Backing> {
    // Check the type before opening, since opening a FIFO or some other device could have any effect.
    let kind = path.metadata().map_err(|error| Error::io("cannot find it", &error))?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(Error::invalid("it is neither a regular file nor a block device"));
    }
    let mut options = File::options();
    // `O_EXCL` refuses a block device that is mounted.
    options.custom_flags(if kind.is_file() { 0 } else { libc::O_EXCL });
    let backing = Backing::new(
        options
            .read(true)
            .write(true)
            .open(path)
            .map_err(|error| Error::io("cannot open it", &error))?,
        true,
    )?;
    // Whoever named the file may not have synced the folder, and a commit is durable only if the name is.
    let folder = path.canonicalize().ok().and_then(|path| File::open(path.parent()?).ok());
    folder
        .iter()
        .try_for_each(File::sync_all)
        .map_err(|error| Error::io("cannot sync its folder", &error))?;
    match backing.len()? {
        0 => return Err(Error::invalid("it is empty, and clients cannot make it grow")),
        len if len > i32::MAX as u64 => {
            tracing::warn!("rpmem reaches only the first {} of its {len} bytes", i32::MAX)
        }
        _ => {}
    }
    Ok(backing)
}

impl RpmemServer {
    /// Listens with rdma_cm at `address`: one of an RDMA device's, or that of every interface.
    ///
    /// **The protocol has no authentication.** Whoever is let in can read and write the file. So the server
    /// starts only with a list in [`Config::allow`], or with [`Trust::Network`].
    pub fn start(config: &Config, address: impl ToString, file: impl AsRef<Path>) -> Result<Self> {
        config.validate()?;
        config.check_allows_rdma()?;
        if config.allow.is_none() && config.trust != Trust::Network {
            return Err(Error::invalid(
                "rpmem clients cannot prove a secret; list their addresses in TOWLINE_ALLOW, or let \
                 anyone write the file with TOWLINE_TRUST=network",
            ));
        }
        let (file, address) = (file.as_ref(), Address::parse_for_listening(&address.to_string())?);
        let backing = open(file).map_err(|error| {
            Error::new(
                error.kind(),
                format!("cannot serve {}: {}", file.display(), error.message()),
            )
        })?;
        let acceptor = CmListener::bind(config, address.resolve_blocking(config)?)?;
        let (stop, _stop) =
            std::io::pipe().map_err(|error| Error::io("cannot make a pipe", &error))?;
        let served = Served {
            backing,
            mapped: Mutex::new(()),
            most_mapped: config.pool_max_mapped,
            allocator: Allocator::new(EngineId(0)),
            allow_list: Arc::default(),
            warnings: Warnings::default(),
            room: Semaphore::new(limits::RPMEM_CLIENTS),
            timeout: config.peer_timeout / 2,
            stop: stop.into(),
        };
        served.allow_list.set(config.allow.clone())?;
        if config.allow.is_none() {
            tracing::warn!("with TOWLINE_TRUST=network, any rpmem client can write the file");
        }
        let (address, mut threads) = (acceptor.address(), Threads::default());
        threads.spawn("towline-rpmem".into(), move || {
            let served = &served;
            std::thread::scope(move |scope| {
                while let Some(request) = acceptor.next(&served.stop) {
                    let from = unmapped(request.address());
                    if let Err(error) = served.admit(scope, request, from) {
                        served.warnings.warn(format_args!("refused {from}: {error}"));
                    }
                }
            })
        })?;
        Ok(Self { address, _stop, _threads: threads })
    }

    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl Served {
    /// Starts a thread for the client. On an error the request is dropped, which rejects the client.
    fn admit<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        request: CmRequest,
        from: SocketAddr,
    ) -> Result<()> {
        let permit = self.allow_list.admit(from.ip(), "")?;
        let place = self
            .room
            .try_acquire()
            .map_err(|_| Error::new(ErrorKind::Refused, "there are too many clients"))?;
        let serve = move || {
            let _held = (permit, place);
            if let Err(error) =
                request.accept().and_then(|endpoint| Client::new(self, endpoint).serve())
            {
                tracing::warn!(%from, %error, "an rpmem client is disconnected");
            }
        };
        let thread =
            std::thread::Builder::new().name("towline-rpmem".into()).spawn_scoped(scope, serve);
        thread.map(drop).map_err(Error::no_thread)
    }
}

impl fmt::Debug for RpmemServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RpmemServer").field(&self.address).finish()
    }
}
