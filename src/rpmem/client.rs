//! Serves one rpmem client. Each client has a thread to itself, and sends one command at a time.

use std::sync::Arc;

use rustix_futex_sync::MutexGuard;

use super::Served;
use super::cm::{CmEndpoint, ExposedMemory};
use super::command::{Response, RpmemRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Memory, fits};

struct RpmemMap<'a> {
    exposed: ExposedMemory,
    /// It is the last field, so that the next client gets the file only once this one cannot reach its
    /// map.
    _exclusive: MutexGuard<'a, ()>,
}

pub(super) struct Client<'a> {
    served: &'a Served,
    map: Option<RpmemMap<'a>>,
    /// Whether a write to the file has failed. Every later commit of this client then fails too.
    has_failed: bool,
    endpoint: CmEndpoint,
}

impl<'a> Client<'a> {
    pub(super) fn new(served: &'a Served, endpoint: CmEndpoint) -> Self {
        Self { served, map: None, has_failed: false, endpoint }
    }

    /// Answers commands until the client has gone. After an error it must be disconnected.
    pub(super) fn serve(&mut self) -> Result<()> {
        while let Some(bytes) = self.endpoint.receive(&self.served.stop, self.served.timeout)? {
            let request = RpmemRequest::decode(&bytes)
                .map_err(|opcode| Error::protocol(format_args!("unknown opcode {opcode}")))?;
            let response = match request {
                RpmemRequest::Open if self.served.mapped.is_locked() => Response::Open { size: 0 },
                RpmemRequest::Open => Response::Open { size: self.size()? },
                RpmemRequest::Close => {
                    self.map = None;
                    Response::Close(true)
                }
                // The response to `Map` has no status, so a failure can only disconnect the client.
                RpmemRequest::Map { len } => self.map(len)?,
                RpmemRequest::Unmap { len, address } => {
                    let whole = self.find(address, len);
                    Response::Unmap(
                        self.map
                            .take_if(|map| whole == Some((0, map.exposed.memory().len())))
                            .is_some(),
                    )
                }
                RpmemRequest::Commit { len, address } => {
                    let committed = self.commit(address, len);
                    Response::Commit(
                        committed
                            .inspect_err(|error| tracing::warn!(%error, "a commit has failed"))
                            .is_ok(),
                    )
                }
            };
            self.endpoint.send(&response.encode())?;
        }
        Ok(())
    }

    fn size(&self) -> Result<i32> {
        Ok(self.served.backing.len()?.try_into().unwrap_or(i32::MAX))
    }

    fn map(&mut self, len: i32) -> Result<Response> {
        let Served { backing, allocator, mapped, most_mapped, .. } = self.served;
        let size = self.size()?;
        if !(1..=size).contains(&len) || len as u64 > *most_mapped {
            let message = format!(
                "cannot map {len} bytes of {size}, with a limit of {most_mapped} (TOWLINE_POOL_MAX_MAPPED)"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let _exclusive = mapped
            .try_lock()
            .ok_or_else(|| Error::new(ErrorKind::AlreadyExists, "the file is mapped already"))?;
        let memory = Arc::new(Memory::allocate(allocator, len as u64)?);
        backing.load(0, &memory)?;
        let exposed = self.endpoint.expose(memory)?;
        let response =
            Response::Map { key: exposed.key(), address: exposed.memory().base() as u64 };
        self.map = Some(RpmemMap { exposed, _exclusive });
        Ok(response)
    }

    /// The offset and length of a range of the map.
    fn find(&self, address: u64, len: i32) -> Option<(u64, u64)> {
        let memory = self.map.as_ref()?.exposed.memory();
        let (offset, len) = (address.checked_sub(memory.base() as u64)?, len.try_into().ok()?);
        fits(offset, len, memory.len()).then_some((offset, len))
    }

    /// Makes a range durable. The command followed the client's WRITE on the same queue pair, so the
    /// written bytes are in place.
    fn commit(&mut self, address: u64, len: i32) -> Result<()> {
        let (Some(map), Some(range)) = (&self.map, self.find(address, len)) else {
            return Err(Error::new(
                ErrorKind::OutOfBounds,
                format!("{len} bytes at {address:#x} are not in the map"),
            ));
        };
        if self.has_failed {
            return Err(Error::new(ErrorKind::Io, "so has an earlier one"));
        }
        let (backing, memory) = (&self.served.backing, map.exposed.memory());
        let stored = backing.store(0, memory, &[range]);
        self.has_failed = stored.is_err();
        backing.sync(stored?)
    }
}
