//! A benchmark's results, for people and for programs.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use towline::{Config, IoDriver, Transport};

use super::workload::{Op, Shape, name};
use crate::cli::info::congestion_control;
use crate::cli::terminal::{duration, rate, say};

#[derive(Serialize)]
pub struct Row {
    transport: String,
    workload: String,
    op: Op,
    blocks: u64,
    /// The bytes of one transfer, which is all its blocks together.
    bytes: u64,
    /// The median.
    seconds: f64,
    p90_seconds: f64,
    p99_seconds: f64,
    /// How many were timed.
    transfers: usize,
}

impl Row {
    /// `times` are sorted, and at least one.
    pub fn new(
        transport: Transport,
        workload: &str,
        shape: Shape,
        op: Op,
        times: &[Duration],
    ) -> Self {
        let percentile = |percent: usize| times[times.len() * percent / 100].as_secs_f64();
        Self {
            transport: transport.to_string(),
            workload: workload.into(),
            op,
            blocks: shape.blocks,
            bytes: shape.blocks * shape.len,
            seconds: percentile(50),
            p90_seconds: percentile(90),
            p99_seconds: percentile(99),
            transfers: times.len(),
        }
    }
}

pub fn json(results: &[Row]) -> Result<()> {
    #[derive(Serialize)]
    struct Report<'a> {
        results: &'a [Row],
    }
    say(serde_json::to_string(&Report { results })?)
}

pub fn table(rows: &[Row], config: &Config, driver: IoDriver) -> Result<()> {
    let line = |[transport, workload, op, blocks, median, p90, p99, rate]: [&str; 8]| {
        say(format_args!(
            "{transport:<10}{workload:<9}{op:<6}{blocks:>15}{median:>11}{p90:>11}{p99:>11}{rate:>12}"
        ))
    };
    line(["transport", "workload", "op", "blocks", "median", "p90", "p99", "throughput"])?;
    for row @ Row { transport, workload, op, blocks, bytes, .. } in rows {
        let size = match bytes / blocks {
            len if len.trailing_zeros() >= 20 => format!("{} MiB", len >> 20),
            len if len.trailing_zeros() >= 10 => format!("{} KiB", len >> 10),
            len => format!("{len} B"),
        };
        let [median, p90, p99] = [row.seconds, row.p90_seconds, row.p99_seconds]
            .map(|it| duration(Duration::from_secs_f64(it)));
        let rate = if workload == "ping" { "-".into() } else { rate(*bytes as f64 / row.seconds) };
        line([
            transport,
            workload,
            &name(op),
            &format!("{blocks} x {size}"),
            &median,
            &p90,
            &p99,
            &rate,
        ])?;
    }
    let (lanes, congestion) =
        (config.tcp_lanes.max(config.tcp_max_lanes), congestion_control(config));
    let encryption = config.encryption;
    say(format_args!(
        "\nEvery byte verified. This end: {driver}, up to {lanes} lanes, {congestion} congestion control, \
         encryption {encryption}."
    ))
}
