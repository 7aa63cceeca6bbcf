//! Reads addresses and environment variables in the forms that FlagCX's and Mooncake's callers use.

use std::net::Ipv6Addr;

use towline::{Listener, Result};

/// Whether the variable has a value. An empty one counts as unset.
pub fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.to_string_lossy().trim().is_empty())
}

fn is_ipv6(host: &str) -> bool {
    host.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

pub fn join_host_and_port(host: &str, port: impl std::fmt::Display) -> String {
    let host = host.trim();
    if is_ipv6(host) { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Puts brackets round an IPv6 address, which these callers join to a port with a bare colon.
pub fn with_brackets(session: &str) -> String {
    let parts = session.trim().rsplit_once(':');
    parts.map_or_else(|| session.into(), |(host, port)| join_host_and_port(host, port))
}

/// Listens on every interface: in both families, or in IPv4 on a host without IPv6.
pub async fn listen_everywhere(
    port: u16,
    listen: impl AsyncFn(String) -> Result<Listener>,
) -> Result<Listener> {
    match listen(format!("[::]:{port}")).await {
        Ok(listener) => Ok(listener),
        Err(_) => listen(format!("0.0.0.0:{port}")).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_ipv6_address_gets_brackets() {
        for (typed, meant) in [
            (" ::1:7400 ", "[::1]:7400"),
            ("fe80::1%eth0:7", "[fe80::1%eth0]:7"),
            ("[::1]:7400", "[::1]:7400"),
            ("decode-3:7400", "decode-3:7400"),
            ("decode-3", "decode-3"),
            ("::1", "::1"),
        ] {
            assert_eq!(with_brackets(typed), meant);
        }
    }
}
