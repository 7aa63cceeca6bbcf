//! Prints the settings' values in a form that `parse` reads back.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::allow::Allow;
use super::secret::Secret;
use super::{AddressFamily, Encryption, IoDriver, Transport, Trust};

/// Is printed in place of a secret. It is too short to be one, so copied output cannot become a secret.
pub(super) const HIDDEN: &str = "(hidden)";

pub(super) trait Show {
    fn show(&self) -> String;
}

macro_rules! as_displayed {
    ($($type:ty),+) => {$(
        impl Show for $type {
            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

as_displayed!(u8, usize, String, AddressFamily, Encryption, IoDriver, Transport, Trust);

/// Every `u64` setting is a size.
impl Show for u64 {
    fn show(&self) -> String {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|&(shift, _)| *self > 0 && self.trailing_zeros() >= shift) {
            Some((shift, unit)) => format!("{}{unit}", self >> shift),
            None => self.to_string(),
        }
    }
}

impl Show for bool {
    fn show(&self) -> String {
        if *self { "on" } else { "off" }.into()
    }
}

impl Show for Duration {
    fn show(&self) -> String {
        format!("{self:?}").replace('µ', "u")
    }
}

impl Show for PathBuf {
    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl Show for RangeInclusive<u16> {
    fn show(&self) -> String {
        format!("{}-{}", self.start(), self.end())
    }
}

impl Show for Option<Vec<Allow>> {
    fn show(&self) -> String {
        let Some(rules) = self else { return "all".into() };
        let rules: Vec<String> = rules.iter().map(Allow::to_string).collect();
        if rules.is_empty() { "none".into() } else { rules.join(", ") }
    }
}

impl Show for Option<Secret> {
    fn show(&self) -> String {
        if self.is_some() { HIDDEN } else { "" }.into()
    }
}

impl<T: Show> Show for Option<T> {
    fn show(&self) -> String {
        self.as_ref().map_or("auto".into(), T::show)
    }
}

impl<T: Show> Show for Vec<T> {
    fn show(&self) -> String {
        if self.is_empty() {
            "auto".into()
        } else {
            self.iter().map(T::show).collect::<Vec<_>>().join(",")
        }
    }
}
