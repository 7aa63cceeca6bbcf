//! The `towline` command. It uses only the library's public API.
//!
//! It is no part of the library. The binary includes it, and so does the Python package.

mod arguments;
mod bench;
mod catalog;
mod check;
mod child;
mod info;
mod logging;
mod ls;
mod output_file;
#[path = "../pool/permissions.rs"]
mod permissions;
mod pull;
mod push;
mod selftest;
mod serve;
mod signals;
mod stream;
mod terminal;
mod thread;
mod version;

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind as ClapError;
use clap::{Parser, Subcommand};

/// Moves bytes between the memory of two processes.
///
/// An address without a port has port 7400.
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
    Info(info::Options),
    /// Show whether this machine and a peer can work together, on which transport, and how fast
    Check(check::Options),
    /// Test the promises on every transport and GPU of this machine
    Selftest(selftest::Options),
}

impl Command {
    /// Whether the command runs until a signal ends it.
    fn is_server(&self) -> bool {
        matches!(self, Command::Serve(_) | Command::Bench(bench::Options { listen: Some(_), .. }))
    }

    async fn run(self, program: &[OsString]) -> Result<()> {
        match self {
            Command::Bench(options) => bench::run(options, program).await,
            Command::Serve(options) => serve::run(options).await,
            Command::Ls(options) => ls::run(options).await,
            Command::Pull(options) => pull::run(options).await,
            Command::Push(options) => push::run(options).await,
            Command::Info(options) => info::run(options),
            Command::Check(options) => check::run(options).await,
            Command::Selftest(options) => selftest::run(options, program).await,
        }
    }
}

/// Gives the exit status. `program` is the command line, without arguments, that starts this again.
pub fn main(program: &[OsString], words: Vec<OsString>) -> u8 {
    let command = match Cli::try_parse_from([&"towline".into()].into_iter().chain(&words)) {
        Ok(cli) => cli.command,
        Err(error)
            if !error.use_stderr()
                || error.kind() == ClapError::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) => {
            terminal::complain(&arguments::complaint(error));
            return 2;
        }
    };
    match run(command, program, &words) {
        Ok(()) => 0,
        Err(error) if error.is::<terminal::ReaderLeft>() => 0,
        Err(error) => {
            terminal::complain(&format!("{error:#}"));
            1
        }
    }
}

fn run(command: Command, program: &[OsString], words: &[OsString]) -> Result<()> {
    let is_ticket = |word: &&OsString| word.to_string_lossy().parse::<towline::Ticket>().is_ok();
    // A second one would become the name of a file or a pool, where others can read it.
    ensure!(words.iter().filter(is_ticket).count() < 2, "only ADDR can be a ticket");
    let is_server = command.is_server();
    logging::start(
        is_server,
        matches!(command, Command::Info(_) | Command::Check(_) | Command::Selftest(_)),
    )?;
    if is_server {
        raise_descriptor_limit();
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start")?;
    let ended = runtime.block_on(async {
        let caught = signals::catch().context("cannot start")?;
        // Dropping the command is what removes its temporary files and stops its child.
        tokio::select! {
            result = command.run(program) => result.map(|()| None),
            signal = caught => Ok(Some(signal)),
        }
    });
    drop(runtime);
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
