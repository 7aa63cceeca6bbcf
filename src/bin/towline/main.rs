//! The `towline` command. It uses only the library's public API.

mod bench;
mod catalog;
mod info;
mod logging;
mod ls;
mod output_file;
#[path = "../../pool/permissions.rs"]
mod permissions;
mod pull;
mod push;
mod serve;
mod stream;
mod terminal;
mod version;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind as ClapError;
use clap::{Parser, Subcommand};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use tokio::signal::unix::{SignalKind, signal};

/// Moves bytes between the memory of two processes.
///
/// TOWLINE_* variables change the engine's settings, and `towline info` shows them.
/// TOWLINE_LOG=debug prints what the engine does.
#[derive(Parser)]
#[command(name = "towline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure transfers between two processes, checking every byte
    Bench(bench::Options),
    /// Publish files and folders read-only, or offer a folder of durable pools
    Serve(serve::Options),
    /// List a peer's files, folders, pools and tensors
    Ls(ls::Options),
    /// Fetch a file, a folder or a pool
    Pull(pull::Options),
    /// Upload a file as a durable pool, or a folder as many
    Push(push::Options),
    /// Show which drivers and transports work here, and the settings
    Info,
}

impl Command {
    /// Whether the command runs until a signal ends it.
    fn is_server(&self) -> bool {
        matches!(self, Command::Serve(_) | Command::Bench(bench::Options { listen: Some(_), .. }))
    }

    async fn run(self) -> Result<()> {
        match self {
            Command::Bench(options) => bench::run(options).await,
            Command::Serve(options) => serve::run(options).await,
            Command::Ls(options) => ls::run(options).await,
            Command::Pull(options) => pull::run(options).await,
            Command::Push(options) => push::run(options).await,
            Command::Info => info::run(),
        }
    }
}

fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error)
            if !error.use_stderr()
                || error.kind() == ClapError::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) => {
            terminal::complain(&usage_error(&error));
            return ExitCode::from(2);
        }
    };
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<terminal::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            terminal::complain(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// clap's message and tips on one line, without its usage text.
fn usage_error(error: &clap::Error) -> String {
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let said =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    let said: Vec<String> =
        said.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    format!("{} (see --help)", said.join("; "))
}

fn run(command: Command) -> Result<()> {
    let is_ticket = |word: &OsString| word.to_string_lossy().parse::<towline::Ticket>().is_ok();
    // A second one would become the name of a file or a pool, where others can read it.
    ensure!(std::env::args_os().filter(is_ticket).count() < 2, "only ADDR can be a ticket");
    let is_server = command.is_server();
    logging::start(is_server, matches!(command, Command::Info))?;
    if is_server {
        raise_descriptor_limit();
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start")?;
    let ended = runtime.block_on(async {
        let catch = |number| signal(SignalKind::from_raw(number)).context("cannot start");
        // Once SIGXFSZ is caught, passing `ulimit -f` is an ordinary write error.
        let (mut interrupt, mut terminate, _too_large) =
            (catch(SIGINT)?, catch(SIGTERM)?, catch(SIGXFSZ)?);
        // Dropping the command is what removes its temporary files and stops its child.
        tokio::select! {
            result = command.run() => result.map(|()| None),
            _ = interrupt.recv() => Ok(Some(SIGINT)),
            _ = terminate.recv() => Ok(Some(SIGTERM)),
        }
    });
    runtime.shutdown_background();
    if let (Some(signal), false) = (ended?, is_server) {
        terminal::complain("interrupted");
        // Die of the signal, since a shell stops its loop only if the command did.
        signal_hook::low_level::emulate_default_handler(signal)?;
    }
    Ok(())
}

/// Raises the limit on open files. The usual soft limit of 1,024 would allow only about 170 peers.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
