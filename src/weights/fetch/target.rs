//! The receiving end of one selection: checks parts against their checksums, and puts them in place.

use std::sync::Arc;

use super::context::FetchContext;
use super::source::OpenSource;
use crate::weights::delta;
use crate::weights::messages::{Checksum, Deltas, ReaderRequest, checksum};
use crate::weights::payload::Placed;
use crate::weights::scope::TaskScope;
use crate::weights::storage::Scratch;
use crate::weights::version::mismatch;
use crate::{Error, Region, Result};

pub(super) struct FetchTarget {
    pub(super) placed: Arc<Placed>,
    /// The name of each pick's entry.
    pub(super) names: Vec<String>,
    /// One for each part, unless the fetch does without them.
    pub(super) checksums: Option<Vec<Checksum>>,
}

impl FetchTarget {
    pub(super) fn matches(&self, index: usize, values: &[u8]) -> bool {
        self.checksums.as_ref().is_some_and(|checksums| checksums[index] == checksum(values))
    }

    /// Whether the part is in place already. It blocks.
    pub(super) fn has(&self, index: usize, scratch: &mut Scratch) -> Result<bool> {
        let part = self.placed.selection.part(index);
        self.placed.storages[part.pick].read(&part.extent, scratch)?;
        Ok(self.matches(index, &scratch.values))
    }

    /// Finishes a part that has arrived, in place or at an offset in a staging buffer. It blocks.
    pub(super) fn accept(
        &self,
        index: usize,
        staged: Option<(&Region, u64)>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let part = self.placed.selection.part(index);
        let is_right = match staged {
            None => self.checksums.is_none() || self.has(index, scratch)?,
            Some((staging, at)) => {
                scratch.values.resize(part.bytes as usize, 0);
                staging.copy_out(at, &mut scratch.values)?;
                self.checksums.is_none() || self.matches(index, &scratch.values)
            }
        };
        if !is_right {
            return Err(mismatch(&self.names[part.pick]));
        }
        staged.map_or(Ok(()), |_| self.placed.storages[part.pick].write(&part.extent, scratch))
    }

    /// Applies a delta to a copy of the part, and keeps the result if it has the new checksum. So a reader needs
    /// no record of which version it holds. It blocks.
    fn patch(
        &self,
        context: &FetchContext,
        index: usize,
        delta: &[u8],
        scratch: &mut Scratch,
    ) -> Result<bool> {
        let part = self.placed.selection.part(index);
        let storage = &self.placed.storages[part.pick];
        storage.read(&part.extent, scratch)?;
        delta::apply(delta, storage.layout.item as usize, &mut scratch.values);
        let is_right = self.matches(index, &scratch.values);
        if is_right && !delta.is_empty() {
            context.tally.lock().has_written = true;
            storage.write(&part.extent, scratch)?;
        }
        Ok(is_right)
    }

    /// Fetches and applies the publisher's deltas, and says for each part whether it is now in place.
    pub(super) async fn patch_all(
        self: &Arc<Self>,
        context: &Arc<FetchContext>,
        scope: &TaskScope,
        source: &OpenSource,
    ) -> Result<Vec<bool>> {
        let (count, mut has) = (self.placed.selection.parts(), Vec::new());
        while let from = has.len()
            && from < count
        {
            let deltas: Deltas = source.channel.ask(&ReaderRequest::Deltas { from }).await?;
            if !(1..=count - from).contains(&deltas.len()) {
                return Err(source.channel.blame(Error::protocol("a page of the wrong length")));
            }
            let bytes: usize = deltas.iter().flatten().map(|delta| delta.len()).sum();
            context.tally.lock().report.from_publishers += bytes as u64;
            let (target, context, len) = (Arc::clone(self), Arc::clone(context), deltas.len());
            let patch = move |nth: usize, scratch: &mut Scratch| {
                deltas[nth]
                    .as_ref()
                    .map_or(Ok(false), |delta| target.patch(&context, from + nth, delta, scratch))
            };
            has.extend(scope.map(len, patch).await?);
            // This reader does not hold the version before, so further deltas would be wasted.
            if bytes > 0 && !has[from..].contains(&true) {
                has.resize(count, false);
            }
        }
        Ok(has)
    }
}
