//! The publisher's calls, and `Publication`, which stands for what they offer.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::catalog::Catalog;
use super::files::{FileTree, Links, PoolFolder, ServedPath};
use super::limits;
use super::manifest::{Contents, Entry, Manifest, check_entries};
use super::scope::{EndOnDrop, TaskScope};
use super::shared::{Handles, WeightsState};
use super::storage::{Medium, Storage};
use super::swarm::ServedVersion;
use super::tensor::{Tensor, find_ties};
use super::version::{DeltaBase, Unread, Version, record};
use crate::Result;

/// How to publish tensors.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PublishOptions {
    version: Option<u64>,
    skips_checksums: bool,
    keeps_deltas: bool,
    metadata: BTreeMap<String, String>,
}

impl PublishOptions {
    /// With checksums, and as the version after the newest that this name has had. The first is 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// Publishes as this version.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Reads nothing beforehand. The caller promises not to write the tensors until it has withdrawn them.
    pub fn without_checksums(self) -> Self {
        Self { skips_checksums: true, ..self }
    }

    /// Keeps a copy of the tensors in host memory, and offers what has changed since the copy before. The copy
    /// is freed when the name is published without this. Deltas always have checksums.
    pub fn deltas(self) -> Self {
        Self { keeps_deltas: true, ..self }
    }

    /// Adds a text that readers find in the version's [`Description`](super::Description).
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }
}

type Removal = Box<dyn FnOnce(&Catalog) + Send>;

/// Something that readers can fetch. Dropping it withdraws it, and returns once none of its bytes can leave.
#[must_use = "dropping a publication withdraws it"]
pub struct Publication {
    version: u64,
    /// Takes it out of the catalog. It is run only once, since the name may be published again.
    removal: Mutex<Option<Removal>>,
    scope: EndOnDrop,
    handles: Arc<Handles>,
}

impl Publication {
    fn new(
        handles: &Arc<Handles>,
        scope: EndOnDrop,
        version: u64,
        removal: impl FnOnce(&Catalog) + Send + 'static,
    ) -> Self {
        Self {
            version,
            removal: Mutex::new(Some(Box::new(removal))),
            scope,
            handles: Arc::clone(handles),
        }
    }

    /// Its version. That of a file or a folder is 0.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Ends it, and fails the fetches that are under way. It begins at the call, and the future is a fence: when it
    /// ends, no later contents can leave.
    ///
    /// Cancel-safe: call it again to wait again.
    pub fn withdraw(&self) -> impl Future<Output = ()> + Send + use<> {
        let removal = self.removal.lock().take();
        removal.into_iter().for_each(|remove| remove(&self.handles.shared.catalog));
        self.scope.0.end()
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        drop(self.withdraw());
    }
}

impl fmt::Debug for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publication").field("version", &self.version).finish_non_exhaustive()
    }
}

pub(super) async fn tensors(
    handles: &Arc<Handles>,
    name: &str,
    tensors: Vec<(String, Tensor)>,
    options: PublishOptions,
) -> Result<Publication> {
    crate::api::check_name(name)?;
    let (scope, name) = (EndOnDrop(handles.shared.scope.child()), name.to_owned());
    let making =
        make_version(Arc::clone(&handles.shared), scope.0.clone(), name.clone(), tensors, options);
    let version = scope.0.spawn(making).await?;
    let number = version.manifest.version;
    handles.shared.catalog.add_version(&name, ServedVersion::new(version, scope.0.clone()))?;
    Ok(Publication::new(handles, scope, number, move |catalog| {
        catalog.remove_version(&name, number)
    }))
}

async fn make_version(
    shared: Arc<WeightsState>,
    scope: TaskScope,
    name: String,
    tensors: Vec<(String, Tensor)>,
    options: PublishOptions,
) -> Result<Version> {
    tensors.iter().try_for_each(|(name, tensor)| tensor.check(name))?;
    let (ties, is_staged) = (
        find_ties(&tensors),
        !tensors.iter().all(|(_, tensor)| {
            tensor.is_dense() && tensor.layout.strides.iter().all(|&stride| stride >= 0)
        }),
    );
    let place = |((name, tensor), id): ((String, Tensor), usize)| {
        let entry = Entry::of_tensor(name, id, &tensor);
        let layout = entry.layout_in(&tensor);
        (entry, Storage { medium: Medium::Memory(tensor.region), layout })
    };
    let (entries, storages): (Vec<_>, Vec<_>) = tensors.into_iter().zip(ties).map(place).unzip();
    check_entries(&entries)?;

    let is_distinct = |index: usize| entries[index].id as usize == index;
    let distinct = || (0..entries.len()).filter(|&index| is_distinct(index));
    let (version, bases) = {
        let mut all = shared.history.lock();
        // A program may use each name only once, as Ray does. Only such names are forgotten.
        if all.len() >= limits::REMEMBERED_NAMES && all.len().is_power_of_two() {
            all.retain(|_, history| history.newest > 1 || !history.bases.is_empty());
        }
        let history = all.entry(name).or_default();
        let version = options.version.unwrap_or(history.newest.saturating_add(1));
        let mut older = std::mem::take(&mut history.bases);
        for entry in distinct().filter(|_| options.keeps_deltas).map(|index| &entries[index]) {
            let kept = older.remove(&entry.name).filter(|base| base.suits(entry));
            history.bases.insert(
                entry.name.clone(),
                kept.unwrap_or_else(|| Arc::new(DeltaBase::new(entry))),
            );
        }
        history.newest = history.newest.max(version);
        (version, history.bases.clone())
    };
    let has_checksums = !options.skips_checksums || options.keeps_deltas;
    let mut records = Vec::new();
    if has_checksums {
        let unread = |index: usize| Unread {
            entry: entries[index].clone(),
            storage: storages[index].clone(),
            base: bases.get(&entries[index].name).cloned(),
        };
        let mut read = record(&scope, distinct().map(unread).collect()).await?.into_iter();
        records
            .extend((0..entries.len()).map(|index| {
                is_distinct(index).then(|| read.next()).flatten().unwrap_or_default()
            }));
    }
    let manifest = Manifest {
        version,
        identity: crate::id::random()?,
        is_path: false,
        contents: Contents::Tensors,
        entries,
        has_checksums,
        has_deltas: false,
        is_staged,
        left_out: 0,
        metadata: options.metadata,
    };
    Ok(Version::new(manifest, storages, records))
}

pub(super) async fn path(
    handles: &Arc<Handles>,
    name: &str,
    path: PathBuf,
    links: Links,
) -> Result<(Publication, FileTree)> {
    crate::api::check_name(name)?;
    let (scope, name) = (EndOnDrop(handles.shared.scope.child()), name.to_owned());
    let served = ServedPath::new(path, links, scope.0.clone());
    let tree = crate::runtime::wakers::guarded(served.scan()).await?;
    handles.shared.catalog.add_path(&name, served)?;
    Ok((Publication::new(handles, scope, 0, move |catalog| catalog.remove_path(&name)), tree))
}

pub(super) fn pools(handles: &Arc<Handles>, folder: PathBuf) -> Result<Publication> {
    let scope = EndOnDrop(handles.shared.scope.child());
    handles.shared.catalog.add_pools(PoolFolder::new(folder, scope.0.clone()))?;
    Ok(Publication::new(handles, scope, 0, Catalog::remove_pools))
}
