//! Settings, and the parsers for values as people type them. `docs/configuration.md` is their reference.
//!
//! An engine checks its `Config` once, when it starts, and never changes it.

mod allow;
mod parse;
mod rules;
mod secret;
mod settings;
mod show;
mod spelling;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

pub use self::allow::Allow;
pub(crate) use self::rules::{DeviceRule, InterfaceRule};
pub use self::secret::Secret;
pub use self::settings::Config;
pub(crate) use self::settings::{DURATIONS, has_efa};
use self::settings::{SETTINGS, Setting};
use self::spelling::{misspelling_of, nearest_variable};
use crate::error::{Error, Result};

/// A way of moving bytes between two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// RDMA verbs, on InfiniBand or RoCE.
    Verbs,
    /// Shared memory and direct copies, between processes on one host.
    Local,
    /// TCP.
    Tcp,
    /// RDMA through libfabric, on the Elastic Fabric Adapter (EFA) of AWS.
    Libfabric,
}

impl Transport {
    /// Whether NICs move the bytes themselves.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Verbs | Self::Libfabric)
    }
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

/// Whom an engine lets in, and whom it believes when it dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trust {
    /// Only a peer that proves the secret, the user's key file or a ticket.
    Credentials,
    /// Any peer that trusts the network too.
    Network,
}

/// Whether payloads are encrypted. Handshakes and control messages always are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encryption {
    /// They cross TCP in clear, if the peer's setting is `Off` too.
    Off,
    /// They are encrypted on TCP.
    On,
    /// They are encrypted on TCP, and RDMA is not used.
    Required,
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

named!(
    Transport,
    Local = "local",
    Verbs = "verbs" | "rdma",
    Libfabric = "libfabric" | "efa",
    Tcp = "tcp"
);
named!(AddressFamily, Ipv4 = "ipv4" | "inet", Ipv6 = "ipv6" | "inet6");
named!(IoDriver, Uring = "uring" | "io_uring" | "io-uring", Epoll = "epoll");

named!(Trust, Credentials = "credentials", Network = "network");
named!(
    Encryption,
    Off = "off" | "no" | "false" | "0",
    On = "on" | "yes" | "true" | "1",
    Required = "required"
);

/// Reads a size as the settings take it, such as `4096`, `64k` or `1.5 GiB`. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64> {
    let bad = || Error::invalid(format!("{text:?} is not a size, such as 4096 or 64KiB"));
    parse::size(&text.trim().to_ascii_lowercase()).ok_or_else(bad)
}

impl Config {
    /// The defaults, changed by the `TOWLINE_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self> {
        for (name, _) in std::env::vars_os() {
            if let Some(meant) = misspelling_of(&name.to_string_lossy()) {
                tracing::warn!(
                    "{name:?} is not a setting, and has no effect; did you mean {meant}?"
                );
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
            // The suggestion takes the form that was typed: a variable's, or a keyword's.
            let meant = match nearest_variable(&wanted) {
                variable if upper == wanted => variable.into(),
                variable => field_of(variable),
            };
            return Err(Error::invalid(format!(
                "{name:?} is not a setting; did you mean {meant}?"
            )));
        };
        let (text, mut changed) = (value.trim(), self.clone());
        if !text.is_empty() && (set(&mut changed, text).is_none() || !is_valid(&changed)) {
            let shown =
                if *accepts == secret::A_SECRET { "set".into() } else { format!("{value:?}") };
            return Err(Error::invalid(format!("{variable} is {shown}, but it takes {accepts}")));
        }
        *self = changed;
        Ok(())
    }

    /// Every variable, with this configuration's value in a form that the variable takes. A secret
    /// shows as `(hidden)`.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        SETTINGS.iter().map(|setting| {
            let (variable, shown) = (setting.variable, (setting.show)(self));
            // A slip may have put the secret itself in place of its file's path.
            let may_be_secret =
                variable.ends_with("SECRET_FILE") && shown != "auto" && !Path::new(&shown).exists();
            (variable, if may_be_secret { show::HIDDEN.into() } else { shown })
        })
    }

    /// The secret and then the old one, as far as they are set.
    pub(crate) fn load_secrets(&self) -> Result<Vec<Secret>> {
        let new =
            Secret::load("TOWLINE_SECRET", self.secret.as_ref(), self.secret_file.as_deref())?;
        let (old, old_file) = (self.old_secret.as_ref(), self.old_secret_file.as_deref());
        match (new, Secret::load("TOWLINE_OLD_SECRET", old, old_file)?) {
            (None, Some(_)) => Err(Error::invalid("an old secret needs a TOWLINE_SECRET too")),
            (new, old) => Ok(new.into_iter().chain(old).collect()),
        }
    }

    pub(crate) fn device_rules(&self) -> Vec<DeviceRule<'_>> {
        self.rdma_devices.iter().filter_map(|item| DeviceRule::parse(item)).collect()
    }

    /// Whether it says which devices to use, and not only which to leave out.
    pub(crate) fn names_rdma_devices(&self) -> bool {
        self.device_rules().iter().any(|rule| !rule.excludes)
    }

    pub(crate) fn check_allows_rdma(&self) -> Result<()> {
        let why = "RDMA is not encrypted, and TOWLINE_ENCRYPTION is required";
        (self.encryption != Encryption::Required)
            .then_some(())
            .ok_or_else(|| Error::unsupported(why))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Some(Setting { variable, accepts, .. }) = SETTINGS.iter().find(|s| !(s.is_valid)(self))
        else {
            return Ok(());
        };
        let field = field_of(variable);
        Err(Error::invalid(format!("Config::{field} ({variable}) takes {accepts}")))
    }
}

fn field_of(variable: &str) -> String {
    variable.trim_start_matches("TOWLINE_").to_ascii_lowercase()
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.variables()).finish()
    }
}
