//! Finds the tensors in safetensors files. Such a file is a length, that much JSON, and then the values.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;

use serde::Deserialize;

use super::tree::{FileTree, TreeItem};
use crate::weights::dtype::DType;
use crate::weights::limits;
use crate::weights::manifest::{Contents, EntryKind};
use crate::weights::stored_file::StoredFile;
use crate::{Error, Result};

const INDEX: &str = "model.safetensors.index.json";

pub(super) struct TensorInFile {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Vec<u64>,
    pub(super) offset: u64,
}

#[derive(Deserialize)]
struct HeaderRow {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

fn malformed(item: &TreeItem, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{:?} cannot be read as safetensors: {why}", item.name))
}

fn read(item: &TreeItem, file: &StoredFile, offset: u64, len: u64) -> Result<Vec<u8>> {
    if len > limits::SAFETENSORS_HEADER_BYTES || offset + len > item.stamp.len {
        return Err(malformed(item, "its header is cut short, or too long"));
    }
    let mut bytes = vec![0; len as usize];
    file.read(|file| file.read_exact_at(&mut bytes, offset)).map(|()| bytes)
}

/// The files that hold a model's tensors. A folder may hold a model twice, so its index decides if it has one.
pub(super) fn model_files(
    tree: &FileTree,
    open: impl Fn(&TreeItem) -> Result<StoredFile>,
) -> Result<Vec<&TreeItem>> {
    let files = || tree.items.iter().filter(|item| item.kind != EntryKind::Folder);
    let chosen: Vec<_> = match files().find(|item| item.name == INDEX) {
        _ if tree.contents == Contents::File => files().collect(),
        Some(index) => {
            let json = read(index, &open(index)?, 0, index.stamp.len)?;
            let ShardIndex { weight_map } =
                serde_json::from_slice(&json).map_err(|error| malformed(index, error))?;
            let find = |name: String| {
                files()
                    .find(|item| item.name == name)
                    .ok_or_else(|| malformed(index, format_args!("{name:?} is missing")))
            };
            weight_map
                .into_values()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(find)
                .collect::<Result<_>>()?
        }
        None => files()
            .filter(|item| item.name.ends_with(".safetensors") && !item.name.contains('/'))
            .collect(),
    };
    if chosen.is_empty() {
        Err(Error::invalid("the folder has no safetensors file"))
    } else {
        Ok(chosen)
    }
}

/// In the order of their places in the file. It blocks.
pub(super) fn tensors_in(item: &TreeItem, file: &StoredFile) -> Result<Vec<TensorInFile>> {
    let len = u64::from_le_bytes(crate::wire::field(&read(item, file, 0, 8)?, 0));
    let mut rows: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&read(item, file, 8, len)?)
            .map_err(|error| malformed(item, error))?;
    rows.remove("__metadata__");
    let tensor = |(name, row): (String, serde_json::Value)| {
        let bad =
            |why: &dyn std::fmt::Display| malformed(item, format_args!("tensor {name:?}: {why}"));
        let HeaderRow { dtype, mut shape, data_offsets: (start, end) } =
            serde_json::from_value(row).map_err(|error| bad(&error))?;
        let dtype = DType::from_safetensors(&dtype)
            .ok_or_else(|| bad(&format_args!("the type {dtype:?} is not supported")))?;
        // The file counts four-bit values, and PyTorch counts their pairs.
        if let (DType::F4E2M1x2, Some(last)) = (dtype, shape.last_mut()) {
            *last /= 2;
        }
        let bytes = shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len));
        if end.checked_sub(start) != Some(bytes) || end > item.stamp.len - (8 + len) {
            return Err(bad(&"its bytes do not fit its shape, or the file is cut short"));
        }
        Ok(TensorInFile { name, dtype, shape, offset: 8 + len + start })
    };
    let mut tensors = rows.into_iter().map(tensor).collect::<Result<Vec<_>>>()?;
    tensors.sort_by_key(|tensor| tensor.offset);
    Ok(tensors)
}
