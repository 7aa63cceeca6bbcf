//! One attempt to fetch a version into tensors.

use std::net::IpAddr;
use std::sync::Arc;

use futures::future::try_join_all;

use super::context::FetchContext;
use super::download::Download;
use super::matching::{Assignment, Destinations, Matched, tied_only_here};
use super::source::{Answered, OpenSource, open_all};
use super::target::FetchTarget;
use crate::weights::messages::Checksum;
use crate::weights::payload::Placed;
use crate::weights::scope::TaskScope;
use crate::weights::shared::WeightsState;
use crate::{Error, ErrorKind, Result};

pub(super) async fn attempt(
    shared: &WeightsState,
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
    let matched = match destinations.match_with(&sources, preferred, context.options.takes_subset) {
        // If a tensor or a slice is lacking, a source that did not answer is the likely cause.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(missing.unwrap_or_else(|| Error::invalid(error.to_string())));
        }
        matched => matched?,
    };
    compare_ties(context, &sources, &matched).await?;

    // Every source is asked for its checksums before any byte moves, since it may find that it has changed.
    let mut preparing = Vec::new();
    for (source, assignment) in sources.iter().zip(matched.to_fetch) {
        preparing.push(source.noting_failure(context, prepare(context, source, assignment)));
    }
    let targets = try_join_all(preparing).await?;
    let selections = targets.iter().map(|(target, _)| &target.placed.selection);
    context.tally.lock().report.len =
        selections.map(|selection| selection.bytes_of(0..selection.chunks())).sum();
    shared.stop_sharing(&destinations.addresses).await;

    let mut downloads = Vec::new();
    for (source, (target, address)) in sources.into_iter().zip(targets) {
        let (count, scope) = (target.placed.selection.parts(), &scope);
        downloads.extend((count > 0).then_some(async move {
            let has = match &target.checksums {
                Some(_) if is_retry => {
                    let own = Arc::clone(&target);
                    scope.map(count, move |index, scratch| own.has(index, scratch)).await?
                }
                Some(_) if source.manifest.has_deltas => {
                    source
                        .noting_failure(context, target.patch_all(context, scope, &source))
                        .await?
                }
                _ => vec![false; count],
            };
            Download::new(context, scope, target, &has).run(source, address, false).await
        }));
    }
    try_join_all(downloads).await.map(drop)
}

/// Also gives our address, as the source sees it.
async fn prepare(
    context: &FetchContext,
    source: &OpenSource,
    assignment: Assignment<'_>,
) -> Result<(Arc<FetchTarget>, IpAddr)> {
    let (selection, names) = (assignment.selection()?, assignment.names());
    let address = source.select(&selection).await?;
    // Nothing that a sharer sends is believed without them.
    let verifies = source.manifest.has_checksums || context.options.shares;
    let checksums = if verifies { Some(source.checksums(&selection).await?) } else { None };
    let placed = Arc::new(Placed { selection, storages: assignment.storages });
    Ok((Arc::new(FetchTarget { placed, names, checksums }), address))
}

/// Checks that tensors which are tied only here have the same values at the sources.
async fn compare_ties(
    context: &FetchContext,
    sources: &[OpenSource],
    matched: &Matched<'_>,
) -> Result<()> {
    let mut asking = Vec::new();
    for (source, assignment) in sources.iter().zip(&matched.to_compare) {
        asking.push(source.noting_failure(context, checksums_by_pick(source, assignment)));
    }
    let checksums = try_join_all(asking).await?;
    let (values, name) = (
        |(source, pick): (usize, usize)| &checksums[source][pick],
        |(source, pick): (usize, usize)| matched.to_compare[source].names().swap_remove(pick),
    );
    let differing = matched.pairs.iter().find(|[first, second]| values(*first) != values(*second));
    differing.map_or(Ok(()), |&[first, second]| Err(tied_only_here(&name(second), &name(first))))
}

async fn checksums_by_pick(
    source: &OpenSource,
    assignment: &Assignment<'_>,
) -> Result<Vec<Vec<Checksum>>> {
    let selection = assignment.selection()?;
    if selection.parts() == 0 {
        return Ok(Vec::new());
    }
    source.select(&selection).await?;
    let checksums = source.checksums(&selection).await?;
    Ok((0..selection.picks().count())
        .map(|pick| checksums[selection.parts_of_pick(pick)].to_vec())
        .collect())
}
