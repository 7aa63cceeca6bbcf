//! Slows the workers' links, and takes them down for a moment.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::Result;

const ISOLATED: &str = "SOAK_ISOLATED";

/// Whether this runs under `scripts/rdma-guest`, whose first wire then carries the bytes.
pub fn in_guest() -> bool {
    std::env::var_os("RDMA_GUEST").is_some()
}

/// Starts this program again in a network namespace of its own, unless its network is private already.
pub fn isolate() -> Result<()> {
    if !in_guest() && std::env::var_os(ISOLATED).is_none() {
        let mut again = Command::new("unshare");
        again.args(if rustix::process::geteuid().is_root() {
            &["--net"][..]
        } else {
            &["--net", "--map-root-user"]
        });
        again.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
        return Err(format!("cannot run unshare: {}", again.env(ISOLATED, "1").exec()).into());
    }
    run("ip link set lo up")
}

fn run(line: &str) -> Result<()> {
    let status = Command::new("sh").args(["-ec", line]).status()?;
    status.success().then_some(()).ok_or_else(|| format!("{line}: {status}").into())
}

#[derive(Default)]
pub struct Network {
    /// When the present fault ends, and the command that ends it.
    fault: Option<(Instant, String)>,
    pub slowdowns: u32,
    pub flaps: u32,
}

impl Network {
    /// Ends a fault that is due, and now and then begins another.
    pub fn step(&mut self, now: Instant) -> Result<()> {
        if let Some((_, mend)) = self.fault.take_if(|(until, _)| *until <= now) {
            return run(&mend);
        } else if self.fault.is_some() || fastrand::u8(..20) > 0 {
            return Ok(());
        }
        let device = if in_guest() { "roce1" } else { "lo" };
        let (spoil, mend, longest_ms) = if self.slowdowns <= self.flaps {
            self.slowdowns += 1;
            let rate = format!("rate {}mbit", fastrand::u32(10..200));
            // Soft-RoCE cannot destroy a queue pair whose packets are queued, unless a delay has detached them.
            let shaper = if in_guest() {
                format!("netem delay 1us {rate}")
            } else {
                format!("tbf {rate} burst 256k latency 200ms")
            };
            (
                format!("tc qdisc add dev {device} root {shaper}"),
                format!("tc qdisc del dev {device} root"),
                4000,
            )
        } else {
            self.flaps += 1;
            (format!("ip link set {device} down"), format!("ip link set {device} up"), 2500)
        };
        self.fault = Some((now + Duration::from_millis(fastrand::u64(..longest_ms)), mend));
        run(&spoil)
    }
}
