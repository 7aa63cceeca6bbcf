//! What a peer offers by name: grants, pools, and whatever has a manifest.

use anyhow::{Result, bail};
use towline::weights::{Contents, Offered, Weights};
use towline::{Access, Connection, Descriptor, Engine, ErrorKind, Pool, Pools, Published};
use unicode_normalization::UnicodeNormalization;

use crate::terminal::printable;

/// A pool server publishes a marker whose name begins with this. Listings hide it.
const RESERVED: &str = ".towline-";

pub struct Catalog {
    pub peer: Connection,
    pub weights: Weights,
    pools: Option<Pools>,
    address: String,
}

/// An accented character can be one code point or two, and file systems differ in which they keep.
fn spellings(name: &str) -> Vec<String> {
    let mut spellings = vec![name.to_owned(), name.nfc().collect(), name.nfd().collect()];
    spellings.dedup();
    spellings
}

pub struct Found {
    pub descriptor: Descriptor,
    _pool: Option<Pool>,
}

impl Catalog {
    pub async fn of(engine: &Engine, address: &str) -> Result<Self> {
        let (peer, pools) = match Pools::connect(engine, address).await {
            Ok(pools) => (pools.connection().clone(), Some(pools)),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                (engine.session(address).await?, None)
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self { peer, weights: Weights::new(engine)?, pools, address: address.into() })
    }

    /// The length and name of all that it offers. The names are safe to print.
    pub async fn rows(&self) -> Result<Vec<(u64, String)>> {
        let row = |Published { name, descriptor, .. }| match name {
            Some(name) if name.starts_with(RESERVED) && descriptor.is_empty() => None,
            Some(name) => Some((descriptor.len(), printable(&name))),
            None => Some((descriptor.len(), format!("(unnamed, at {:#x})", descriptor.address()))),
        };
        let mut rows: Vec<_> = self.peer.published().await?.into_iter().filter_map(row).collect();
        if let Some(pools) = &self.pools {
            rows.extend(
                pools.list().await?.into_iter().map(|pool| (pool.len, printable(&pool.name))),
            );
        }
        for Offered { name, contents, version, len, .. } in self.weights.list(&self.address).await?
        {
            let name = printable(&name);
            match contents {
                Contents::Folder => rows.push((len, format!("{name}/"))),
                Contents::Tensors => {
                    rows.push((len, format!("{name} (tensors, version {version})")))
                }
                // `serve` publishes a file as a grant too.
                _ if rows.iter().any(|(_, listed)| *listed == name) => {}
                _ => rows.push((len, name)),
            }
        }
        Ok(rows)
    }

    /// The file or folder with a manifest that has this name, in either Unicode normal form.
    pub async fn offered(&self, name: &str) -> Result<Option<Offered>> {
        for spelling in spellings(name) {
            match self.weights.lookup(&self.address, &spelling).await? {
                Some(offered) if offered.contents != Contents::Tensors => return Ok(Some(offered)),
                _ if self.peer.lookup(&spelling).await.is_ok() => break,
                Some(_) => bail!(
                    "{name:?} is a set of tensors, which a program fetches; see docs/weights.md"
                ),
                None => {}
            }
        }
        Ok(None)
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        Ok(self.offered(name).await?.is_some() || self.find(name).await.is_ok())
    }

    /// The grant or pool that has this name, in either Unicode normal form.
    pub async fn find(&self, name: &str) -> Result<Found> {
        for spelling in spellings(name) {
            match self.find_exactly(&spelling).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => return Ok(found?),
            }
        }
        let address = self.peer.peer_address();
        bail!("{address} publishes nothing named {name:?}; `towline ls` lists its names")
    }

    async fn find_exactly(&self, name: &str) -> towline::Result<Found> {
        match (self.peer.lookup(name).await, &self.pools) {
            (Err(error), Some(pools)) if error.kind() == ErrorKind::NotFound => {
                let pool = pools.open(name, Access::Read).await?;
                Ok(Found { descriptor: pool.contents().await?, _pool: Some(pool) })
            }
            (found, _) => found.map(|descriptor| Found { descriptor, _pool: None }),
        }
    }
}
