//! A name that follows a path. Each reader gets a *snapshot*: a version made of what is at the path then.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::safetensors;
use super::tree::{FileTree, Links, TreeItem};
use crate::Result;
use crate::weights::dtype::DType;
use crate::weights::manifest::{Contents, Entry, EntryKind, Manifest, check_entries};
use crate::weights::scope::TaskScope;
use crate::weights::storage::Storage;
use crate::weights::stored_file::{self, FileStamp, StoredFile};
use crate::weights::swarm::ServedVersion;
use crate::weights::version::{PieceRecord, Unread, Version, digest, record};

pub(in crate::weights) struct ServedPath {
    path: PathBuf,
    links: Links,
    scope: TaskScope,
    /// As files, and as tensors. Readers that come together wait here for one snapshot, and so form one swarm.
    last: [Mutex<Option<Snapshot>>; 2],
}

/// Where an entry's bytes are: in which version of which file, and from which offset to which.
type FileRange = (FileStamp, (i64, i64), u64, u64);

struct Snapshot {
    tree: Arc<FileTree>,
    served: Arc<ServedVersion>,
    /// So that the next snapshot reads only the files that have changed.
    records: HashMap<FileRange, Arc<[PieceRecord]>>,
}

fn stored(tree: &FileTree, item: &TreeItem) -> Result<StoredFile> {
    let TreeItem { name, path, stamp, .. } = item.clone();
    let keep_open = || {
        stored_file::open(&path, false)
            .map(Arc::new)
            .map_err(|error| stored_file::failed("read", name.as_ref(), error))
    };
    let kept_open = (tree.contents == Contents::File).then(keep_open).transpose()?;
    Ok(StoredFile::Served { name, path, stamp, kept_open })
}

/// It blocks.
fn entries_of(tree: &FileTree, as_tensors: bool) -> Result<Vec<(Unread, FileRange)>> {
    let mut entries = Vec::new();
    let mut add = |item: &TreeItem, file: &Arc<StoredFile>, offset: u64, entry: Entry| {
        let storage =
            Storage::in_file(Arc::clone(file), offset, &entry.pieces().shape, entry.dtype.size());
        let (range, id) =
            ((item.stamp, item.changed_at, offset, offset + entry.bytes()), entries.len() as u32);
        entries.push((Unread { entry: Entry { id, ..entry }, storage, base: None }, range));
    };
    if as_tensors {
        for item in safetensors::model_files(tree, |item| stored(tree, item))? {
            let file = Arc::new(stored(tree, item)?);
            for tensor in safetensors::tensors_in(item, &file)? {
                add(
                    item,
                    &file,
                    tensor.offset,
                    Entry::contiguous(tensor.name, tensor.dtype, &tensor.shape),
                );
            }
        }
    } else {
        for item in &tree.items {
            let len = if item.kind == EntryKind::Folder { 0 } else { item.stamp.len };
            let entry = Entry {
                kind: item.kind,
                ..Entry::contiguous(item.name.clone(), DType::U8, &[len])
            };
            add(item, &Arc::new(stored(tree, item)?), 0, entry);
        }
    }
    Ok(entries)
}

impl ServedPath {
    pub(in crate::weights) fn new(path: PathBuf, links: Links, scope: TaskScope) -> Arc<Self> {
        Arc::new(Self { path, links, scope, last: Default::default() })
    }

    pub(in crate::weights) async fn scan(&self) -> Result<FileTree> {
        let (path, links) = (self.path.clone(), self.links);
        self.scope.blocking(move || FileTree::scan(path, links)).await
    }

    pub(super) fn has_readers(self: &Arc<Self>) -> bool {
        let is_read = |last: &Option<Snapshot>| {
            last.as_ref().is_some_and(|last| Arc::strong_count(&last.served) > 1)
        };
        Arc::strong_count(self) > 1
            || self.last.iter().any(|last| last.try_lock().map_or(true, |last| is_read(&last)))
    }

    /// It goes on if its reader leaves, so that one who keeps coming back gets it in the end.
    pub(in crate::weights) async fn snapshot(
        self: Arc<Self>,
        as_tensors: bool,
    ) -> Result<Arc<ServedVersion>> {
        self.scope.clone().spawn(async move { self.refresh(as_tensors).await }).await
    }

    async fn refresh(&self, as_tensors: bool) -> Result<Arc<ServedVersion>> {
        let mut last = self.last[usize::from(as_tensors)].lock().await;
        let tree = Arc::new(self.scan().await?);
        last.take_if(|last| last.served.is_stale());
        if let Some(last) = last.as_ref().filter(|last| last.tree == tree) {
            return Ok(Arc::clone(&last.served));
        }
        let own = Arc::clone(&tree);
        let found = self.scope.blocking(move || entries_of(&own, as_tensors)).await?;
        let entries: Vec<_> = found.iter().map(|(unread, _)| unread.entry.clone()).collect();
        check_entries(&entries)?;
        let (storages, ranges): (Vec<_>, Vec<_>) =
            found.iter().map(|(unread, range)| (unread.storage.clone(), *range)).unzip();
        let mut known = last.take().map(|last| last.records).unwrap_or_default();
        let (unread, new): (Vec<_>, Vec<_>) =
            found.into_iter().filter(|(_, range)| !known.contains_key(range)).unzip();
        known.extend(new.into_iter().zip(record(&self.scope, unread).await?));
        let records: Vec<_> = ranges.iter().map(|range| Arc::clone(&known[range])).collect();
        let manifest = Manifest {
            version: 0,
            identity: digest(&entries, &records),
            contents: if as_tensors { Contents::Tensors } else { tree.contents },
            entries,
            has_checksums: true,
            has_deltas: false,
            is_path: true,
            is_staged: true,
            metadata: Default::default(),
            left_out: tree.left_out.len() as u64,
        };
        let served = ServedVersion::new(
            Version::new(manifest, storages, records.clone()),
            self.scope.clone(),
        );
        *last = Some(Snapshot {
            tree,
            served: Arc::clone(&served),
            records: ranges.into_iter().zip(records).collect(),
        });
        Ok(served)
    }
}
