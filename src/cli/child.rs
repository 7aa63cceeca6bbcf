//! The second process of a benchmark or a self-test on one host.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::cli::terminal::TICKET_LABEL;
use crate::cli::thread::off_thread;

pub struct Child(std::process::Child);

impl Child {
    /// Runs this program with `arguments`, and gives the ticket that it prints.
    /// That works even where there is no key file.
    pub fn start(program: &[OsString], arguments: &[&str]) -> Result<(String, Self)> {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(arguments);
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

    /// Returns once it has stopped.
    pub fn freeze(&self) -> Result<()> {
        kill_process(Pid::from_child(&self.0), Signal::STOP)?;
        Ok(waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED).map(drop)?)
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), Signal::CONT)?)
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
