//! One attempt to fetch a version into tensors.

use std::sync::Arc;

use futures::future::try_join_all;

use super::context::FetchContext;
use super::download::Download;
use super::matching::{Assignment, Destinations, tied_only_here};
use super::source::{Answered, OpenSource, open_all};
use super::target::FetchTarget;
use crate::weights::payload::Placed;
use crate::weights::scope::TaskScope;
use crate::{ErrorKind, Result};

pub(super) async fn attempt(
    context: &Arc<FetchContext>,
    destinations: &Destinations,
    scope: TaskScope,
) -> Result<()> {
    let Answered { mut sources, missing } = open_all(context).await?;
    let (failed, is_retry) = {
        let tally = context.tally.lock();
        (tally.failed.clone(), tally.has_written)
    };
    sources.sort_by_key(|source| failed.contains(&source.address));
    let preferred = sources.partition_point(|source| !failed.contains(&source.address));
    let matched = destinations.match_with(&sources, preferred, context.options.takes_subset);
    // If a tensor or a slice is lacking, a source that did not answer is the likely cause.
    let matched = matched.map_err(|error| {
        missing.filter(|_| error.kind() == ErrorKind::NotFound).unwrap_or_else(|| {
            match error.kind() {
                ErrorKind::NotFound => crate::Error::invalid(error.to_string()),
                _ => error,
            }
        })
    })?;
    try_join_all(
        sources.iter().zip(&matched.to_compare).map(|(source, pairs)| compare(source, pairs)),
    )
    .await?;

    // Every source is asked for its checksums before any byte moves, since it may find that it has changed.
    let prepare = async |(source, assignment): (&OpenSource, Assignment<'_>)| {
        let (selection, names) = (assignment.selection()?, assignment.names());
        let address = source.select(&selection).await?;
        // Nothing that a sharer sends is believed without them.
        let verifies = source.manifest.has_checksums || context.options.shares;
        let checksums = if verifies { Some(source.checksums(&selection).await?) } else { None };
        let placed = Arc::new(Placed { selection, storages: assignment.storages });
        Result::<_>::Ok((Arc::new(FetchTarget { placed, names, checksums }), address))
    };
    let mut preparing = Vec::new();
    for pair in sources.iter().zip(matched.to_fetch) {
        preparing.push(prepare(pair));
    }
    let targets = try_join_all(preparing).await?;
    let selections = targets.iter().map(|(target, _)| &target.placed.selection);
    context.tally.lock().report.len =
        selections.map(|selection| selection.bytes_of(0..selection.chunks())).sum();

    let mut downloads = Vec::new();
    for (source, (target, address)) in sources.into_iter().zip(targets) {
        let (count, scope) = (target.placed.selection.parts(), &scope);
        downloads.extend((count > 0).then_some(async move {
            let has = match &target.checksums {
                Some(_) if source.manifest.has_deltas && !is_retry => {
                    target.patch_all(context, scope, &source).await?
                }
                Some(_) if is_retry => {
                    let own = Arc::clone(&target);
                    scope.map(count, move |index, scratch| own.has(index, scratch)).await?
                }
                _ => vec![false; count],
            };
            Download::new(context, scope, target, &has).run(source, address, false).await
        }));
    }
    try_join_all(downloads).await.map(drop)
}

/// Checks that the two picks of each pair have the same values at the source.
async fn compare(source: &OpenSource, pairs: &Assignment<'_>) -> Result<()> {
    let (selection, names) = (pairs.selection()?, pairs.names());
    if names.is_empty() {
        return Ok(());
    }
    source.select(&selection).await?;
    let checksums = source.checksums(&selection).await?;
    let of = |pick| &checksums[selection.parts_of_pick(pick)];
    let differing = (0..names.len()).step_by(2).find(|&pick| of(pick) != of(pick + 1));
    differing.map_or(Ok(()), |pick| Err(tied_only_here(&names[pick + 1], &names[pick])))
}
