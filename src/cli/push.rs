//! `towline push`: uploads each file to a new pool, and publishes that once it is whole and durable.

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
use futures::{StreamExt, TryStreamExt};
use indicatif::{HumanBytes, ProgressBar};
use rustix_futex_sync::Mutex;
use towline::weights::{FileTree, Links, Offered, PUSH_STATE, Weights};
use towline::{Access, Batch, Config, Connection, Engine, ErrorKind, Pool, PoolMap, Pools, Region};
use xxhash_rust::xxh3::Xxh3Default;

use crate::cli::arguments;
use crate::cli::serve::own_name;
use crate::cli::terminal::{self, BYTES_BAR, note, printable, progress_bar};
use crate::cli::thread::off_thread;
use crate::cli::version::{self, CHUNK};

/// The length of one map. `WINDOWS` maps are filled at a time, while as many are written to the disk.
const WINDOW: u64 = 2 * CHUNK;
const WINDOWS: u64 = 3;
/// The files of a folder that are uploaded at a time, since each waits for the server's disk more than once.
const FILES: usize = 4;
/// The file is read in pieces that stay in the cache while they are hashed.
const PIECE: u64 = 256 << 10;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Options {
    /// The file or folder to upload
    file: PathBuf,
    /// Where `towline serve --pools` listens, as HOST[:PORT] or a ticket
    #[arg(value_name = "ADDR", value_parser = arguments::address)]
    address: String,
    /// The pool to make or replace, or the folder to put the files in [default: FILE's own name]
    name: Option<String>,
    /// Also upload what a folder's links lead to outside that folder
    #[arg(long)]
    follow_links: bool,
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
            off_thread(move || source.read_chunk(offset, |_, _| Ok(()))).await?
        };
        let hashes = self.hashes.lock().values().copied().collect();
        version::confirm(self.len, hashes, hash_now).await?;
        let has_ended = self.file.read_at(&mut [0], self.len)? == 0;
        ensure!(has_ended && self.file.metadata()?.modified()? == self.modified, version::CHANGED);
        Ok(())
    }
}

pub async fn run(Options { file: path, address, name, follow_links }: Options) -> Result<()> {
    let reading = |path: &Path| format!("cannot read {}", path.display());
    let name = name.map_or_else(|| own_name(&path).with_context(|| reading(&path)), Ok)?;
    let is_folder = path.is_dir();
    // Each file's path, its pool's name, and its size.
    let files: Vec<(PathBuf, String, u64)> = if is_folder {
        let tree =
            FileTree::scan(&path, if follow_links { Links::Anywhere } else { Links::Inside })?;
        ensure!(tree.files().next().is_some(), "{} has no files to push", path.display());
        terminal::note_left_out(&tree);
        let folder = name.trim_end_matches('/');
        tree.files()
            .map(|(inner, path, len)| (path.into(), format!("{folder}/{inner}"), len))
            .collect()
    } else {
        vec![(path.clone(), name.clone(), Source::open(&path).with_context(|| reading(&path))?.len)]
    };
    let (began, engine) = (Instant::now(), Engine::new(Config::from_env()?)?);
    let pools = Pools::connect(&engine, &address).await?;
    ensure!(
        !is_read_only(&engine, &pools, &address, &name).await?,
        "{name:?} is served there as a read-only file or folder"
    );
    let len = files.iter().map(|(.., len)| len).sum();
    let bar = progress_bar(len, BYTES_BAR)?;
    let push = async |(path, name, _): &(PathBuf, String, u64)| {
        let source = Arc::new(Source::open(path).with_context(|| reading(path))?);
        push_file(&engine, &pools, &source, name, &bar)
            .await
            .with_context(|| format!("cannot push {}", path.display()))
    };
    // While this pool has a byte, the server lets nobody pull the folder.
    let set_state = async |len| {
        let state = format!("{}/{PUSH_STATE}", name.trim_end_matches('/'));
        let pool = pools.create(&state, len).await?;
        pool.publish().await?;
        pool.close().await
    };
    let pushing = || format!("cannot push {}", path.display());
    if is_folder {
        set_state(1).await.with_context(pushing)?;
    }
    futures::stream::iter(&files).map(Ok).try_for_each_concurrent(FILES, push).await?;
    if is_folder {
        set_state(0).await.with_context(pushing)?;
    }
    drop(bar);
    let (shown, size) = (printable(&name), HumanBytes(len));
    note(format_args!("pushed {shown} ({size}) in {:.2} s", began.elapsed().as_secs_f64()));
    Ok(())
}

/// Whether the name is that of a served file or folder, which would hide what we push.
async fn is_read_only(engine: &Engine, pools: &Pools, address: &str, name: &str) -> Result<bool> {
    let top = name.split('/').next().unwrap_or(name);
    // Looking up a folder fails while a push to it is unfinished.
    let is_served = |offered: Option<Offered>| offered.is_some_and(|offered| !offered.is_pool);
    Ok(pools.connection().lookup(top).await.is_ok()
        || Weights::new(engine)?.lookup(address, top).await.is_ok_and(is_served))
}

async fn push_file(
    engine: &Engine,
    pools: &Pools,
    source: &Arc<Source>,
    name: &str,
    bar: &ProgressBar,
) -> Result<()> {
    let pool = pools.create(name, source.len).await?;
    try_join_all(
        (0..WINDOWS).map(|first| upload(engine, pools.connection(), source, &pool, first, bar)),
    )
    .await?;
    source.check_unchanged().await?;
    pool.publish().await?;
    // The pool is whole and durable by now, so a failure to close it does not matter.
    let _ = pool.close().await;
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
        let reading = off_thread(move || from.read_window(start, &to));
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
