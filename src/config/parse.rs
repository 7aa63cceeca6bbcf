//! The parsers of the settings' values. Each gives `None` for a text that it does not understand.
//!
//! The text arrives trimmed. It is also in lower case, unless it holds names, paths or a secret.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::allow::Allow;
use super::secret::Secret;

pub(super) fn count<T: FromStr>(text: &str) -> Option<T> {
    text.replace('_', "").parse().ok()
}

pub(super) fn count_or_auto<T: FromStr>(text: &str) -> Option<Option<T>> {
    or_auto(&text.replace('_', ""))
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text {
        "on" | "yes" | "true" | "1" => Some(true),
        "off" | "no" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', ' ', '\t', '\n']).filter(|item| !item.is_empty())
}

pub(super) fn names(text: &str) -> Option<Vec<String>> {
    if ["all", "auto"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Some(Vec::new());
    }
    // One `^` at the start excludes the whole list, as it does for NCCL and UCX.
    let mark = |item: &str| if text.starts_with('^') && !item.starts_with('^') { "^" } else { "" };
    let list: Vec<String> = items(text).map(|item| format!("{}{item}", mark(item))).collect();
    (!list.is_empty()).then_some(list)
}

pub(super) fn list<T: FromStr + Clone>(text: &str, all: &[T]) -> Option<Vec<T>> {
    if matches!(text, "all" | "auto") {
        return Some(all.to_vec());
    }
    items(text).map(|item| item.parse().ok()).collect()
}

pub(super) fn or_auto<T: FromStr>(text: &str) -> Option<Option<T>> {
    optional(text, |text| text.parse().ok())
}

pub(super) fn unless_off(text: &str) -> Option<Option<String>> {
    let lower = text.to_ascii_lowercase();
    Some((lower != "auto" && switch(&lower) != Some(false)).then(|| text.into()))
}

pub(super) fn optional<T>(text: &str, parse: fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text == "auto" { Some(None) } else { parse(text).map(Some) }
}

pub(super) fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(count(low.trim())?..=count(high.trim())?)
}

pub(super) fn allow_list(text: &str) -> Option<Option<Vec<Allow>>> {
    match text.to_ascii_lowercase().as_str() {
        "all" | "auto" => return Some(None),
        "none" => return Some(Some(Vec::new())),
        _ => {}
    }
    // A rule's options stay with the address before them.
    let mut rules: Vec<String> = Vec::new();
    for item in items(text) {
        match item.contains('=') {
            true => *rules.last_mut()? += &format!(" {item}"),
            false => rules.push(item.into()),
        }
    }
    let rules: Vec<Allow> = rules.iter().map(|rule| rule.parse().ok()).collect::<Option<_>>()?;
    (!rules.is_empty()).then_some(Some(rules))
}

/// Bytes that were not UTF-8 have been replaced by now. Such a text is refused, so that a secret does not
/// lose bits unnoticed.
pub(super) fn secret(text: &str) -> Option<Option<Secret>> {
    (!text.contains(char::REPLACEMENT_CHARACTER)).then(|| Some(Secret::from_text(text.as_bytes())))
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().replace('_', "").parse().ok()?;
    (number >= 0.0).then_some((number, unit))
}

/// Every unit is a power of 1,024, as is usual for memory, so `kb` means the same as `kib`.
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
        "ns" => 1e-9,
        "us" | "µs" | "usec" | "microseconds" => 1e-6,
        "ms" | "msec" | "milliseconds" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    Duration::try_from_secs_f64(number * seconds).ok()
}
