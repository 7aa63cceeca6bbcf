//! Values as people type them. The text arrives trimmed and in lower case.

use std::str::FromStr;
use std::time::Duration;

use super::Transport;

pub(super) fn count(text: &str) -> Option<usize> {
    text.replace('_', "").parse().ok()
}

pub(super) fn transports(text: &str) -> Option<Vec<Transport>> {
    if matches!(text, "all" | "auto") {
        return Some(Transport::ALL.to_vec());
    }
    let items = text.split([',', ';', ' ', '\t']).filter(|item| !item.is_empty());
    items.map(|item| item.parse().ok()).collect()
}

pub(super) fn or_auto<T: FromStr>(text: &str) -> Option<Option<T>> {
    if text == "auto" { Some(None) } else { text.parse().ok().map(Some) }
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().replace('_', "").parse().ok()?;
    (number >= 0.0).then_some((number, unit))
}

/// Every unit is a power of 1,024, as it is wherever memory is measured.
pub(super) fn size(text: &str) -> Option<u64> {
    let (number, unit) = number_and_unit(text)?;
    let shift = match unit {
        "" | "b" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        _ => return None,
    };
    Some((number * f64::from(1u32 << shift)) as u64)
}

pub(super) fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = number_and_unit(text)?;
    let seconds = match unit {
        "ms" | "msec" | "milliseconds" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number * seconds).ok()
}
