//! `FileTree`, the list of what is under a path, and the rule for which links are followed.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::RESERVED;
use crate::pool::PUSH_STATE;
use crate::weights::limits;
use crate::weights::manifest::{Contents, EntryKind};
use crate::weights::stored_file::{FileStamp, failed};
use crate::{Error, ErrorKind, Result};

/// Which of a folder's symbolic links are followed. The others are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Links {
    /// Those that lead within the folder, or from a Hugging Face snapshot to its cache's blobs.
    #[default]
    Inside,
    /// All, wherever they lead.
    Anywhere,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct TreeItem {
    /// Its path below the folder. For a lone file it is the file's name.
    pub(super) name: String,
    /// With no link in it.
    pub(super) path: PathBuf,
    pub(super) kind: EntryKind,
    pub(super) stamp: FileStamp,
    /// Unlike the stamp, this also shows a change after which the file's time was put back.
    pub(super) changed_at: (i64, i64),
}

impl TreeItem {
    fn new(name: String, path: PathBuf, kind: EntryKind, facts: &Metadata) -> Self {
        Self {
            name,
            path,
            kind,
            stamp: FileStamp::of(facts),
            changed_at: (facts.ctime(), facts.ctime_nsec()),
        }
    }
}

/// What a file or a folder holds, as it would be served.
#[derive(Clone, Debug, PartialEq)]
pub struct FileTree {
    pub(in crate::weights) contents: Contents,
    pub(super) items: Vec<TreeItem>,
    pub(super) left_out: Vec<(PathBuf, &'static str)>,
}

/// The folders that links may lead into. A snapshot is `CACHE/REPOSITORY/snapshots/REVISION`.
fn allowed_targets(root: &Path) -> Vec<PathBuf> {
    let is_snapshots = |folder: &&Path| folder.file_name().is_some_and(|name| name == "snapshots");
    let repository = root.ancestors().find(is_snapshots).and_then(Path::parent);
    let blobs = repository.into_iter().flat_map(|repository| repository.ancestors().take(2));
    blobs.map(|folder| folder.join("blobs")).chain([root.to_owned()]).collect()
}

impl FileTree {
    /// Lists the file or the folder at `path`. It blocks.
    pub fn scan(path: impl AsRef<Path>, links: Links) -> Result<Self> {
        let given = path.as_ref();
        let unreadable = |error| failed("read", given, error);
        let root = given.canonicalize().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => unreadable(error).with_kind(ErrorKind::NotFound),
            _ => unreadable(error),
        })?;
        let facts = root.metadata().map_err(unreadable)?;
        let contents = if facts.is_dir() { Contents::Folder } else { Contents::File };
        let mut tree = Self { contents, items: Vec::new(), left_out: Vec::new() };
        if facts.is_dir() {
            tree.walk(&root, links)?;
        } else if facts.is_file() {
            let name = given.file_name().unwrap_or_default().to_string_lossy().into();
            tree.items.push(TreeItem::new(name, root, EntryKind::Plain, &facts));
        } else {
            return Err(Error::invalid(format!(
                "{given:?} is neither a regular file nor a folder"
            )));
        }

        Ok(tree)
    }

    fn walk(&mut self, root: &Path, links: Links) -> Result<()> {
        let allowed = allowed_targets(root);
        let mut walk =
            WalkDir::new(root).follow_links(true).min_depth(1).sort_by_file_name().into_iter();
        while let Some(found) = walk.next() {
            if self.items.len() + self.left_out.len() == limits::ENTRIES {
                return Err(Error::over_limit(format!(
                    "a folder has at most {} entries",
                    limits::ENTRIES
                )));
            }
            let found = match found {
                Ok(found) => found,
                Err(error) => {
                    match error.path().map(Path::to_owned) {
                        Some(link) if link.is_symlink() => {
                            self.left_out.push((link, "the link leads nowhere, or in a circle"))
                        }
                        // Such as `lost+found`.
                        Some(folder)
                            if error.depth() > 0
                                && error.io_error().is_some_and(|it| {
                                    it.kind() == std::io::ErrorKind::PermissionDenied
                                })
                                && folder.is_dir() =>
                        {
                            self.left_out.push((folder, "its contents cannot be read"))
                        }
                        path => return Err(failed("read", path.as_deref().unwrap_or(root), error)),
                    }
                    continue;
                }
            };
            if found.file_name() == PUSH_STATE
                && found.metadata().is_ok_and(|facts| facts.len() > 0)
            {
                return Err(Error::invalid(
                    "a push to this folder has not finished; wait for it, or push again",
                ));
            }
            let is_reserved = found.file_name().as_encoded_bytes().starts_with(RESERVED.as_bytes());
            let is_added = !is_reserved
                && self.add(root, found.path(), (links == Links::Inside).then_some(&allowed))?;
            if !is_added && found.file_type().is_dir() {
                walk.skip_current_dir();
            }
        }
        Ok(())
    }

    /// False if it is left out.
    fn add(&mut self, root: &Path, found: &Path, allowed: Option<&Vec<PathBuf>>) -> Result<bool> {
        let unreadable = |error| failed("read", found, error);
        let path = found.canonicalize().map_err(unreadable)?;
        let facts = path.symlink_metadata().map_err(unreadable)?;
        let why = match found.strip_prefix(root).ok().and_then(Path::to_str) {
            None => "its name is not UTF-8",
            _ if allowed
                .is_some_and(|allowed| !allowed.iter().any(|folder| path.starts_with(folder))) =>
            {
                "the link leads out of the folder"
            }
            _ if !facts.is_dir() && !facts.is_file() => "it is neither a regular file nor a folder",
            Some(name) => {
                let kind = match facts.mode() & 0o100 {
                    _ if facts.is_dir() => EntryKind::Folder,
                    0 => EntryKind::Plain,
                    _ => EntryKind::Executable,
                };

                self.items.push(TreeItem::new(name.into(), path, kind, &facts));
                return Ok(true);
            }
        };
        self.left_out.push((found.to_owned(), why));
        Ok(false)
    }

    /// Whether it is a file or a folder.
    pub fn contents(&self) -> Contents {
        self.contents
    }

    /// Each file's name below the folder, its real path, and its size.
    pub fn files(&self) -> impl Iterator<Item = (&str, &Path, u64)> {
        let files = self.items.iter().filter(|item| item.kind != EntryKind::Folder);
        files.map(|item| (item.name.as_str(), item.path.as_path(), item.stamp.len))
    }

    /// What is not served, and why.
    pub fn left_out(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.left_out.iter().map(|(path, why)| (path.as_path(), *why))
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        self.files().map(|(.., len)| len).sum()
    }
}
