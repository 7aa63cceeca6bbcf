//! A published name that follows a path, so that a lookup finds the file that is there now.
//!
//! Each version of the file gets a grant of its own. Lookups refresh it on blocking threads.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::file::GrantedFile;
use super::{GrantTarget, Grants, IssuedGrant};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Gate;
use crate::wire::Access;

pub(crate) struct FollowedFile {
    pub(crate) name: String,
    path: PathBuf,
    /// The gate that the grants of all versions share.
    pub(crate) gate: Arc<Gate>,
    grants: Arc<Grants>,
    /// It is locked for a whole refresh, so that no lookup is answered with a version that another lookup
    /// has found stale.
    versions: Mutex<Versions>,
}

#[derive(Default)]
struct Versions {
    current: Option<IssuedGrant>,
    /// The version before, which is unpublished but lets its readers finish. Older versions are dropped,
    /// since they would keep their disk space in use.
    previous: Option<IssuedGrant>,
}

impl FollowedFile {
    /// Opens the file at `path`, and publishes it as `name`. It blocks.
    pub(crate) fn publish(grants: &Arc<Grants>, name: &str, path: PathBuf) -> Result<Arc<Self>> {
        let (name, grants) = (name.to_owned(), Arc::clone(grants));
        let followed =
            Arc::new(Self { name, path, gate: Gate::new(), grants, versions: Mutex::default() });
        followed.refresh()?;
        followed.grants.follow(&followed).map(|()| followed)
    }

    /// Publishes the file at the path, unless that is the one already published. It blocks.
    pub(super) fn refresh(&self) -> Result<()> {
        let mut versions = self.versions.lock();
        let is_current = |issued: &IssuedGrant| matches!(&issued.entry().target, GrantTarget::File(file) if file.is_at(&self.path));
        if self.gate.is_closed() || versions.current.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let stale = versions.current.take();
        let opened = self.open().and_then(|new| {
            new.publish(Some(&self.name), stale.as_ref())?;
            Ok(new)
        });
        if let Some(stale) = stale {
            stale.unpublish();
            versions.previous = Some(stale);
        }
        versions.current = Some(opened?);
        Ok(())
    }

    fn open(&self) -> Result<IssuedGrant> {
        // Without `O_NONBLOCK`, opening a FIFO would wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path);
        let file = file.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, "there is no such file"),
            _ => Error::new(ErrorKind::Io, format!("cannot open the file: {error}")),
        })?;
        let target = GrantTarget::File(GrantedFile::new(file)?);
        self.grants.issue(target, Access::Read, Arc::clone(&self.gate), Vec::new())
    }

    /// Frees the name. A refresh that is under way publishes nothing afterwards.
    pub(crate) fn withdraw(&self) {
        self.grants.unfollow(&self.name);
        self.gate.close();
        *self.versions.lock() = Versions::default();
    }
}
