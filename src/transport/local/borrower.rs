//! Pulls what the peer lends. Whatever fails here only declines the loan.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::imports::Order;
use super::{End, way};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::device::Accelerator;
use crate::memory::{Memory, Scatter, fits};
use crate::wire::codec;
use crate::wire::frame::Table;
use crate::wire::origin::{ADDRESSES, Origin};
use crate::{limits, wakers};

pub(in crate::transport) struct Borrower<'a> {
    end: &'a End,
    /// Where memory is opened and closed, which takes milliseconds.
    blocking: &'a Handle,
    origins: HashMap<u64, Known>,
    in_use: Cell<Option<u64>>,
}

#[derive(Default)]
struct Known {
    origin: Option<Origin>,
    /// Each try at opening it, by our GPU.
    tries: Vec<(Option<u32>, Option<Arc<Memory>>)>,
}

/// Where a loan's bytes are.
pub(in crate::transport) enum Source {
    Mapped(Scatter),
    Addresses(Vec<libc::iovec>),
}

impl<'a> Borrower<'a> {
    pub(in crate::transport) fn new(end: &'a End, blocking: &'a Handle) -> Self {
        Self {
            end,
            blocking,
            origins: [(ADDRESSES, Known::default())].into(),
            in_use: Cell::new(None),
        }
    }

    pub(in crate::transport) fn learn(&mut self, number: u64, mut body: &[u8]) -> Result<()> {
        let origin = codec::decode(&mut body)?;
        if origin.is_none()
            || self.origins.len() > limits::ORIGINS
            || self.origins.contains_key(&number)
        {
            return Err(Error::protocol("an origin that is cut short, repeated or one too many"));
        }
        self.origins.insert(number, Known { origin, tries: Vec::new() });
        Ok(())
    }

    /// Ends once this lane has let go of it.
    pub(in crate::transport) async fn forget(&mut self, number: u64) {
        let tries = self.origins.remove(&number).into_iter().flat_map(|known| known.tries);
        let opened = tries.filter_map(|(_, memory)| Arc::into_inner(memory?));
        let close = move || wakers::holding(|| opened.for_each(Memory::free_here));
        let _ = self.blocking.spawn_blocking(close).await;
    }

    /// False if the loan was withdrawn. Otherwise `end` must follow.
    pub(in crate::transport) fn begin(&self, tag: u64) -> Result<bool> {
        self.in_use.set(self.end.ring.their_loan(tag).begin(tag).then_some(tag));
        self.unless_closed(self.in_use.get().is_some())
    }

    /// False if the loan was seized, so that what was copied does not count.
    pub(in crate::transport) fn end(&self) -> Result<bool> {
        self.unless_closed(
            self.in_use.take().is_some_and(|tag| self.end.ring.their_loan(tag).end(tag)),
        )
    }

    /// A lane that stops takes its loans back too, and their slices go again.
    fn unless_closed(&self, stands: bool) -> Result<bool> {
        if !stands && self.end.ring.has_peer_closed() {
            return Err(Error::new(ErrorKind::ConnectionLost, "a lane was closed by the peer"));
        }
        Ok(stands)
    }

    /// Call it between `begin` and `end`. `None` declines the loan.
    pub(in crate::transport) async fn find(
        &mut self,
        table: Table<'_>,
        destination: Option<&Arc<Accelerator>>,
    ) -> Result<Option<Source>> {
        let ring = &self.end.ring;
        if ring.can_pull(way::ATTACH) && table.keys().all(|key| key.0 == ADDRESSES.into()) {
            let spans = table.extents().map(|extent| libc::iovec {
                iov_base: std::ptr::without_provenance_mut(extent.offset as usize),
                iov_len: extent.len as usize,
            });
            return Ok(Some(Source::Addresses(spans.collect())));
        }
        let mut memories = Vec::new();
        for key in table.keys() {
            let Some(memory) = self.open(key.0, destination).await? else { return Ok(None) };
            memories.push(memory);
        }
        if !table
            .extents()
            .all(|at| fits(at.offset, at.len.into(), memories[usize::from(at.key)].len()))
        {
            return Err(Error::protocol("a loan that reaches outside its origin"));
        }
        let mut source = Scatter::default();
        if let [memory] = memories.as_slice() {
            source.extend(memory, table.extents().map(|at| (at.offset, at.len.into())));
        } else {
            for at in table.extents() {
                source.extend(
                    &memories[usize::from(at.key)],
                    std::iter::once((at.offset, at.len.into())),
                );
            }
        }
        // Opening the memory takes long enough for the lender to have given up.
        let is_wanted =
            self.in_use.get().is_some_and(|tag| !self.end.ring.their_loan(tag).is_over(tag));
        Ok((is_wanted && source.enter()).then_some(Source::Mapped(source)))
    }

    async fn open(
        &mut self,
        key: u128,
        destination: Option<&Arc<Accelerator>>,
    ) -> Result<Option<Arc<Memory>>> {
        let known = u64::try_from(key).ok().and_then(|number| self.origins.get_mut(&number));
        let known = known.ok_or_else(|| Error::protocol("a loan from an unknown origin"))?;
        let Some(order) = Order::new(&self.end.ring, known.origin.as_ref(), destination) else {
            return Ok(None);
        };
        let (gpu, local) = (order.gpu(), Arc::clone(&self.end.local));
        if let Some((_, memory)) = known.tries.iter().find(|(its, _)| *its == gpu) {
            return Ok(memory.clone());
        }
        let opened = match known.origin {
            None => order.open(&local),
            Some(_) => (self.blocking.spawn_blocking(move || order.open(&local)).await)
                .unwrap_or_else(|_| Err(Error::engine_stopped())),
        };
        let memory = opened.inspect_err(|error| tracing::debug!(%error, "declining loans")).ok();
        if memory.is_none() && matches!(known.origin, Some(Origin::File { .. })) {
            self.end.ring.give_up(way::MAP);
        }
        known.tries.push((gpu, memory.clone()));
        Ok(memory)
    }

    /// Fills leased host memory from `Source::Addresses`. False declines the loan.
    pub(in crate::transport) fn attach(&self, to: &Scatter, from: &[libc::iovec]) -> bool {
        let Err(error) = self.end.ring.attach(to, from) else { return true };
        tracing::debug!(%error, "declining a loan");
        // Only these pages may be out of its reach, as a driver's are.
        if error.raw_os_error() != Some(libc::EFAULT) {
            self.end.ring.give_up(way::ATTACH);
        }
        false
    }
}

impl Drop for Borrower<'_> {
    fn drop(&mut self) {
        let origins = std::mem::take(&mut self.origins);
        if origins.len() > 1 {
            self.blocking.spawn_blocking(move || drop(origins));
        }
        // Only after a panic is a loan still in use.
        let _ = self.end();
    }
}
