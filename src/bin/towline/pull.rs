//! `towline pull`: copies a peer's file or pool to a local file, and checks that it got one version
//! whole.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, ProgressBar};
use tokio::task::spawn_blocking;
use towline::{Batch, Config, Connection, Descriptor, Engine};

use crate::catalog::Catalog;
use crate::output_file::OutputFile;
use crate::terminal::{BYTES_BAR, note, printable, progress_bar};
use crate::version::{self, CHUNK};

/// This many reads at a time keep the network busy while the disk is written.
const CHUNKS: u64 = 8;

#[derive(clap::Args)]
pub struct Options {
    /// Where the peer listens, as HOST:PORT or a ticket
    #[arg(value_name = "ADDR")]
    address: String,
    /// The file's or the pool's name; `towline ls` lists them
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The file to write, the directory to put it in, or - for standard output [default: NAME]
    out: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let catalog = Catalog::of(&engine, &options.address).await?;
    let found = catalog.find(&options.name).await?;
    let remote = found.descriptor;
    let path = destination(&options.name, options.out)?;
    let writing = || format!("cannot write {}", path.display());

    let (began, target) = (Instant::now(), path.clone());
    let out = spawn_blocking(move || OutputFile::create(&target, remote.len()))
        .await?
        .with_context(writing)?;
    let bar = progress_bar(remote.len(), BYTES_BAR)?;
    let pulled = copy(&engine, &catalog.peer, &remote, &out, &bar).await;
    pulled.with_context(|| format!("cannot pull {:?} to {}", options.name, path.display()))?;
    out.commit().await.with_context(writing)?;
    drop(bar);
    let shown = if path == Path::new("-") { options.name.into() } else { path.to_string_lossy() };
    let (shown, size) = (printable(&shown), HumanBytes(remote.len()));
    note(format_args!("pulled {shown} ({size}) in {:.2} s", began.elapsed().as_secs_f64()));
    Ok(())
}

fn destination(name: &str, out: Option<PathBuf>) -> Result<PathBuf> {
    let directory = match out {
        Some(out) if out.is_dir() => out,
        Some(out) => {
            ensure!(
                !out.as_os_str().as_encoded_bytes().ends_with(b"/"),
                "there is no directory {}",
                out.display()
            );
            return Ok(out);
        }
        // A file that is named `-` is written as `./-`, and not to standard output.
        None if name == "-" => ".".into(),
        None => PathBuf::new(),
    };
    // The peer chose the name, so it must not choose the directory.
    let is_plain = Path::new(name).file_name().is_some_and(|file_name| file_name == name);
    ensure!(is_plain, "{name:?} is not a plain file name, so give a file to write as OUT");
    Ok(directory.join(name))
}

async fn copy(
    engine: &Engine,
    peer: &Connection,
    remote: &Descriptor,
    out: &OutputFile,
    bar: &ProgressBar,
) -> Result<()> {
    let ring = engine.alloc(remote.len().min(CHUNKS * CHUNK))?;
    let mut reads = (0..remote.len().div_ceil(CHUNK)).map(|index| {
        let (slot, from) = (index % CHUNKS * CHUNK, index * CHUNK);
        (slot, peer.read(Batch::single(&ring, slot, remote, from, CHUNK.min(remote.len() - from))))
    });
    let mut running: VecDeque<_> = reads.by_ref().take(CHUNKS as usize).collect();
    let (mut bytes, mut hashes) = (Vec::new(), Vec::new());
    while let Some((slot, read)) = running.pop_front() {
        let len = read.await?;
        bytes.resize(len as usize, 0);
        ring.copy_out(slot, &mut bytes)?;
        running.extend(reads.next());
        let hash;
        (hash, bytes) = out.append(bytes).await?;
        hashes.push(hash);
        bar.inc(len);
    }
    let hash_now = async |offset, len| Ok(peer.checksum(remote, offset, len).await?);
    version::confirm(remote.len(), hashes, hash_now).await
}
