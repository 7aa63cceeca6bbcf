//! What a peer offers by name: grants, pools, and whatever has a manifest.

use std::collections::HashMap;

use anyhow::{Result, bail};
use serde::Serialize;
use towline::weights::{Contents, Offered, Weights};
use towline::{Access, Connection, Descriptor, Engine, ErrorKind, Pool, Pools, Published};
use unicode_normalization::UnicodeNormalization;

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

/// One thing that the peer offers.
#[derive(Serialize)]
pub struct Row {
    /// As the peer gave it, so it is not safe to print.
    pub name: Option<String>,
    pub kind: Kind,
    pub bytes: u64,
    /// Of tensors.
    pub version: Option<u64>,
    /// Of a grant on memory.
    pub address: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    File,
    Folder,
    Pool,
    Tensors,
    Grant,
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

    pub async fn rows(&self) -> Result<Vec<Row>> {
        let row =
            |kind, name, bytes| Row { name: Some(name), kind, bytes, version: None, address: None };
        let of_grant = |Published { name, descriptor, .. }| Row {
            name,
            address: Some(descriptor.address()).filter(|&address| address > 0),
            ..row(Kind::Grant, String::new(), descriptor.len())
        };
        let is_marker =
            |row: &Row| row.bytes == 0 && row.name.iter().any(|name| name.starts_with(RESERVED));
        let grants = self.peer.published().await?.into_iter().map(of_grant);
        let mut rows: Vec<_> = grants.filter(|row| !is_marker(row)).collect();
        let granted: HashMap<_, _> =
            rows.iter().enumerate().map(|(at, row)| (row.name.clone(), at)).collect();
        if let Some(pools) = &self.pools {
            rows.extend(
                pools.list().await?.into_iter().map(|pool| row(Kind::Pool, pool.name, pool.len)),
            );
        }
        for Offered { name, contents, version, len, .. } in self.weights.list(&self.address).await?
        {
            match (contents, granted.get(&Some(name.clone()))) {
                (Contents::Folder, _) => rows.push(row(Kind::Folder, name, len)),
                (Contents::Tensors, _) => {
                    rows.push(Row { version: Some(version), ..row(Kind::Tensors, name, len) })
                }
                // `serve` publishes a file as a grant too.
                (_, Some(&at)) => rows[at].kind = Kind::File,
                (_, None) => rows.push(row(Kind::File, name, len)),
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
