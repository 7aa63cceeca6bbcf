//! Reads addresses as the commands take them, and words clap's complaints.

use std::convert::Infallible;
use std::net::Ipv6Addr;

use clap::error::{ContextKind, ContextValue};

const DEFAULT_PORT: u16 = 7400;

/// Adds the default port to a host that has none. Whatever else is wrong, the engine names.
pub fn address(typed: &str) -> Result<String, Infallible> {
    let (ticket, host) = typed.split_at(typed.rfind('@').map_or(0, |at| at + 1));
    let host = host.trim();
    let is_ipv6 = host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
    let is_ticket = host.to_ascii_lowercase().contains("towlineticket");
    let is_name = !host.contains(':') && !is_ticket && !host.bytes().all(|it| it.is_ascii_digit());
    Ok(if is_ipv6 {
        format!("{ticket}[{host}]:{DEFAULT_PORT}")
    } else if is_name || host.ends_with(']') {
        format!("{ticket}{host}:{DEFAULT_PORT}")
    } else {
        typed.into()
    })
}

/// clap's message on one line, without its usage text.
pub fn complaint(mut error: clap::Error) -> String {
    // That tip would make a file's name of a mistyped flag.
    error.remove(ContextKind::Suggested);
    if let (Some(ContextValue::String(typed)), Some(ContextValue::String(meant))) =
        (error.get(ContextKind::InvalidArg), error.get(ContextKind::SuggestedArg))
        && strsim::osa_distance(typed, meant) > 2
        && !meant.starts_with(typed)
    {
        error.remove(ContextKind::SuggestedArg);
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let said =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    let said: Vec<String> =
        said.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    format!("{} (see --help)", said.join("; "))
}

#[test]
fn only_a_host_without_a_port_gets_the_default() {
    for (typed, meant) in [
        (" decode-3 ", "decode-3:7400"),
        ("10.0.0.7", "10.0.0.7:7400"),
        ("::", "[::]:7400"),
        ("[fe80::1%eth0]", "[fe80::1%eth0]:7400"),
        ("[::1]:0", "[::1]:0"),
        ("towlineticketabc", "towlineticketabc"),
        ("towlineticketabc@gateway", "towlineticketabc@gateway:7400"),
        ("7400", "7400"),
    ] {
        assert_eq!(address(typed).unwrap(), meant);
    }
}
