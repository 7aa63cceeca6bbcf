//! `towline serve`: publishes files, serves a folder of pools, or serves one file to rpmem clients.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use towline::{Config, Engine, ErrorKind, PoolServer, PublishedFile, RpmemServer};

use crate::terminal::{note, printable, say, say_ticket};

#[derive(clap::Args)]
pub struct Options {
    /// The files to publish
    #[arg(value_name = "FILE", required_unless_present = "pools")]
    files: Vec<PathBuf>,
    /// Offer the files and block devices in this folder as pools, which clients can write, make and replace
    #[arg(long, value_name = "DIR")]
    pools: Option<PathBuf>,
    /// Serve one FILE to rpmem clients instead, at the HOST:PORT of an RDMA device. That protocol has
    /// no authentication, so it needs TOWLINE_ALLOW or TOWLINE_TRUST=network
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["pools", "listen", "ticket"])]
    rpmem: Option<String>,
    /// Where to listen, as HOST:PORT. A peer needs your key file, the same TOWLINE_SECRET, or the ticket
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    listen: String,
    /// Print a ticket: one word that works as ADDR, and lets in whoever has it
    #[arg(long)]
    ticket: bool,
}

pub async fn run(options: Options) -> Result<()> {
    if let Some(address) = &options.rpmem {
        let [file] = options.files.as_slice() else { bail!("--rpmem serves one FILE") };
        let server = RpmemServer::start(&Config::from_env()?, address, file)?;
        say(format_args!(
            "serving {} to rpmem clients on {}",
            printable(&file.to_string_lossy()),
            server.local_addr()
        ))?;
        return std::future::pending().await;
    }
    // The grants are dropped after the engine, so that a peer hears that we have stopped, and not that a
    // grant was revoked.
    let mut grants = Vec::new();
    let engine = Engine::new(Config::from_env()?)?;
    for path in &options.files {
        grants.push(
            publish(&engine, path).with_context(|| format!("cannot serve {}", path.display()))?,
        );
    }
    let listener = engine.listen(&options.listen).await?;
    let _server = options
        .pools
        .as_ref()
        .map(|folder| PoolServer::start(&engine, &listener, folder))
        .transpose()?;
    let size = HumanBytes(grants.iter().map(|(_, len)| len).sum());
    let files = match grants.len() {
        0 => None,
        1 => Some(format!("1 file ({size})")),
        count => Some(format!("{count} files ({size})")),
    };
    let pools = options
        .pools
        .map(|folder| format!("the pools in {}", printable(&folder.to_string_lossy())));
    say(format_args!(
        "serving {} on {}",
        files.into_iter().chain(pools).collect::<Vec<_>>().join(" and "),
        listener.local_addr()
    ))?;
    if options.ticket {
        say_ticket(&listener)?;
        if listener.local_addr().ip().is_loopback() {
            note("The ticket works on this host only. For others, add --listen 0.0.0.0:7400.");
        }
    }
    // Discard notifications, which would otherwise take up memory until they reach their limit.
    let notifications = engine.notifications();
    while notifications.recv().await.is_some() {}
    bail!("the engine has stopped")
}

/// Publishes a file under its own name, and also gives its present length.
fn publish(engine: &Engine, path: &Path) -> Result<(PublishedFile, u64)> {
    let metadata = path.metadata()?;
    ensure!(!metadata.is_dir(), "it is a directory; name the files in it, or use --pools");
    ensure!(metadata.is_file(), "it is not a regular file");
    let name = path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?;
    match engine.publish_file(name, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("another file is also named {name:?}")
        }
        published => Ok((published?, metadata.len())),
    }
}
