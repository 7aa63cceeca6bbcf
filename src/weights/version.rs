//! One published version: its manifest, where its entries are, and their checksums and deltas.

use std::collections::HashMap;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde_bytes::ByteBuf;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::delta;
use super::layout::{Layout, rearrange};
use super::manifest::{Entry, Manifest};
use super::messages::{Checksum, checksum};
use super::scope::TaskScope;
use super::selection::PiecePart;
use super::storage::{Scratch, Storage};
use crate::{Error, ErrorKind, Result};

/// What a publisher keeps of one piece.
pub(super) struct PieceRecord {
    checksum: Checksum,
    /// A much faster hash, with which the publisher notices its own changes.
    fingerprint: u64,
    delta: Option<Box<[u8]>>,
}

/// One entry's pieces as they were last published, for the next version's deltas.
pub(super) struct DeltaBase {
    entry: Entry,
    pieces: Vec<Mutex<Vec<u8>>>,
}

impl DeltaBase {
    pub(super) fn new(entry: &Entry) -> Self {
        let pieces = (0..entry.pieces().count()).map(|_| Mutex::default()).collect();
        Self { entry: entry.clone(), pieces }
    }

    /// Whether the entry is cut into the same pieces.
    pub(super) fn suits(&self, entry: &Entry) -> bool {
        (self.entry.dtype, &self.entry.held, &self.entry.order)
            == (entry.dtype, &entry.held, &entry.order)
    }

    /// Keeps the new values, and gives their delta from the old ones.
    fn replace(&self, piece: u32, new: &[u8]) -> Option<Box<[u8]>> {
        let (mut old, item) =
            (self.pieces[piece as usize].lock(), self.entry.dtype.size() as usize);
        let delta = (!old.is_empty()).then(|| delta::encode(&old, new, item)).flatten();
        new.clone_into(&mut old);
        delta
    }
}

/// An entry's pieces, which are yet to be read.
pub(super) struct Unread {
    pub(super) entry: Entry,
    pub(super) storage: Storage,
    pub(super) base: Option<Arc<DeltaBase>>,
}

/// Reads every piece of these entries once, and gives each entry's records.
pub(super) async fn record(
    scope: &TaskScope,
    entries: Vec<Unread>,
) -> Result<Vec<Arc<[PieceRecord]>>> {
    let counts: Vec<usize> =
        entries.iter().map(|unread| unread.entry.pieces().count() as usize).collect();
    let firsts: Vec<usize> =
        counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect();
    let read = move |nth: usize, scratch: &mut Scratch| {
        let index = firsts.partition_point(|&first| first <= nth) - 1;
        let (Unread { entry, storage, base }, piece) =
            (&entries[index], (nth - firsts[index]) as u32);
        storage.read(&entry.pieces().extent(piece), scratch)?;
        let values = &scratch.values;
        let delta = base.as_ref().and_then(|base| base.replace(piece, values));
        Ok(PieceRecord { checksum: checksum(values), fingerprint: xxh3_64(values), delta })
    };
    let mut records = scope.map(counts.iter().sum(), read).await?.into_iter();
    Ok(counts.into_iter().map(|count| records.by_ref().take(count).collect()).collect())
}

/// The same for the same entries with the same values, wherever they are served.
pub(super) fn digest(entries: &[Entry], records: &[Arc<[PieceRecord]>]) -> u128 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&crate::wire::codec::encode_body(&entries));
    records
        .iter()
        .flat_map(|records| records.iter())
        .for_each(|piece| _ = hasher.update(&*piece.checksum));
    u128::from_le_bytes(crate::wire::field(hasher.finalize().as_bytes(), 0))
}

pub(super) struct Version {
    pub(super) manifest: Manifest,
    /// These two have an item for each entry. Without checksums, there are no records.
    pub(super) storages: Vec<Storage>,
    pub(super) records: Vec<Arc<[PieceRecord]>>,
    by_name: std::sync::OnceLock<HashMap<String, usize>>,
}

