//! Pulls what the peer offers. A failure of any method only declines the offer, so one fallback serves
//! seccomp, a driver's pages and a hidden GPU alike. Only the lane's reader calls this.

use std::cell::RefCell;
use std::collections::HashMap;
use std::iter::once;
use std::sync::Arc;

use super::export::{ADDRESSES, Export};
use super::imports::{ImportRequest, Imports};
use super::method;
use super::ring::Ring;
use crate::device::OpenDevice;
use crate::error::{Error, Result};
use crate::limits;
use crate::memory::{Memory, Scatter, fits};
use crate::sync::OfferSlot;
use crate::transport::stream::copier::{Copier, PayloadOutcome};
use crate::wire::{Extent, ExtentTable, codec};

pub(super) struct Puller {
    ring: Arc<Ring>,
    imports: Arc<Imports>,
    exports: RefCell<HashMap<u64, KnownExport>>,
}

#[derive(Default)]
struct KnownExport {
    /// `None` stands for the peer's own addresses.
    export: Option<Export>,
    /// Each try at opening it, by our GPU.
    tries: Vec<(Option<u32>, Option<Arc<Memory>>)>,
}

/// An offer that we have begun. Dropping it ends the offer, which matters after an error or a panic.
struct BegunOffer<'a>(&'a OfferSlot, u64);

impl Drop for BegunOffer<'_> {
    fn drop(&mut self) {
        self.0.end(self.1);
    }
}

impl Puller {
    pub(super) fn new(ring: &Arc<Ring>, imports: &Arc<Imports>) -> Self {
        let exports = RefCell::new([(ADDRESSES, KnownExport::default())].into());
        Self { ring: Arc::clone(ring), imports: Arc::clone(imports), exports }
    }

    pub(super) fn learn(&self, number: u64, mut body: &[u8]) -> Result<()> {
        let (export, mut exports) = (codec::decode(&mut body)?, self.exports.borrow_mut());
        if export.is_none() || exports.len() > limits::EXPORTS || exports.contains_key(&number) {
            return Err(Error::protocol("an export that is cut short, repeated or one too many"));
        }
        exports.insert(number, KnownExport { export, tries: Vec::new() });
        Ok(())
    }

    /// Ends once this lane has let go of the export's memory.
    pub(super) async fn forget(&self, number: u64, copier: &Copier) {
        let tries =
            self.exports.borrow_mut().remove(&number).into_iter().flat_map(|known| known.tries);
        let opened = tries.filter_map(|(_, memory)| Arc::into_inner(memory?));
        let _ = copier.off_thread(move || opened.for_each(Memory::free_here)).await;
    }

    /// As `ZeroCopy::pull`.
    pub(super) async fn pull(
        &self,
        tag: u64,
        table: ExtentTable<'_>,
        to: Scatter,
        copier: &Copier,
    ) -> Result<PayloadOutcome> {
        let slot = self.ring.their_offer(tag);
        if slot.begin(tag) {
            let _begun = BegunOffer(slot, tag);
            let outcome = if to.remaining() == 0 {
                PayloadOutcome::Declined
            } else if self.ring.can_pull(method::ATTACH)
                && table.keys().all(|key| key.0 == ADDRESSES.into())
            {
                self.pull_by_address(table, to, copier).await
            } else {
                // Mapping takes long enough for the peer to have given up.
                match self.map(table, to.device(), copier).await?.filter(|_| !slot.is_over(tag)) {
                    Some(source) => copier.fill(source, to).await,
                    None => PayloadOutcome::Declined,
                }
            };
            // The copy counts only if we are the one to end the offer.
            if slot.end(tag) {
                // After a failure, it may have been the source that could not be read.
                return Ok(if let PayloadOutcome::Failed(_) = outcome {
                    PayloadOutcome::Declined
                } else {
                    outcome
                });
            }
        }
        // A lane that stops takes its offers back too, and their slices go again.
        if self.ring.has_peer_closed() {
            return Err(Error::connection_lost("a lane was closed by the peer"));
        }
        Ok(PayloadOutcome::Withdrawn)
    }

