//! Parses `host:port` as people type it, and resolves it to the socket addresses that the settings allow.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::interface::family_rank;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::BlockingPool;

const HOST_BYTES: usize = 255;
/// The longest part of a name that DNS allows.
const LABEL_BYTES: usize = 63;
/// Debian and Ubuntu map the host's own name to this.
const DEBIAN_OWN_NAME: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// Two spellings of one host and port compare equal, so they share a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Without a port, or with port 0, the engine picks one.
    pub(crate) fn parse_for_listening(text: &str) -> Result<Self> {
        if super::Ticket::is_meant(text) {
            return Err(Error::invalid("a ticket is for dialling; listen at HOST:PORT"));
        }
        let is_host = !text.trim().bytes().all(|byte| byte.is_ascii_digit());
        Self::parse(text).or_else(|error| {
            Self::parse(&format!("{}:0", text.trim())).ok().filter(|_| is_host).ok_or(error)
        })
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            let form = "write HOST:PORT, such as decode-3:7400, 10.0.0.7:7400 or [::1]:7400";
            let shown: String = text.chars().take(HOST_BYTES).collect();
            Error::invalid(format!("the address {shown:?} {why}; {form}"))
        };
        // It is not repeated in the error, since it may be most of a ticket.
        if text.split(|letter: char| !letter.is_alphanumeric()).any(|run| run.len() > LABEL_BYTES) {
            return Err(Error::invalid("the text is neither HOST:PORT nor a whole ticket"));
        }
        let trimmed = text.trim();
        let split = trimmed.rsplit_once(':').filter(|_| !trimmed.ends_with(']'));
        let (host, port) = split.ok_or_else(|| {
            bad(if trimmed.parse::<u16>().is_ok() { "has no host" } else { "has no port" })
        })?;
        let host = host.trim_end();
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) => {
                normal_ipv6(inner).ok_or_else(|| bad("has no IPv6 address in its brackets"))?
            }
            None if host.is_empty() => return Err(bad("has no host")),
            None if host.contains("://") => return Err(bad("is a URL")),
            None if host.contains(':') => return Err(bad("needs brackets and a port")),
            None if !is_name(host) => return Err(bad("has no valid host name")),
            None => host.to_ascii_lowercase(),
        };
        if port.contains('/') {
            return Err(bad("has a path"));
        }
        let port = port.trim_start().parse().map_err(|_| bad("has no port from 0 to 65535"))?;
        Ok(Self { host, port })
    }

    /// Best first, and at least one.
    pub(crate) async fn resolve(
        &self,
        config: &Config,
        pool: &BlockingPool,
    ) -> Result<Vec<SocketAddr>> {
        let name = (self.host.clone(), self.port);
        let look_up = move || name.to_socket_addrs();
        let is_numeric = self.host.parse::<IpAddr>().is_ok();
        self.usable(if is_numeric { look_up() } else { pool.run(look_up).await? }, config)
    }

    /// Like `resolve`, for a listener.
    ///
    /// Many hosts map their own name to loopback, while other hosts know that name by a real address.
    /// Whoever listens under it means to be reached by them, so it stands for every interface.
    pub(crate) async fn resolve_for_listening(
        &self,
        config: &Config,
        pool: &BlockingPool,
    ) -> Result<Vec<SocketAddr>> {
        let mut found = self.resolve(config, pool).await?;
        found.sort_by_key(|address| address.ip().is_loopback());
        let host = self.host.as_str();
        let means_loopback = host.parse::<IpAddr>().is_ok()
            || host.contains("localhost")
            || host.contains("loopback");
        if means_loopback || !found[0].ip().is_loopback() {
            return Ok(found);
        }
        let own = rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase();
        if own.split('.').next() == host.split('.').next() || found[0].ip() == DEBIAN_OWN_NAME {
            tracing::info!(
                "this host maps its name {host} to loopback; listening on every interface"
            );
            let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
            return Ok(everywhere.map(|ip| SocketAddr::new(ip, self.port)).into());
        }
        tracing::warn!(
            "{host} is a loopback address here, so other hosts cannot connect to {self}"
        );
        Ok(found)
    }

    /// Resolves on this thread, and gives only the best address.
    pub(crate) fn resolve_blocking(&self, config: &Config) -> Result<SocketAddr> {
        Ok(self.usable((self.host.as_str(), self.port).to_socket_addrs(), config)?[0])
    }

    pub(super) fn usable(
        &self,
        found: std::io::Result<impl Iterator<Item = SocketAddr>>,
        config: &Config,
    ) -> Result<Vec<SocketAddr>> {
        let unresolved = |why: &dyn fmt::Display| {
            Error::new(ErrorKind::Unreachable, format!("cannot resolve {}: {why}", self.host))
        };
        let mut found: Vec<SocketAddr> = found.map_err(|error| unresolved(&error))?.collect();
        // The unspecified address is always kept, since `[::]` serves both families.
        found.retain(|address| {
            address.ip().is_unspecified() || family_rank(config, address.ip()).is_some()
        });
        found.sort_by_key(|address| family_rank(config, address.ip()));
        if found.is_empty() {
            Err(unresolved(&"it has no address that TOWLINE_ADDRESS_FAMILIES allows"))
        } else {
            Ok(found)
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= HOST_BYTES
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

fn normal_ipv6(text: &str) -> Option<String> {
    match text.split_once('%') {
        Some((ip, zone)) => {
            is_name(zone).then_some(format!("{}%{zone}", ip.parse::<Ipv6Addr>().ok()?))
        }
        None => Some(text.parse::<Ipv6Addr>().ok()?.to_canonical().to_string()),
    }
}

/// Turns `::ffff:a.b.c.d`, which is how a dual-stack listener sees an IPv4 peer, into an IPv4 address.
pub(crate) fn unmapped(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_in_a_form_that_parses_back() {
        for (typed, printed) in [
            (" 127.0.0.1:80\n", "127.0.0.1:80"),
            ("Decode-3 : 7400", "decode-3:7400"),
            ("[0:0::1]:1", "[::1]:1"),
            ("[::FFFF:127.0.0.1]:9", "127.0.0.1:9"),
            ("[FE80::1%Eth0]:7", "[fe80::1%Eth0]:7"),
        ] {
            let address = Address::parse(typed).unwrap();
            assert_eq!(address.to_string(), printed);
            assert_eq!(Address::parse(printed).unwrap(), address);
        }
    }

    #[test]
    fn a_bad_address_shows_the_right_form() {
        for typed in [
            "",
            "host",
            "7400",
            ":7400",
            "::1",
            "[::1]",
            "[x]:1",
            "a:65536",
            "a b:1",
            "tcp://a:1",
            "a:1/b",
            "a\0:1",
        ] {
            assert!(
                Address::parse(typed).unwrap_err().to_string().contains("HOST:PORT"),
                "{typed}"
            );
        }
    }
}
