//! One attempt to make a path a copy of a served file or folder.

use std::path::Path;
use std::sync::Arc;

use super::context::FetchContext;
use super::download::Download;
use super::source::{OpenSource, open_all};
use super::target::FetchTarget;
use crate::weights::extent::IndexBox;
use crate::weights::files::Output;
use crate::weights::limits;
use crate::weights::manifest::{Contents, Entry, EntryKind};
use crate::weights::messages::{Checksum, ReaderRequest, checksum};
use crate::weights::payload::Placed;
use crate::weights::scope::TaskScope;
use crate::weights::selection::{Pick, Selection};
use crate::weights::storage::{Scratch, Storage};
use crate::weights::stored_file::StoredFile;
use crate::{ErrorKind, Result};

/// The files of a version, and what the output has of them.
struct Wishlist {
    output: Output,
    entries: Vec<Entry>,
    /// The entry of each pick. Empty files have none.
    picked: Vec<usize>,
}

fn storage_in(file: StoredFile, entry: &Entry) -> Storage {
    Storage::in_file(Arc::new(file), 0, &entry.whole, 1)
}

pub(super) async fn attempt(
    context: &Arc<FetchContext>,
    path: &Path,
    scope: TaskScope,
) -> Result<()> {
    let source = open_all(context).await?.sources.swap_remove(0);
    let (path, manifest) = (path.to_owned(), source.manifest.clone());
    context.tally.lock().report.left_out = manifest.left_out;
    let open = move || {
        let (output, entries) = (Output::open(&path, &manifest)?, manifest.entries);
        let picked = (0..entries.len()).filter(|&index| entries[index].bytes() > 0).collect();
        Ok(Arc::new(Wishlist { output, entries, picked }))
    };
    let files = scope.blocking(open).await?;
    let is_folder = source.manifest.contents == Contents::Folder;
    let Err(error) = copy(context, &scope, source, &files).await else { return Ok(()) };
    match error.kind() {
        // The next attempt keeps the folder's other files, and gets this one's new version.
        ErrorKind::FileChanged if is_folder => {
            return Err(error.with_kind(ErrorKind::ChecksumMismatch));
        }
        ErrorKind::FileChanged => {}
        // What has come may be what has filled this disk.
        ErrorKind::Io if error.peer().is_none() => {}
        _ => return Err(error),
    }
    scope.end().await;
    files.output.discard();
    Err(error)
}

async fn copy(
    context: &Arc<FetchContext>,
    scope: &TaskScope,
    source: OpenSource,
    files: &Arc<Wishlist>,
) -> Result<()> {
    let picked = || files.picked.iter().map(|&index| &files.entries[index]);
    let picks = picked()
        .map(|entry| Pick { id: entry.id, extent: IndexBox::whole(&entry.whole) })
        .collect();
    let selection =
        Selection::new(picks, limits::PIECES, |pick, _| Some(&files.entries[files.picked[pick]]))?;
    context.tally.lock().report.len = selection.bytes_of(0..selection.chunks());
    let address = source.noting_failure(context, source.select(&selection)).await?;
    let checksums = source.noting_failure(context, source.checksums(&selection)).await?;

    let (selection, checksums, older) = compare_older(scope, files, selection, checksums).await?;
    let Begun { is_new, was_begun, storages } = begin(scope, files, &selection, &older).await?;
    let names = picked().map(|entry| entry.name.clone()).collect();
    let target = Arc::new(FetchTarget {
        placed: Arc::new(Placed { selection, storages }),
        names,
        checksums: Some(checksums),
    });
    let (own, own_files, own_new) = (Arc::clone(&target), Arc::clone(files), is_new.clone());
    let find = move |index: usize, scratch: &mut Scratch| {
        let part = own.placed.selection.part(index);
        let entry = own_files.picked[part.pick];
        if !own_new[entry] || (was_begun[entry] && own.has(index, scratch)?) {
            return Ok(true);
        }
        // The older file has this part. It is checked again, since it may have changed meanwhile.
        let is_copied = older[index]
            && own_files.read_older(entry, &part.extent, scratch)
            && own.matches(index, &scratch.values);
        is_copied
            .then(|| own.placed.storages[part.pick].write(&part.extent, scratch))
            .transpose()
            .map(|_| is_copied)
    };
    let has = scope.map(target.placed.selection.parts(), find).await?;

    // The publisher keeps checksums for as long as a file's size and time stay the same. A stale one shows when its
    // part is fetched. If some part is not fetched, the publisher must read the files again to be sure.
    let (address_again, confirms) = (source.address.clone(), has.contains(&true));
    let downloaded =
        Download::new(context, scope, target, &has).run(source, address, confirms).await;
    if downloaded.as_ref().is_err_and(|error| error.kind() == ErrorKind::ChecksumMismatch) {
        let _ = have_checksums_renewed(context, &address_again).await;
    }
    downloaded?;
    let files = Arc::clone(files);
    scope.blocking(move || files.output.commit(&files.entries, &is_new)).await
}

