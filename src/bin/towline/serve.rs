//! `towline serve`

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use towline::{Config, Engine, ErrorKind, Grant};

use crate::terminal::say;

#[derive(clap::Args)]
pub struct Options {
    /// The files to publish
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Where to listen, as HOST:PORT. Without TOWLINE_SECRET or TOWLINE_ALLOW, whoever can reach it
    /// can read the files
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    listen: String,
}

pub async fn run(options: Options) -> Result<()> {
    // Dropped after the engine, so that a peer hears that we stopped, and not of a revoked grant.
    let mut grants = Vec::new();
    let engine = Engine::new(Config::from_env()?)?;
    for path in &options.files {
        grants.push(
            publish(&engine, path).with_context(|| format!("cannot serve {}", path.display()))?,
        );
    }
    let address = engine.listen(&options.listen).await?.local_addr();
    let size = HumanBytes(grants.iter().map(|grant| grant.descriptor().len()).sum());
    let files = if grants.len() == 1 { "file" } else { "files" };
    say(format_args!("serving {} {files} ({size}) on {address}", grants.len()))?;
    // Left unread, notifications would take up memory, to their limit.
    let notifications = engine.notifications();
    while notifications.recv().await.is_some() {}
    bail!("the engine has stopped")
}

fn publish(engine: &Engine, path: &Path) -> Result<Grant> {
    // Before opening, which for a FIFO would wait for a writer.
    let metadata = path.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory; name the files in it");
    ensure!(metadata.is_file(), "it is not a regular file");
    let name = path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?;
    match engine.grant_file(File::open(path)?)?.publish(name) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("another file is also named {name:?}")
        }
        published => Ok(published?),
    }
}
