//! Guesses which setting a misspelt name was meant to be.

use super::settings::SETTINGS;

/// Every variable that Towline reads.
fn known_variables() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.variable).chain(["TOWLINE_LOG"])
}

/// The variable that `name` was most likely meant to be.
pub(super) fn nearest_variable(name: &str) -> &'static str {
    let meant = |word| if matches!(word, "KEY" | "TOKEN" | "PASSWORD") { "SECRET" } else { word };
    let name = name.trim_start_matches("TOWLINE_");
    let typed: Vec<&str> = name.split('_').map(meant).collect();
    // Whole words count most, in any order. Spelling decides the rest.
    let likeness = |known: &&str| {
        let known = known.trim_start_matches("TOWLINE_");
        let shared = known.split('_').filter(|word| typed.contains(word)).count();
        let words = shared as f64 / typed.len().max(known.split('_').count()) as f64;
        6.0 * words + strsim::jaro_winkler(name, known)
    };
    let nearest = known_variables().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest.expect("there are settings")
}

/// What a variable of the environment was meant to be, if it looks like ours and is not.
pub(super) fn misspelling_of(name: &str) -> Option<&'static str> {
    let upper = name.trim().to_ascii_uppercase();
    let one_slip_away = |known: &&str| {
        known.len().abs_diff(upper.len()) <= 1 && strsim::osa_distance(known, &upper) <= 1
    };
    let meant = known_variables().find(|known| *known == upper);
    let meant = meant.or_else(|| known_variables().find(one_slip_away));
    let meant = meant.or_else(|| upper.starts_with("TOWLINE_").then(|| nearest_variable(&upper)));
    meant.filter(|&meant| meant != name)
}