async fn have_checksums_renewed(context: &FetchContext, address: &str) -> Result<()> {
    OpenSource::open(context, address).await?.channel.ask(&ReaderRequest::Confirm).await
}

impl Wishlist {
    /// Reads from the file that has the entry's name now. False if that is missing or too short.
    fn read_older(&self, entry: usize, extent: &IndexBox, scratch: &mut Scratch) -> bool {
        let entry = &self.entries[entry];
        storage_in(StoredFile::Complete(self.output.path_of(entry)), entry)
            .read(extent, scratch)
            .is_ok()
    }
}

/// Says for each part whether the file that it will replace has it. It gives the selection and checksums back.
async fn compare_older(
    scope: &TaskScope,
    files: &Arc<Wishlist>,
    selection: Selection,
    checksums: Vec<Checksum>,
) -> Result<(Selection, Vec<Checksum>, Vec<bool>)> {
    let shared = Arc::new((selection, checksums));
    let (own, files) = (Arc::clone(&shared), Arc::clone(files));
    let compare = move |index: usize, scratch: &mut Scratch| {
        let (selection, checksums) = &*own;
        let part = selection.part(index);
        Ok(files.read_older(files.picked[part.pick], &part.extent, scratch)
            && checksum(&scratch.values) == checksums[index])
    };
    let older = scope.map(shared.0.parts(), compare).await?;
    let (selection, checksums) = Arc::unwrap_or_clone(shared);
    Ok((selection, checksums, older))
}

struct Begun {
    /// For each entry: whether it must be written, and whether an earlier pull had begun to.
    is_new: Vec<bool>,
    was_begun: Vec<bool>,
    /// For each pick.
    storages: Vec<Storage>,
}

/// Makes room for each file that is not right already.
async fn begin(
    scope: &TaskScope,
    files: &Arc<Wishlist>,
    selection: &Selection,
    older: &[bool],
) -> Result<Begun> {
    let mut differs = vec![false; files.entries.len()];
    for (pick, &entry) in files.picked.iter().enumerate() {
        differs[entry] = older[selection.parts_of_pick(pick)].contains(&false);
    }
    let own = Arc::clone(files);
    let begin = move |index: usize, _: &mut Scratch| {
        let (entry, output) = (&own.entries[index], &own.output);
        let is_new = entry.kind != EntryKind::Folder
            && (differs[index] || output.older_len(entry) != Some(entry.bytes()));
        Ok((is_new, is_new && output.begin(entry)?))
    };
    let (is_new, was_begun): (Vec<_>, _) =
        scope.map(files.entries.len(), begin).await?.into_iter().unzip();
    let storage = |&index: &usize| {
        let (entry, output) = (&files.entries[index], &files.output);
        let path = output.path_of(entry);
        storage_in(
            if is_new[index] {
                StoredFile::Partial(output.partial_of(entry), path)
            } else {
                StoredFile::Complete(path)
            },
            entry,
        )
    };
    Ok(Begun { storages: files.picked.iter().map(storage).collect(), is_new, was_begun })
}
