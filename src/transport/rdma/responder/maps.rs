//! Makes the maps that tell a peer's NIC where granted bytes lie.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::interner::Interner;
use crate::memory::{CheckedRequest, GrantEntry, GrantTarget, Memory, PooledBuffer};
use crate::sync::Gate;
use crate::transport::rdma::Rdma;
use crate::transport::rdma::keys::{KeyMap, RegionKeys};
use crate::wire::{Access, ExtentTable, Header, fault};

const SMALLEST_STAGING_BUFFER: u64 = 64 << 10;

/// Appends a piece to the map. False if its memory is not registered, or the map has grown too long. A map
/// for writing names one GPU to flush, so it is false too if the piece lies elsewhere than those before.
fn add(rdma: &Rdma, map: &mut KeyMap, access: Access, piece: (&Memory, u64, u64)) -> bool {
    let (memory, offset, len) = piece;
    RegionKeys::of(memory, rdma.transport).is_ok_and(|RegionKeys { remote, .. }| {
        (access == Access::Read || map.len() == 0 || map.gpu == remote.gpu)
            && map.extend(remote, offset, len)
    })
}

/// The map of a whole grant, or `None` if each slice must ask for its own. The error says why RDMA cannot
/// reach the grant.
pub(super) fn map_grant(rdma: &Rdma, entry: &GrantEntry) -> Result<Option<KeyMap>> {
    let (mut map, access) = (KeyMap::new(rdma.provider.nics().len()), entry.descriptor.access);
    let is_whole = match &entry.target {
        GrantTarget::Range { memory, start, len } => {
            RegionKeys::of(memory, rdma.transport)?;
            add(rdma, &mut map, access, (memory, *start, *len))
        }
        GrantTarget::Blocks { plan, served: None } if plan.bytes() > 0 => {
            plan.stretch(0, plan.bytes()).groups(plan.list()).all(|group| {
                let memory = plan.region(group.region);
                group
                    .local()
                    .all(|(offset, len)| add(rdma, &mut map, access, (memory, offset, len)))
            })
        }
        _ => false,
    };
    Ok(is_whole.then_some(map))
}

/// The map of one request's payload, with the gates that guard it, if the peer's NIC can reach it in place.
pub(super) fn map_slice(
    rdma: &Rdma,
    request: &CheckedRequest<'_>,
    access: Access,
) -> Option<(KeyMap, Vec<Arc<Gate>>)> {
    let (mut map, mut gates) = (KeyMap::new(rdma.provider.nics().len()), Interner::default());
    let mut guard_by =
        |gate: &Arc<Gate>| _ = gates.index(Arc::as_ptr(gate).addr(), || Arc::clone(gate));
    request.entries().iter().for_each(|entry| guard_by(&entry.gate));
    let is_whole = request.take_pieces(|memory, offset, len| {
        guard_by(memory.gate());
        add(rdma, &mut map, access, (memory, offset, len))
    });
    is_whole.then(|| (map, gates.values().to_vec()))
}

/// Copies the payload of a request to read into a registered buffer, and gives that buffer's map. It blocks.
pub(super) fn stage(
    rdma: &Rdma,
    header: &Header,
    table: &[u8],
) -> Result<(KeyMap, Arc<PooledBuffer>)> {
    let (mut bytes, len) = (Vec::new(), u64::from(header.bytes));
    CheckedRequest::check(&rdma.grants, ExtentTable::decode(header, table)?, Access::Read)
        .and_then(|request| request.read_blocking(&mut bytes))
        .map_err(fault::refused)?;
    let size = len.next_power_of_two().max(SMALLEST_STAGING_BUFFER);
    let make = || {
        let mut memory = Memory::allocate(&rdma.grants.allocator, size)?;
        rdma.pin(&mut memory).map(|()| memory)
    };
    // This kind of error makes the initiator decline the slice.
    let buffer =
        rdma.staging.take(size, make).map_err(|error| Error::unsupported(error.message()))?;
    buffer.memory.copy_in(0, &bytes)?;
    let mut map = KeyMap::new(rdma.provider.nics().len());
    map.extend(&RegionKeys::of(&buffer.memory, rdma.transport)?.remote, 0, len);
    Ok((map, buffer))
}
