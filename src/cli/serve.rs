//! `towline serve`: publishes files and folders, serves a folder of pools, or serves one file to rpmem clients.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use towline::weights::{Contents, FileTree, Links, Publication, Weights};
use towline::{Config, Engine, ErrorKind, PoolServer, PublishedFile, RpmemServer};

use crate::cli::arguments;
use crate::cli::terminal::{self, note, printable, say, say_ticket};

#[derive(clap::Args)]
pub struct Options {
    /// The files and folders to publish, each under its own name
    #[arg(value_name = "FILE", required_unless_present = "pools")]
    files: Vec<PathBuf>,
    /// Offer the files and block devices in this folder as pools, which clients can write, make and replace
    #[arg(long, value_name = "DIR")]
    pools: Option<PathBuf>,
    /// Serve one FILE to rpmem clients instead, at the HOST[:PORT] of an RDMA device. That protocol has
    /// no authentication, so it needs TOWLINE_ALLOW or TOWLINE_TRUST=network
    #[arg(long, value_name = "ADDR", value_parser = arguments::address, conflicts_with_all = ["pools", "listen", "ticket"])]
    rpmem: Option<String>,
    /// Where to listen, as HOST[:PORT]. A peer needs your key file, the same TOWLINE_SECRET, or the ticket
    #[arg(long, value_name = "ADDR", value_parser = arguments::address, default_value = "127.0.0.1:7400")]
    listen: String,
    /// Print a ticket: one word that works as ADDR, and lets in whoever has it
    #[arg(long)]
    ticket: bool,
    /// Also serve what a folder's links lead to outside that folder
    #[arg(long)]
    follow_links: bool,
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
    let (weights, links) = (
        Weights::new(&engine)?,
        if options.follow_links { Links::Anywhere } else { Links::Inside },
    );
    let (mut publications, mut count, mut bytes) = (Vec::new(), 0, 0);
    for path in &options.files {
        let published = publish(&engine, &weights, path, links).await;
        let (grant, publication, tree) =
            published.with_context(|| format!("cannot serve {}", path.display()))?;
        terminal::note_left_out(&tree);
        (count, bytes) = (count + tree.files().count(), bytes + tree.bytes());
        grants.push(grant);
        publications.push(publication);
    }
    publications
        .extend(options.pools.as_ref().map(|folder| weights.publish_pools(folder)).transpose()?);
    let listener = engine.listen(&options.listen).await?;
    let _server = options
        .pools
        .as_ref()
        .map(|folder| PoolServer::start(&engine, &listener, folder))
        .transpose()?;
    let size = HumanBytes(bytes);
    let files = match count {
        _ if options.files.is_empty() => None,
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

/// A file is published as a grant too, which a program can look up and read in any order.
async fn publish(
    engine: &Engine,
    weights: &Weights,
    path: &Path,
    links: Links,
) -> Result<(Option<PublishedFile>, Publication, FileTree)> {
    let name = own_name(path)?;
    let (publication, tree) = match weights.publish_path(&name, path, links).await {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("another file is also named {name:?}")
        }
        published => published?,
    };
    let grant = (tree.contents() == Contents::File)
        .then(|| engine.publish_file(&name, path))
        .transpose()?;
    Ok((grant, publication, tree))
}

/// The last step of the path as it was typed, or else the name of the folder that it stands for, as `.` does.
pub fn own_name(path: &Path) -> Result<String> {
    let real = path.canonicalize()?;
    let name = path.file_name().or(real.file_name()).context("it has no name")?;
    Ok(name.to_str().context("its name is not UTF-8")?.into())
}
