//! What a peer offers by name. Published files and pools both come down to a grant to read.

use anyhow::{Result, bail};
use towline::{Access, Connection, Descriptor, Engine, ErrorKind, Pool, Pools, Published};
use unicode_normalization::UnicodeNormalization;

use crate::terminal::printable;

/// A pool server publishes a marker whose name begins with this. Listings hide it.
const RESERVED: &str = ".towline-";

pub struct Catalog {
    pub peer: Connection,
    pools: Option<Pools>,
}

pub struct Found {
    pub descriptor: Descriptor,
    _pool: Option<Pool>,
}

impl Catalog {
    pub async fn of(engine: &Engine, address: &str) -> Result<Self> {
        match Pools::connect(engine, address).await {
            Ok(pools) => Ok(Self { peer: pools.connection().clone(), pools: Some(pools) }),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Ok(Self { peer: engine.session(address).await?, pools: None })
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The length and name of each file and pool. The names are safe to print.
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
        Ok(rows)
    }

    /// Finds `name`, in either Unicode normal form. An accented character can be one code point or two,
    /// and file systems differ in which they keep.
    pub async fn find(&self, name: &str) -> Result<Found> {
        for spelling in [name.to_owned(), name.nfc().collect(), name.nfd().collect()] {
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
