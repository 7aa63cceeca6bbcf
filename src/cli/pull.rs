//! `towline pull`: copies a peer's file, folder or pool.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar};
use towline::weights::{Contents, FetchOptions, Offered};
use towline::{Config, Engine};

use crate::cli::arguments;
use crate::cli::catalog::Catalog;
use crate::cli::terminal::{BYTES_BAR, note, printable, progress_bar};
use crate::cli::{output_file, stream};

/// A pull that shares leaves once no other has asked it for anything for this long.
const LINGER: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// Where the peer listens, as HOST[:PORT] or a ticket
    #[arg(value_name = "ADDR", value_parser = arguments::address)]
    address: String,
    /// The name of a file, a folder or a pool; `towline ls` lists them
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// For a folder, its copy. For a file, the file to write, the directory to put it in, or - for standard
    /// output [default: NAME]
    out: Option<PathBuf>,
    /// Fetch from other pulls that have this flag, and pass on to them what has come
    #[arg(long)]
    share: bool,
}

pub async fn run(options: Options) -> Result<()> {
    let engine = Engine::new(Config::from_env()?)?;
    let catalog = Catalog::of(&engine, &options.address).await?;
    // `ls` shows a folder with a slash after its name.
    let (name, began) = (options.name.strip_suffix('/').unwrap_or(&options.name), Instant::now());
    let offered = catalog.offered(name).await?;
    let is_folder = offered.as_ref().is_some_and(|offered| offered.contents == Contents::Folder);
    refuse_part_of_a_folder(&catalog, name).await?;
    refuse_a_second_name(&catalog, name, options.out.as_deref()).await?;
    let path = destination(name, options.out.clone(), is_folder)?;
    let pulling = || format!("cannot pull {name:?} to {}", path.display());
    let bar = progress_bar(0, BYTES_BAR)?;
    let done = |len: u64, detail: &str| {
        bar.finish_and_clear();
        let shown =
            printable(&if path == Path::new("-") { name.into() } else { path.to_string_lossy() });
        note(format_args!(
            "pulled {shown} ({}) in {:.2} s{detail}",
            HumanBytes(len),
            began.elapsed().as_secs_f64()
        ));
    };

    let Some(offered) = offered.filter(|_| is_folder || output_file::is_replaced(&path)) else {
        let found = catalog.find(name).await?;
        ensure!(
            !options.share,
            "--share needs a file or a folder from `towline serve`, and a regular file as OUT"
        );
        bar.set_length(found.descriptor.len());
        stream::pull(&engine, &catalog.peer, found.descriptor, &path, &bar)
            .await
            .with_context(pulling)?;
        done(found.descriptor.len(), "");
        return Ok(());
    };
    let fetching = fetch_options(&engine, &offered, &bar, options.share);
    let fetched = catalog
        .weights
        .pull(&options.address, &offered.name, &path, fetching)
        .await
        .with_context(pulling)?;
    let report = fetched.report();
    let there = report.len.saturating_sub(report.from_publishers + report.from_sharers);
    let details = [(there, "was there already"), (report.from_sharers, "came from other pulls")];
    let details = details
        .iter()
        .filter(|(bytes, _)| *bytes > 0)
        .map(|(bytes, what)| format!("; {} {what}", HumanBytes(*bytes)));
    done(report.len, &details.collect::<String>());
    if report.left_out > 0 {
        note(format_args!(
            "The server leaves out {} of the folder's entries, and says why when it starts.",
            report.left_out
        ));
    }
    fetched.until_unneeded(LINGER).await;
    Ok(())
}

fn fetch_options(
    engine: &Engine,
    offered: &Offered,
    bar: &ProgressBar,
    shares: bool,
) -> FetchOptions {
    bar.set_length(offered.len);
    let bar = bar.downgrade();
    let options =
        FetchOptions::new().retry_for(engine.config().timeout).progress(move |progress| {
            bar.upgrade().inspect(|bar| bar.set_position(progress.done));
        });
    if shares { options.share() } else { options }
}

async fn refuse_part_of_a_folder(catalog: &Catalog, name: &str) -> Result<()> {
    if let Some((folder, _)) = name.split_once('/')
        && !catalog.has(name).await?
        && catalog.offered(folder).await?.is_some_and(|it| it.contents == Contents::Folder)
    {
        bail!("a folder is always pulled whole, so pull {folder:?} and not {name:?}");
    }
    Ok(())
}

/// `pull ADDR a b` is easily typed for "pull both", and would put the bytes of `a` over `b`.
async fn refuse_a_second_name(catalog: &Catalog, name: &str, out: Option<&Path>) -> Result<()> {
    let Some(out) = out
        .and_then(Path::to_str)
        .map(|out| out.trim_end_matches('/'))
        .filter(|&out| out != name && out != "-")
    else {
        return Ok(());
    };
    let is_there = Path::new(out).symlink_metadata().is_ok();
    if is_there && catalog.has(out).await? && catalog.has(name).await? {
        bail!(
            "the server has {out:?} too, and `pull` takes one name; to put {name:?} there, write ./{out}"
        );
    }
    Ok(())
}

fn destination(name: &str, out: Option<PathBuf>, is_folder: bool) -> Result<PathBuf> {
    let directory = match out {
        Some(out) if is_folder => {
            ensure!(
                out != Path::new("-"),
                "{name:?} is a folder, which cannot go to standard output"
            );
            ensure!(!out.is_file(), "{name:?} is a folder, but {} is a file", out.display());
            return Ok(out);
        }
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
