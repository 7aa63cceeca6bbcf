//! Pulls a grant from its first byte to its last, and checks that it got one version whole. That serves an output
//! such as a pipe, and a source that has no manifest: a block device, or a grant that some program publishes.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use towline::{Batch, Connection, Descriptor, Engine};

use crate::cli::output_file::OutputFile;
use crate::cli::thread::off_thread;
use crate::cli::version::{self, CHUNK};

/// This many reads at a time keep the network busy while the disk is written.
const CHUNKS: u64 = 8;

pub async fn pull(
    engine: &Engine,
    peer: &Connection,
    remote: Descriptor,
    path: &Path,
    bar: &ProgressBar,
) -> Result<()> {
    let (writing, target) = (|| format!("cannot write {}", path.display()), path.to_owned());
    let out = off_thread(move || OutputFile::create(&target, remote.len()))
        .await?
        .with_context(writing)?;
    copy(engine, peer, &remote, &out, bar).await?;
    out.commit().await.with_context(writing)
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
