//! The second process of a benchmark on one host.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use towline::Transport;

use crate::cli::terminal::TICKET_LABEL;
use crate::cli::thread::off_thread;

pub struct Child(std::process::Child);

impl Child {
    /// Starts the target process, and gives its ticket. That works even where there is no key file.
    pub fn start(program: &[OsString], transport: Transport) -> Result<(String, Self)> {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args([
            "bench",
            "--child",
            "--ticket",
            "--listen",
            "127.0.0.1:0",
            "--transport",
            &transport.to_string(),
        ]);
        // The child's errors go to the same pipe as its output, so that a failure to start can become our
        // own one-line error.
        let (output, input) = io::pipe()?;
        command
            .stdin(Stdio::piped())
            .stdout(input.try_clone()?)
            .stderr(input)
            .env("TOWLINE_LOG", "off");
        let child = Self(command.spawn().context("cannot start a second process")?);
        drop(command);
        let mut said = String::new();
        for line in BufReader::new(output.take(1 << 16)).lines() {
            said = line?;
            if let Some(ticket) = said.strip_prefix(TICKET_LABEL) {
                return Ok((ticket.to_owned(), child));
            }
        }
        bail!("the second process did not start: {}", said.trim_start_matches("towline: "))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// In the child: ends when standard input closes, which happens however the parent ends.
pub async fn orphaned() {
    let _ = off_thread(|| io::copy(&mut io::stdin(), &mut io::sink())).await;
}
