//! The names that an engine offers, and the versions under each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use super::files::{PoolFolder, ServedPath};
use super::manifest::Contents;
use super::messages::{Offered, WantedVersion};
use super::swarm::ServedVersion;
use crate::wire::fault::printable;
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
enum Listing {
    Tensors(BTreeMap<u64, Arc<ServedVersion>>),
    Path(Arc<ServedPath>),
}

#[derive(Default)]
pub(super) struct Catalog {
    names: Mutex<BTreeMap<String, Listing>>,
    pools: Mutex<Option<Arc<PoolFolder>>>,
    added: Notify,
}

fn taken(what: String) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("{what} is already published"))
}

impl Catalog {
    pub(super) fn add_version(&self, name: &str, served: Arc<ServedVersion>) -> Result<()> {
        let (mut names, version) = (self.names.lock(), served.version.manifest.version);
        match names.entry(name.into()).or_insert(Listing::Tensors(BTreeMap::new())) {
            Listing::Tensors(versions) if !versions.contains_key(&version) => {
                _ = versions.insert(version, served)
            }
            Listing::Tensors(_) => return Err(taken(format!("version {version} of {name:?}"))),
            Listing::Path(_) => return Err(taken(format!("{name:?}"))),
        }
        self.added.notify_waiters();
        Ok(())
    }

    pub(super) fn remove_version(&self, name: &str, version: u64) {
        let mut names = self.names.lock();
        let Some(Listing::Tensors(versions)) = names.get_mut(name) else { return };
        let removed = versions.remove(&version);
        if versions.is_empty() {
            names.remove(name);
        }
        // It may be the last to hold lent memory, whose owner must not be dropped under the lock.
        drop((names, removed));
    }

    pub(super) fn add_path(&self, name: &str, path: Arc<ServedPath>) -> Result<()> {
        let mut names = self.names.lock();
        if names.contains_key(name) {
            return Err(taken(format!("{name:?}")));
        }
        names.insert(name.into(), Listing::Path(path));
        self.added.notify_waiters();
        Ok(())
    }

    pub(super) fn remove_path(&self, name: &str) {
        self.names.lock().remove(name);
    }

    pub(super) fn add_pools(&self, folder: Arc<PoolFolder>) -> Result<()> {
        let mut pools = self.pools.lock();
        if pools.is_some() {
            return Err(taken("a folder of pools".into()));
        }
        *pools = Some(folder);
        Ok(())
    }

    pub(super) fn remove_pools(&self) {
        *self.pools.lock() = None;
    }

    async fn listing(&self, name: &str) -> Result<Option<Listing>> {
        let (listing, pools) = (self.names.lock().get(name).cloned(), self.pools.lock().clone());
        match pools.filter(|_| listing.is_none()) {
            Some(pools) => Ok(pools.find(name).await?.map(Listing::Path)),
            None => Ok(listing),
        }
    }

    /// Without a name it lists everything but the pools, which their own server lists.
    pub(super) async fn list(&self, name: Option<String>) -> Result<Vec<Offered>> {
        let (is_lookup, mut names) = (name.is_some(), BTreeSet::from_iter(name));
        if names.is_empty() {
            names.extend(self.names.lock().keys().cloned());
            if let Some(pools) = { self.pools.lock().clone() } {
                names.extend(pools.pushed_folders().await?);
            }
        }
        let mut rows = Vec::new();
        for name in names {
            let facts = match self.listing(&name).await? {
                Some(Listing::Tensors(versions)) => {
                    versions.last_key_value().map(|(&version, served)| {
                        let distinct = served
                            .version
                            .manifest
                            .entries
                            .iter()
                            .zip(0..)
                            .filter(|(entry, id)| entry.id == *id);
                        (Contents::Tensors, version, distinct.map(|(entry, _)| entry.bytes()).sum())
                    })
                }
                Some(Listing::Path(path)) => match path.scan().await {
                    Ok(tree) => Some((tree.contents, 0, tree.bytes())),
                    Err(error) if is_lookup && error.kind() != ErrorKind::NotFound => {
                        return Err(error);
                    }
                    // A listing leaves out what cannot be read.
                    Err(_) => None,
                },
                None => None,
            };
            let is_pool = !self.names.lock().contains_key(&name);
            rows.extend(facts.map(|(contents, version, len)| Offered {
                name,
                contents,
                version,
                len,
                is_pool,
            }));
        }
        Ok(rows)
    }

    pub(super) async fn open(&self, wanted: &WantedVersion) -> Result<Arc<ServedVersion>> {
        loop {
            let added = self.added.notified();
            match self.find(wanted).await {
                // Nothing announces a change to a folder.
                Err(error) if wanted.waits && error.kind() == ErrorKind::NotFound => {
                    _ = tokio::time::timeout(std::time::Duration::from_secs(1), added).await
                }
                found => return found,
            }
        }
    }

    async fn find(&self, wanted: &WantedVersion) -> Result<Arc<ServedVersion>> {
        let (name, (least, most)) = (printable(&wanted.name), wanted.versions);
        let offered: Vec<_> = match self.listing(&wanted.name).await? {
            Some(Listing::Tensors(_)) if !wanted.as_tensors => {
                return Err(Error::invalid(format!(
                    "\"{name}\" is a set of tensors, and not a file or a folder"
                )));
            }
            Some(Listing::Tensors(versions)) => versions.into_values().collect(),
            Some(Listing::Path(path)) => vec![path.snapshot(wanted.as_tensors).await?],
            None => {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("nothing is published as \"{name}\""),
                ));
            }
        };
        let numbers = || offered.iter().map(|served| served.version.manifest.version);
        let found = numbers().rposition(|version| (least..=most).contains(&version));
        found.map(|at| Arc::clone(&offered[at])).ok_or_else(|| {
            let (numbers, or_later) =
                (numbers().collect::<Vec<_>>(), if least < most { " or later" } else { "" });
            Error::new(
                ErrorKind::NotFound,
                format!("\"{name}\" has no version {least}{or_later}, but only {numbers:?}"),
            )
        })
    }
}
