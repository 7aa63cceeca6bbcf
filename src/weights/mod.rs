//! Moves whole models: named, versioned sets of tensors or files.
//!
//! ```
//! use towline::weights::{DType, FetchOptions, PublishOptions, Tensor, Weights};
//! use towline::{Config, Engine};
//!
//! # futures::executor::block_on(async {
//! // The trainer.
//! let trainer = Engine::new(Config::from_env()?)?;
//! let address = trainer.listen("127.0.0.1:0").await?.local_addr();
//! let values = trainer.alloc(4 * 8 * 2)?;
//! values.copy_in(0, &[7; 64])?;
//! let tensors = [("w", Tensor::new(&values, 0, DType::BF16, &[4, 8]))];
//! let published = Weights::new(&trainer)?.publish("policy", tensors, PublishOptions::new()).await?;
//!
//! // A replica, usually in another process, which keeps the last two columns.
//! let replica = Engine::new(Config::from_env()?)?;
//! let shard = replica.alloc(4 * 2 * 2)?;
//! let into = [("w", Tensor::new(&shard, 0, DType::BF16, &[4, 2]).shard(&[4, 8], &[0, 6]))];
//! let fetched = Weights::new(&replica)?.fetch([address], "policy", into, FetchOptions::new()).await?;
//! assert_eq!(fetched.version(), published.version());
//! # towline::Result::<()>::Ok(()) }).unwrap();
//! ```
//!
//! `docs/weights.md` is the manual. This layer moves bytes only through the engine's public API.

mod buffers;
mod catalog;
mod channel;
mod delta;
mod dtype;
mod extent;
mod fetch;
mod files;
mod holdings;
mod layout;
mod limits;
mod manifest;
mod messages;
mod payload;
mod publish;
mod scope;
mod selection;
mod serve;
mod shared;
mod storage;
mod stored_file;
mod swarm;
mod tensor;
mod version;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::dtype::DType;
pub use self::fetch::{Description, FetchOptions, FetchReport, Fetched, TensorInfo};
pub use self::files::{FileTree, Links};
pub use self::manifest::Contents;
pub use self::messages::Offered;
pub use self::publish::{Publication, PublishOptions};
use self::shared::Handles;
pub use self::tensor::Tensor;
pub use crate::pool::PUSH_STATE;
use crate::{Engine, Error, Result};

/// Publishes and fetches for one engine. Clones share it, and an engine can have one.
///
/// What it publishes can be fetched by whoever gets in at one of the engine's listeners. It keeps the engine
/// alive. Its futures work on any executor, and dropping one returns once nothing touches its tensors.
#[derive(Clone)]
pub struct Weights(Arc<Handles>);

fn named<N: Into<String>>(tensors: impl IntoIterator<Item = (N, Tensor)>) -> Vec<(String, Tensor)> {
    tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
}

fn addresses(sources: impl IntoIterator<Item: ToString>) -> Vec<String> {
    sources.into_iter().map(|source| source.to_string()).collect()
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path)
        .map_err(|error| Error::invalid(format!("{path:?} is a bad path: {error}")))
}

impl Weights {
    /// Starts its thread.
    pub fn new(engine: &Engine) -> Result<Self> {
        Handles::start(engine).map(Self)
    }

    /// Offers the tensors as a version of `name`, without copying them. A name may have several versions at once.
    ///
    /// It reads them all for their checksums before it returns. If they change afterwards, fetches fail with
    /// [`ChecksumMismatch`](crate::ErrorKind::ChecksumMismatch).
    pub async fn publish<N: Into<String>>(
        &self,
        name: &str,
        tensors: impl IntoIterator<Item = (N, Tensor)>,
        options: PublishOptions,
    ) -> Result<Publication> {
        publish::tensors(&self.0, name, named(tensors), options).await
    }

    /// Offers the file or the folder at `path` as `name`, and gives what is there now.
    ///
    /// Each reader gets what is there when it asks. It can [`pull`](Self::pull) that, or [`fetch`](Self::fetch) the
    /// tensors in its safetensors files. The first reader of a file waits while that is read for its checksums.
    pub async fn publish_path(
        &self,
        name: &str,
        path: impl AsRef<Path>,
        links: Links,
    ) -> Result<(Publication, FileTree)> {
        publish::path(&self.0, name, absolute(path.as_ref())?, links).await
    }

    /// Offers the regular files in a [`PoolServer`](crate::PoolServer)'s `folder`, and the folders that clients have
    /// made there, each under its own name.
    pub fn publish_pools(&self, folder: impl AsRef<Path>) -> Result<Publication> {
        publish::pools(&self.0, absolute(folder.as_ref())?)
    }

    /// Fills the tensors with one version of `name`. Each source is an address or a ticket.
    ///
    /// The sources may hold different shards, or the same. One that fails is done without, if the others have
    /// all that is needed. A tensor whose name, type or shape does not match fails the call before any byte moves.
    ///
    /// After an error, [`Error::is_spoilt`] says whether the tensors have been written. Dropping the future may spoil
    /// them too.
    pub async fn fetch<N: Into<String>>(
        &self,
        sources: impl IntoIterator<Item: ToString>,
        name: &str,
        into: impl IntoIterator<Item = (N, Tensor)>,
        options: FetchOptions,
    ) -> Result<Fetched> {
        fetch::fetch(Arc::clone(&self.0), addresses(sources), name, named(into), options).await
    }

    /// Gives the version that [`fetch`](Self::fetch) would take, and its tensors. Every source must answer.
    pub async fn describe(
        &self,
        sources: impl IntoIterator<Item: ToString>,
        name: &str,
        options: FetchOptions,
    ) -> Result<Description> {
        fetch::describe(&self.0, addresses(sources), name, options).await
    }

    /// Makes `path` a copy of the file or the folder that `source` offers as `name`.
    ///
    /// It fetches only what `path` lacks, and resumes a pull that was cut short. Files get their names only once
    /// all of them are whole and on disk. Files in `path` that the source does not have are left alone.
    pub async fn pull(
        &self,
        source: impl ToString,
        name: &str,
        path: impl AsRef<Path>,
        options: FetchOptions,
    ) -> Result<Fetched> {
        fetch::pull(Arc::clone(&self.0), source.to_string(), name, path.as_ref().into(), options)
            .await
    }

    /// All that `source` offers, by name. Of its pools, only the folders are listed.
    pub async fn list(&self, source: impl ToString) -> Result<Vec<Offered>> {
        fetch::list(&self.0, source.to_string(), None).await
    }

    /// What `source` offers as `name`, if anything.
    pub async fn lookup(&self, source: impl ToString, name: &str) -> Result<Option<Offered>> {
        Ok(fetch::list(&self.0, source.to_string(), Some(name))
            .await?
            .into_iter()
            .find(|offered| offered.name == name))
    }

    /// Stops every fetch that [shares](FetchOptions::share) memory of these tensors. Call it before you write them
    /// yourself. It begins at the call, and when the future ends no later contents can leave.
    pub fn stop_sharing<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> futures::future::BoxFuture<'static, ()> {
        let sound = tensors.into_iter().filter(|tensor| tensor.check("").is_ok());
        Box::pin(self.0.shared.stop_sharing(&shared::address_ranges(sound)))
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Weights")
    }
}
