//! `PublishedFile`, the owner's handle to a name that follows a path. `FollowedFile` does the work.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::engine::Engine;
use super::grant::check_name;
use crate::error::{Error, Result};
use crate::memory::FollowedFile;
use crate::runtime::fence;

/// A name under which peers find whatever file is at a path. Dropping it revokes every version.
#[must_use = "dropping it takes the file away"]
pub struct PublishedFile(Arc<FollowedFile>);

impl Engine {
    /// Publishes the regular file or block device at `path` for reading, as `name`. It blocks.
    ///
    /// Each lookup gives the file that is at the path then. So a checkpoint that is replaced by a
    /// rename is served anew, and readers of the version before it can finish. Each version is
    /// granted as by [`grant_file`](Self::grant_file).
    pub fn publish_file(&self, name: &str, path: impl AsRef<Path>) -> Result<PublishedFile> {
        check_name(name)?;
        let path = std::path::absolute(path).map_err(|error| Error::io("a bad path", &error))?;
        FollowedFile::publish(&self.grants, name, path).map(PublishedFile)
    }
}

impl Drop for PublishedFile {
    fn drop(&mut self) {
        self.0.withdraw();
        fence::block(&self.0.gate);
    }
}

impl fmt::Debug for PublishedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PublishedFile").field(&self.0.name).finish()
    }
}