    async fn pull_by_address(
        &self,
        table: ExtentTable<'_>,
        mut to: Scatter,
        copier: &Copier,
    ) -> PayloadOutcome {
        let len = to.remaining();
        copier.count(len);
        // The kernel's copy fails cleanly on a page that faults, but must not wait for a disk here.
        if !to.may_block() {
            return match to.enter() {
                false => PayloadOutcome::Fenced,
                true if self.attach(table, &to) => PayloadOutcome::InPlace,
                true => PayloadOutcome::Declined,
            };
        }
        match copier.staging(&to).await.map(|buffer| buffer.scatter(len)) {
            Ok(staged) if self.attach(table, &staged) => copier.fill(staged, to).await,
            _ => PayloadOutcome::Declined,
        }
    }

    /// Fills leased host memory from the peer's addresses. False if that fails.
    fn attach(&self, table: ExtentTable<'_>, to: &Scatter) -> bool {
        let from = table.extents().map(|extent| libc::iovec {
            iov_base: std::ptr::without_provenance_mut(extent.offset as usize),
            iov_len: extent.len as usize,
        });
        let Err(error) = self.ring.attach(to, &from.collect::<Vec<_>>()) else { return true };
        self.imports.fallbacks.no_host_pull(&error);
        // After `EFAULT` it may be only these pages that are out of reach, as a driver's are.
        if error.raw_os_error() != Some(libc::EFAULT) {
            self.ring.give_up(method::ATTACH);
        }
        false
    }

    /// The offered bytes, leased, in our own mappings of the peer's regions. `None` declines the offer.
    async fn map(
        &self,
        table: ExtentTable<'_>,
        to: Option<&Arc<OpenDevice>>,
        copier: &Copier,
    ) -> Result<Option<Scatter>> {
        let mut memories = Vec::new();
        for key in table.keys() {
            let Some(memory) = self.open(key.0, to, copier).await? else { return Ok(None) };
            memories.push(memory);
        }
        if !table
            .extents()
            .all(|at| fits(at.offset, at.len.into(), memories[usize::from(at.key)].len()))
        {
            return Err(Error::protocol("a pull offer that reaches outside its export"));
        }
        let (mut source, range) = (Scatter::default(), |at: Extent| (at.offset, at.len.into()));
        match memories.as_slice() {
            [memory] => source.extend(memory, table.extents().map(range)),
            _ => table
                .extents()
                .for_each(|at| source.extend(&memories[usize::from(at.key)], once(range(at)))),
        }
        Ok(source.enter().then_some(source))
    }

    async fn open(
        &self,
        key: u128,
        to: Option<&Arc<OpenDevice>>,
        copier: &Copier,
    ) -> Result<Option<Arc<Memory>>> {
        let number =
            u64::try_from(key).ok().filter(|number| self.exports.borrow().contains_key(number));
        let number =
            number.ok_or_else(|| Error::protocol("a pull offer from an unknown export"))?;
        let export = self.exports.borrow()[&number].export.clone();
        let Some(request) = ImportRequest::new(&self.ring, export.as_ref(), to) else {
            return Ok(None);
        };
        let (gpu, imports) = (request.gpu(), Arc::clone(&self.imports));
        if let Some((_, memory)) =
            self.exports.borrow()[&number].tries.iter().find(|(its, _)| *its == gpu)
        {
            return Ok(memory.clone());
        }
        let opened = match export {
            None => request.open(&imports),
            Some(_) => copier.off_thread(move || request.open(&imports)).await.flatten(),
        };
        let log = |error: &Error| match export {
            None | Some(Export::File { .. }) => self.imports.fallbacks.no_host_pull(error),
            Some(_) => self.imports.fallbacks.no_import(error),
        };
        let memory = opened.inspect_err(log).ok();
        if memory.is_none() && matches!(export, Some(Export::File { .. })) {
            self.ring.give_up(method::MAP);
        }
        self.exports
            .borrow_mut()
            .entry(number)
            .and_modify(|known| known.tries.push((gpu, memory.clone())));
        Ok(memory)
    }
}

impl Drop for Puller {
    /// Unmapping a peer's regions can take long, and this is an I/O thread.
    fn drop(&mut self) {
        let exports = self.exports.take();
        if exports.len() > 1 {
            self.imports.allocator.release(move || {
                drop(exports);
                None::<()>
            });
        }
    }
}
