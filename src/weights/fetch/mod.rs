//! The reader's side: fetching into tensors, pulling to a path, and asking what a source has.
//!
//! A fetch runs as a task on this layer's thread, in a scope that the caller's future ends when it is dropped.

mod board;
mod context;
mod download;
mod matching;
mod options;
mod pace;
mod pull;
mod source;
mod target;
mod tensors;

use std::collections::BTreeMap;
use std::collections::hash_map::Entry as MapEntry;
use std::path::PathBuf;
use std::sync::Arc;

use self::context::FetchContext;
use self::matching::Destinations;
pub use self::options::{FetchOptions, FetchReport, Fetched};
use self::source::Answered;
use super::channel::MessageChannel;
use super::dtype::DType;
use super::messages::{Offered, ReaderRequest};
use super::scope::EndOnDrop;
use super::shared::Handles;
use super::tensor::Tensor;
use crate::{Error, ErrorKind, Result};

/// What one version holds, from [`Weights::describe`](super::Weights::describe).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The version's number.
    pub version: u64,
    /// In the order in which they were published.
    pub tensors: Vec<TensorInfo>,
    /// What the first source has [added](super::PublishOptions::metadata).
    pub metadata: BTreeMap<String, String>,
    identities: Vec<u128>,
}

/// One tensor of a [`Description`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name exactly as the peer gave it, so escape it before printing it.
    pub name: String,
    /// The type of its values.
    pub dtype: DType,
    /// The shape of the whole tensor, however it is sharded.
    pub shape: Vec<u64>,
    /// The index of an earlier tensor that is this very one under another name.
    pub tied_to: Option<usize>,
}

pub(super) async fn fetch(
    handles: Arc<Handles>,
    sources: Vec<String>,
    name: &str,
    into: Vec<(String, Tensor)>,
    options: FetchOptions,
) -> Result<Fetched> {
    let mut context = FetchContext::new(&handles.shared.buffers, sources, name, true, options)?;
    context.wanted.entries =
        context.options.takes_subset.then(|| into.iter().map(|(name, _)| name.clone()).collect());
    let (context, scope) = (Arc::new(context), EndOnDrop(handles.shared.scope.child()));
    let (own, own_scope, shared) =
        (Arc::clone(&context), scope.0.clone(), Arc::clone(&handles.shared));
    let fetching = scope.0.spawn(async move {
        let destinations = Destinations::new(into)?;
        own.retry(&own_scope, |scope| tensors::attempt(&shared, &own, &destinations, scope))
            .await?;
        if own.options.shares {
            shared.note_sharing(destinations.addresses, own_scope);
        }
        Ok(())
    });
    let ended = conclude(fetching.await, &context, scope, handles).await;
    ended.map_err(|error| if context.tally.lock().has_written { error.as_spoilt() } else { error })
}

pub(super) async fn pull(
    handles: Arc<Handles>,
    source: String,
    name: &str,
    path: PathBuf,
    options: FetchOptions,
) -> Result<Fetched> {
    let context =
        Arc::new(FetchContext::new(&handles.shared.buffers, vec![source], name, false, options)?);
    let scope = EndOnDrop(handles.shared.scope.child());
    let (own, own_scope) = (Arc::clone(&context), scope.0.clone());
    let pulling = scope.0.spawn(async move {
        own.retry(&own_scope, |scope| pull::attempt(&own, &path, scope)).await
    });
    conclude(pulling.await, &context, scope, handles).await
}

async fn conclude(
    ended: Result<()>,
    context: &FetchContext,
    scope: EndOnDrop,
    _handles: Arc<Handles>,
) -> Result<Fetched> {
    if ended.is_err() || !context.options.shares {
        scope.0.end().await;
    }
    ended.map(|()| Fetched {
        report: context.tally.lock().report,
        uploads: context.uploads.clone(),
        scope,
        _handles,
    })
}

pub(super) async fn describe(
    handles: &Handles,
    sources: Vec<String>,
    name: &str,
    options: FetchOptions,
) -> Result<Description> {
    let context = FetchContext::new(&handles.shared.buffers, sources, name, true, options)?;
    let scope = EndOnDrop(handles.shared.scope.child());
    let own_scope = scope.0.clone();
    let describing = async move {
        context
            .retry(&own_scope, |_| async { source::open_all(&context).await.and_then(merge) })
            .await
    };
    scope.0.spawn(describing).await
}

/// Every source must have answered, since each may have tensors that no other has.
fn merge(Answered { sources, missing }: Answered) -> Result<Description> {
    missing.map_or(Ok(()), Err)?;
    let (mut tensors, mut by_name) = (Vec::<TensorInfo>::new(), foldhash::HashMap::default());
    for source in &sources {
        let mut by_id = foldhash::HashMap::default();
        for entry in &source.manifest.entries {
            let (name, dtype, shape) = (&entry.name, entry.dtype, entry.whole.to_vec());
            let is_alike =
                |index: &usize| (tensors[*index].dtype, &tensors[*index].shape) == (dtype, &shape);
            let index = match by_name.entry(name) {
                MapEntry::Occupied(known) if is_alike(known.get()) => *known.get(),
                MapEntry::Occupied(_) => {
                    return Err(Error::invalid(format!(
                        "tensor {name:?}: the sources differ in its type or shape"
                    )));
                }
                MapEntry::Vacant(place) => {
                    let tied_to = by_id.get(&entry.id).copied().filter(is_alike);
                    tensors.push(TensorInfo { name: name.clone(), dtype, shape, tied_to });
                    *place.insert(tensors.len() - 1)
                }
            };
            by_id.entry(entry.id).or_insert(index);
        }
    }
    let first = &sources[0].manifest;
    let identities = sources.iter().map(|source| source.manifest.identity).collect();
    Ok(Description {
        version: first.version,
        tensors,
        identities,
        metadata: first.metadata.clone(),
    })
}

pub(super) async fn list(
    handles: &Handles,
    source: String,
    name: Option<&str>,
) -> Result<Vec<Offered>> {
    match MessageChannel::connect(&handles.shared.buffers, &source).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        channel => channel?.ask(&ReaderRequest::List(name.map(String::from))).await,
    }
}