impl Version {
    pub(super) fn new(
        mut manifest: Manifest,
        storages: Vec<Storage>,
        records: Vec<Arc<[PieceRecord]>>,
    ) -> Self {
        manifest.has_deltas =
            records.iter().any(|records| records.iter().any(|piece| piece.delta.is_some()));
        for entry in manifest.entries.iter_mut().filter(|_| !records.is_empty()) {
            let fold = |digest, piece: &PieceRecord| xxh3_64_with_seed(&*piece.checksum, digest);
            entry.digest = Some(records[entry.id as usize].iter().fold(0, fold));
        }
        Self { manifest, storages, records, by_name: Default::default() }
    }

    /// The manifest, with only those of its entries that have these names.
    pub(super) fn manifest_of(&self, names: &[String]) -> Manifest {
        let Manifest { entries: all, .. } = &self.manifest;
        let by_name = self
            .by_name
            .get_or_init(|| all.iter().map(|entry| entry.name.clone()).zip(0..).collect());
        let indices: std::collections::BTreeSet<_> =
            names.iter().filter_map(|name| by_name.get(name)).collect();
        Manifest {
            entries: indices.into_iter().map(|&index| all[index].clone()).collect(),
            metadata: self.manifest.metadata.clone(),
            ..self.manifest
        }
    }

    fn record_of(&self, part: &PiecePart) -> Option<&PieceRecord> {
        self.records.get(part.id)?.get(part.piece as usize)
    }

    /// A whole piece's checksum is on record. For a part of one, we copy the piece, check that the copy is
    /// what was published, and hash the part in that same copy. It blocks.
    pub(super) fn checksum_of(&self, part: &PiecePart, scratch: &mut Scratch) -> Result<Checksum> {
        let (entry, storage) = (&self.manifest.entries[part.id], &self.storages[part.id]);
        let Some(record) = self.record_of(part) else {
            // The publisher has promised not to write.
            storage.read(&part.extent, scratch)?;
            return Ok(checksum(&scratch.values));
        };
        if !part.is_cut {
            return Ok(record.checksum);
        }
        let (piece, item) = (entry.pieces().extent(part.piece), entry.dtype.size());
        storage.read(&piece, scratch)?;
        if xxh3_64(&scratch.values) != record.fingerprint {
            return Err(mismatch(&entry.name));
        }
        scratch.spare.resize(part.bytes as usize, 0);
        let (from, to) = (Layout::packed(&piece, item), Layout::packed(&part.extent, item));
        rearrange(&part.extent, (&scratch.values, &from), (&mut scratch.spare, &to))?;
        Ok(checksum(&scratch.spare))
    }

    /// Reads every entry again. A file's stamp does not show every change, and this does.
    pub(super) async fn confirm(&self, scope: &TaskScope) -> Result<()> {
        let (entries, storages) = (&self.manifest.entries, &self.storages);
        let recorded: Vec<usize> =
            (0..self.records.len()).filter(|&id| !self.records[id].is_empty()).collect();
        let unread = |&id: &usize| Unread {
            entry: entries[id].clone(),
            storage: storages[id].clone(),
            base: None,
        };
        let unread = recorded.iter().map(unread).collect();
        for (now, id) in record(scope, unread).await?.into_iter().zip(recorded) {
            if self.records[id].iter().zip(&*now).any(|(then, now)| then.checksum != now.checksum) {
                return Err(mismatch(&entries[id].name));
            }
        }
        Ok(())
    }

    pub(super) fn delta_of(&self, part: &PiecePart) -> Option<ByteBuf> {
        let (delta, entry) =
            (self.record_of(part)?.delta.as_ref()?, &self.manifest.entries[part.id]);
        let (piece, item) = (entry.pieces().extent(part.piece), entry.dtype.size() as usize);
        Some(
            if part.is_cut {
                delta::narrow(delta, item, &piece, &part.extent)
            } else {
                delta.to_vec()
            }
            .into(),
        )
    }
}

pub(super) fn mismatch(name: &str) -> Error {
    Error::new(
        ErrorKind::ChecksumMismatch,
        format!("{name:?} does not match its checksum: it has changed since it was published"),
    )
}
