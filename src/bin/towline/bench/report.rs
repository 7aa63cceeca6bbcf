//! A benchmark's results, for people and for programs.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use towline::{Config, IoDriver, Transport};

use super::workload::{Op, Workload, name};
use crate::info::congestion_control;
use crate::terminal::say;

#[derive(Serialize)]
pub struct Row {
    transport: String,
    workload: Workload,
    op: Op,
    blocks: u64,
    /// The bytes of one transfer, which is all its blocks together.
    bytes: u64,
    seconds: f64,
}

impl Row {
    pub fn new(
        transport: Transport,
        workload: Workload,
        shrink: NonZeroU64,
        op: Op,
        median: Duration,
    ) -> Self {
        let (blocks, len) = workload.shape(shrink);
        Self {
            transport: transport.to_string(),
            workload,
            op,
            blocks,
            bytes: blocks * len,
            seconds: median.as_secs_f64(),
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
    let line = |[transport, workload, op, blocks, time, rate]: [&str; 6]| {
        say(format_args!("{transport:<11}{workload:<10}{op:<7}{blocks:>15}{time:>13}{rate:>13}"))
    };
    line(["transport", "workload", "op", "blocks", "median", "throughput"])?;
    for Row { transport, workload, op, blocks, bytes, seconds } in rows {
        let size = match bytes / blocks {
            len @ ..1024 => format!("{len} B"),
            len @ ..0x10_0000 => format!("{} KiB", len >> 10),
            len => format!("{} MiB", len >> 20),
        };
        let time = if *seconds < 1e-3 {
            format!("{:.1} us", seconds * 1e6)
        } else {
            format!("{:.2} ms", seconds * 1e3)
        };
        let rate = if *workload == Workload::Ping {
            "-".into()
        } else {
            format!("{:.2} GB/s", *bytes as f64 / seconds / 1e9)
        };
        line([transport, &name(workload), &name(op), &format!("{blocks} x {size}"), &time, &rate])?;
    }
    let (lanes, congestion) = (config.tcp_lanes, congestion_control(config));
    let encryption = config.encryption;
    say(format_args!(
        "\nEvery byte verified. This end: {driver}, {lanes} lanes, {congestion} congestion control, \
         encryption {encryption}."
    ))
}
