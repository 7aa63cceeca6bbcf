//! Settings, and the parsers for values as people type them. `docs/configuration.md` is their reference.
//!
//! An engine checks its `Config` once, when it starts, and never changes it.

mod allow;
mod parse;
mod rules;
mod secret;
mod settings;
mod show;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;

pub use self::allow::Allow;
pub(crate) use self::rules::{DeviceRule, InterfaceRule};
pub use self::secret::Secret;
pub use self::settings::Config;
pub(crate) use self::settings::DURATIONS;
use self::settings::{SETTINGS, Setting};
use crate::error::{Error, Result};

/// A way of moving bytes between two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA verbs, on InfiniBand or RoCE.
    Verbs,
    /// Shared memory and direct copies, between processes on one host.
    Local,
    /// TCP.
    Tcp,
}

/// How an engine waits for its sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoDriver {
    /// io_uring.
    Uring,
    /// epoll, which works where io_uring is refused.
    Epoll,
}

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressFamily {
    /// IPv4.
    Ipv4,
    /// IPv6.
    Ipv6,
}

/// Gives an enum its list of values, and names that print and parse.
macro_rules! named {
    ($type:ident, $($variant:ident = $name:literal $(| $alias:literal)*),+) => {
        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),+ }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($name $(| $alias)* => Ok(Self::$variant),)+
                    _ => Err(Error::invalid(format!("{text:?} is not one of {}", [$($name),+].join(", ")))),
                }
            }
        }
    };
}

named!(Transport, Local = "local", Verbs = "verbs" | "rdma", Tcp = "tcp");
named!(AddressFamily, Ipv4 = "ipv4" | "inet", Ipv6 = "ipv6" | "inet6");
named!(IoDriver, Uring = "uring" | "io_uring" | "io-uring", Epoll = "epoll");

impl Config {
    /// The defaults, changed by the `TOWLINE_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self> {
        for (name, _) in std::env::vars_os() {
            let known =
                name == "TOWLINE_LOG" || SETTINGS.iter().any(|setting| name == setting.variable);
            if !known && name.as_encoded_bytes().starts_with(b"TOWLINE_") {
                tracing::warn!("{name:?} is not a setting, and has no effect");
            }
        }
        Self::from_variables(|name| std::env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let mut config = Self::default();
        for Setting { variable, .. } in SETTINGS {
            if let Some(value) = lookup(variable) {
                config.set(variable, &value.to_string_lossy())?;
            }
        }
        Ok(config)
    }

    /// Sets one setting, as if the variable `name` had this value. The case of `name` and its `TOWLINE_`
    /// prefix do not matter. After an empty value or an error, the configuration is as it was.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let upper = name.trim().to_ascii_uppercase();
        let wanted = format!("TOWLINE_{}", upper.strip_prefix("TOWLINE_").unwrap_or(&upper));
        let Some(Setting { variable, accepts, set, is_valid, .. }) =
            SETTINGS.iter().find(|setting| setting.variable == wanted)
        else {
            return Err(Error::invalid(format!("{name:?} is not a setting")));
        };
        let (text, mut changed) = (value.trim(), self.clone());
        if !text.is_empty() && (set(&mut changed, text).is_none() || !is_valid(&changed)) {
            let shown =
                if *variable == "TOWLINE_SECRET" { "set".into() } else { format!("{value:?}") };
            return Err(Error::invalid(format!("{variable} is {shown}, but it takes {accepts}")));
        }
        *self = changed;
        Ok(())
    }

    /// Every variable, with this configuration's value in a form that the variable takes. A secret
    /// shows as `(hidden)`.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|setting| (setting.variable, (setting.show)(self)))
    }

    pub(crate) fn load_secret(&self) -> Result<Option<Secret>> {
        match (&self.secret, &self.secret_file) {
            (Some(_), Some(_)) => {
                Err(Error::invalid("TOWLINE_SECRET and TOWLINE_SECRET_FILE are both set"))
            }
            (secret, None) => Ok(secret.clone()),
            (None, Some(path)) => Secret::read(path).map(Some),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Some(Setting { variable, accepts, .. }) = SETTINGS.iter().find(|s| !(s.is_valid)(self))
        else {
            return Ok(());
        };
        let field = variable.trim_start_matches("TOWLINE_").to_ascii_lowercase();
        Err(Error::invalid(format!("Config::{field} ({variable}) takes {accepts}")))
    }
}
