//! Output for people: result lines, one-line errors, progress bars, and the escaping of a peer's text.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The reader of our output has closed it, as `head` does. That is not a failure.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

/// Prints a line of the result. Unlike `println!`, it does not panic.
pub fn say(line: impl fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => anyhow::anyhow!(ReaderLeft),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}

/// JSON itself escapes only some of what a terminal obeys. This escapes the rest, in JSON's own way.
pub fn say_json(value: &serde_json::Value) -> Result<()> {
    let escape = |character: char| match is_unsafe(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    say(value.to_string().chars().map(escape).collect::<String>())
}

pub const TICKET_LABEL: &str = "ticket: ";

pub fn say_ticket(listener: &towline::Listener) -> Result<()> {
    say(format_args!("{TICKET_LABEL}{}", listener.ticket()?))
}

/// Prints a line that is not part of the result.
pub fn note(line: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn note_left_out(tree: &towline::weights::FileTree) {
    for (path, why) in tree.left_out() {
        note(format_args!("{} is left out: {why}", printable(&path.to_string_lossy())));
    }
}

pub fn complain(message: &str) {
    // The library's errors hide tickets, which a slip can put in the place of any argument.
    let hidden = towline::Error::new(towline::ErrorKind::InvalidInput, message);
    note(format_args!("towline: {}", printable(&hidden.to_string())));
}

/// Whether it could move the cursor, start a line or reorder the text.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes whatever is unsafe.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

pub fn duration(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..1e-3 => format!("{:.1} us", seconds * 1e6),
        seconds => format!("{:.2} ms", seconds * 1e3),
    }
}

pub fn rate(bytes_a_second: f64) -> String {
    match bytes_a_second {
        ..1e8 => format!("{:.2} MB/s", bytes_a_second / 1e6),
        _ => format!("{:.2} GB/s", bytes_a_second / 1e9),
    }
}

pub const BYTES_BAR: &str = "[{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// Draws only on a terminal, and leaves nothing behind.
pub fn progress_bar(len: u64, template: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(template)?.progress_chars("=> ");
    Ok(ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear))
}
