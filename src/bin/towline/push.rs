//! `towline push`: uploads a file to a new pool, and publishes that once it is whole and durable.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use indicatif::{HumanBytes, ProgressBar};
use rustix_futex_sync::Mutex;
use tokio::task::spawn_blocking;
use towline::{Access, Batch, Config, Connection, Engine, ErrorKind, Pool, PoolMap, Pools, Region};
use xxhash_rust::xxh3::Xxh3Default;

use crate::terminal::{BYTES_BAR, note, printable, progress_bar};
use crate::version::{self, CHUNK};

/// The length of one map. `WINDOWS` maps are filled at a time, while as many are written to the disk.
const WINDOW: u64 = 2 * CHUNK;
const WINDOWS: u64 = 3;
/// The file is read in pieces that stay in the cache while they are hashed.
const PIECE: u64 = 256 << 10;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// The file to upload
    file: PathBuf,
    /// Where `towline serve --pools` listens, as HOST:PORT or a ticket
    #[arg(value_name = "ADDR")]
    address: String,
    /// The pool to make or replace [default: the file's name]
    name: Option<String>,
}

struct Source {
    file: File,
    len: u64,
    modified: SystemTime,
    /// The hash of each chunk as it was sent, by its offset.
    hashes: Mutex<BTreeMap<u64, u128>>,
}

impl Source {
    fn open(path: &Path) -> Result<Self> {
        // Check the type before opening, since opening a FIFO would wait for a writer.
        let kind = path.metadata()?.file_type();
        ensure!(kind.is_file() || kind.is_block_device(), "it is not a regular file");
        let mut file = File::open(path)?;
        let (modified, len) = (file.metadata()?.modified()?, file.seek(SeekFrom::End(0))?);
        Ok(Self { modified, len, file, hashes: Mutex::default() })
    }

    /// Calls `visit` with each piece of a chunk and its offset, and gives the chunk's hash. It blocks.
    fn read_chunk(
        &self,
        start: u64,
        mut visit: impl FnMut(u64, &[u8]) -> towline::Result<()>,
    ) -> Result<u128> {
        let (end, mut buffer, mut hash) =
            (self.len.min(start + CHUNK), vec![0; PIECE as usize], Xxh3Default::new());
        for at in (start..end).step_by(PIECE as usize) {
            let piece = &mut buffer[..PIECE.min(end - at) as usize];
            match self.file.read_exact_at(piece, at) {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                    bail!(version::CHANGED)
                }
                read => read?,
            }
            hash.update(piece);
            visit(at, piece)?;
        }
        Ok(hash.digest128())
    }

    /// Fills the front of `region` with the window that begins at `start`. It blocks.
    fn read_window(&self, start: u64, region: &Region) -> Result<()> {
        for chunk in (start..self.len.min(start + WINDOW)).step_by(CHUNK as usize) {
            let hash = self.read_chunk(chunk, |at, piece| region.copy_in(at - start, piece))?;
            self.hashes.lock().insert(chunk, hash);
        }
        Ok(())
    }

    async fn check_unchanged(self: &Arc<Self>) -> Result<()> {
        let hash_now = async |offset, _| {
            let source = Arc::clone(self);
            spawn_blocking(move || source.read_chunk(offset, |_, _| Ok(()))).await?
        };
        let hashes = self.hashes.lock().values().copied().collect();
        version::confirm(self.len, hashes, hash_now).await?;
        let has_ended = self.file.read_at(&mut [0], self.len)? == 0;
        ensure!(has_ended && self.file.metadata()?.modified()? == self.modified, version::CHANGED);
        Ok(())
    }
}

pub async fn run(Options { file, address, name }: Options) -> Result<()> {
    let source =
        Arc::new(Source::open(&file).with_context(|| format!("cannot read {}", file.display()))?);
    let own_name = || file.file_name()?.to_str().map(String::from);
    let name = name.or_else(own_name).context("the file's name is not UTF-8, so give a NAME")?;
    let (began, engine) = (Instant::now(), Engine::new(Config::from_env()?)?);
    let pools = Pools::connect(&engine, &address).await?;
    let bar = progress_bar(source.len, BYTES_BAR)?;
    let pushed = async {
        ensure!(
            pools.connection().lookup(&name).await.is_err(),
            "{name:?} is served there as a read-only file"
        );
        let pool = pools.create(&name, source.len).await?;
        try_join_all(
            (0..WINDOWS)
                .map(|first| upload(&engine, pools.connection(), &source, &pool, first, &bar)),
        )
        .await?;
        source.check_unchanged().await?;
        pool.publish().await?;
        // The pool is whole and durable by now, so a failure to close it does not matter.
        let _ = pool.close().await;
        anyhow::Ok(())
    };
    pushed.await.with_context(|| format!("cannot push {}", file.display()))?;
    drop(bar);
    let (shown, size) = (printable(&name), HumanBytes(source.len));
    note(format_args!("pushed {shown} ({size}) in {:.2} s", began.elapsed().as_secs_f64()));
    Ok(())
}

/// Uploads window `first`, and every `WINDOWS`th after it.
async fn upload(
    engine: &Engine,
    peer: &Connection,
    source: &Arc<Source>,
    pool: &Pool,
    first: u64,
    bar: &ProgressBar,
) -> Result<()> {
    let region = engine.alloc(WINDOW.min(source.len.saturating_sub(first * WINDOW)))?;
    let fill = async |start: u64| {
        let (len, from, to) = (WINDOW.min(source.len - start), Arc::clone(source), region.clone());
        let reading = spawn_blocking(move || from.read_window(start, &to));
        let map =
            map_when_there_is_room(pool, start..start + len, engine.config().timeout, bar).await?;
        reading.await??;
        peer.write(Batch::single(&region, 0, &map.descriptor(), 0, len)).await?;
        anyhow::Ok(map)
    };
    let store = async |filled: Option<PoolMap>| {
        let Some(map) = filled else { return Ok(()) };
        map.write_out().await?;
        bar.inc(map.descriptor().len());
        anyhow::Ok(())
    };
    let mut filled = None;
    for start in (first * WINDOW..source.len).step_by((WINDOWS * WINDOW) as usize) {
        filled = Some(tokio::try_join!(biased; fill(start), store(filled))?.0);
    }
    store(filled).await
}

/// Maps `range`, and tries again while the server is at its limit on maps, which our own other windows
/// may be using. It gives up after `timeout` without progress.
async fn map_when_there_is_room(
    pool: &Pool,
    range: Range<u64>,
    timeout: Duration,
    bar: &ProgressBar,
) -> Result<PoolMap> {
    let (mut since, mut done) = (Instant::now(), bar.position());
    loop {
        match pool.map(range.clone(), Access::Write).await {
            Err(error) if error.kind() == ErrorKind::LimitExceeded && since.elapsed() < timeout => {
                tokio::time::sleep(PAUSE).await
            }
            mapped => return Ok(mapped?),
        }
        if std::mem::replace(&mut done, bar.position()) != done {
            since = Instant::now();
        }
    }
}
