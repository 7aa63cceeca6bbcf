//! What the benchmarks that run the `towline` command share.

use std::process::Command;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const TOWLINE: &str = env!("CARGO_BIN_EXE_towline");

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs a `towline bench` of one workload. Gives WRITE and READ, in GB/s.
pub fn rates(bench: &mut Command) -> Result<[f64; 2]> {
    bench.args(["--json", "--seconds", "0.7"]).env_remove("TOWLINE_TCP_CONGESTION");
    let report: serde_json::Value = serde_json::from_str(&output(bench)?)?;
    let rate =
        |row: &serde_json::Value| Some(row["bytes"].as_f64()? / row["seconds"].as_f64()? / 1e9);
    Ok([
        rate(&report["results"][0]).ok_or("no WRITE row")?,
        rate(&report["results"][1]).ok_or("no READ row")?,
    ])
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
