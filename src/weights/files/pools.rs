//! Offers what a pool server's folder holds: its regular files, and the folders that have been pushed to it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;

use super::served_path::ServedPath;
use super::tree::Links;
use crate::Result;
use crate::pool::{PUSHED_FOLDER_MARK, check_name};
use crate::weights::scope::TaskScope;
use crate::weights::stored_file::failed;

/// A pool's checksums are kept for this long after its last reader. They keep its file open, and so its disk
/// space in use.
const KEPT: Duration = Duration::from_secs(10);

pub(in crate::weights) struct PoolFolder {
    path: PathBuf,
    scope: TaskScope,
    opened: Mutex<HashMap<String, Arc<ServedPath>>>,
}

fn is_pushed_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|facts| facts.is_dir())
        && path.join(PUSHED_FOLDER_MARK).exists()
}

impl PoolFolder {
    pub(in crate::weights) fn new(path: PathBuf, scope: TaskScope) -> Arc<Self> {
        Arc::new(Self { path, scope, opened: Mutex::default() })
    }

    pub(in crate::weights) async fn pushed_folders(&self) -> Result<Vec<String>> {
        let path = self.path.clone();
        let list = move || {
            let entries = path
                .read_dir()
                .map_err(|error| failed("read", "the folder of pools".as_ref(), error))?
                .flatten();
            let pushed = entries.filter(|entry| {
                entry.file_type().is_ok_and(|kind| kind.is_dir()) && is_pushed_folder(&entry.path())
            });
            Ok(pushed.filter_map(|entry| entry.file_name().into_string().ok()).collect())
        };
        self.scope.blocking(list).await
    }

    pub(in crate::weights) async fn find(
        self: Arc<Self>,
        name: &str,
    ) -> Result<Option<Arc<ServedPath>>> {
        if name.contains('/') || check_name(name).is_err() {
            return Ok(None);
        }
        let path = self.path.join(name);
        let look = move || {
            let is_file = path.symlink_metadata().is_ok_and(|facts| facts.is_file());
            Ok((is_file || is_pushed_folder(&path)).then_some((path, is_file)))
        };
        let Some((path, is_file)) = self.scope.blocking(look).await? else { return Ok(None) };
        let open = || {
            let served = ServedPath::new(path, Links::Inside, self.scope.clone());
            if is_file {
                drop(self.scope.spawn(Arc::clone(&self).forget_when_idle(name.into())));
            }
            served
        };
        Ok(Some(Arc::clone(self.opened.lock().entry(name.into()).or_insert_with(open))))
    }

    async fn forget_when_idle(self: Arc<Self>, name: String) -> Result<()> {
        loop {
            tokio::time::sleep(KEPT).await;
            let mut opened = self.opened.lock();
            if !opened[&name].has_readers() {
                opened.remove(&name);
                return Ok(());
            }
        }
    }
}
