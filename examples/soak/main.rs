//! Eight processes transfer at random while they are killed and stopped, their links slow down and
//! flap, and they revoke their grants.
//!
//! `cargo run --release --example soak [-- SECONDS]`, 600 by default. It needs `unshare`, `ip` and `tc`.
//! It fails on a wrong byte, on a byte that left after its fence, on a transfer that hangs, and if the
//! memory or descriptors of two workers that are never killed grow.

mod network;
mod worker;

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKERS: usize = 8;
/// The first this many are only ever stopped.
const SURVIVORS: usize = 2;
/// Several times the longest stop and every timeout together.
const HANG: Duration = Duration::from_secs(45);

/// Transfers that succeeded and failed, grants revoked, and bytes verified.
type Counts = [AtomicU64; 4];

struct Worker {
    child: Child,
    life: u64,
    /// Grows only when every one of its tasks has finished another round.
    rounds: Arc<AtomicU64>,
    last_round: (u64, Instant),
    stopped_until: Option<Instant>,
}

impl Worker {
    fn start(number: usize, life: u64, totals: &Arc<Counts>) -> Result<Self> {
        let arguments = ["worker".into(), number.to_string(), life.to_string()];
        let mut child = Command::new(std::env::current_exe()?)
            .args(arguments)
            .stdout(Stdio::piped())
            .spawn()?;
        let (reports, rounds) =
            (BufReader::new(child.stdout.take().ok_or("no pipe")?), Arc::<AtomicU64>::default());
        let (totals, latest) = (Arc::clone(totals), Arc::clone(&rounds));
        std::thread::spawn(move || {
            for line in reports.lines().map_while(std::io::Result::ok) {
                let mut numbers = line.split(' ').filter_map(|number| number.parse().ok());
                latest.store(numbers.next().unwrap_or(0), Ordering::Relaxed);
                totals
                    .iter()
                    .zip(numbers)
                    .for_each(|(total, more)| _ = total.fetch_add(more, Ordering::Relaxed));
            }
        });
        Ok(Self { child, life, rounds, last_round: (0, Instant::now()), stopped_until: None })
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    fn look_after(&mut self, now: Instant) -> Result<()> {
        if let Some(status) = self.child.try_wait()? {
            return Err(format!("a worker has failed: {status}").into());
        }
        if self.stopped_until.take_if(|until| *until <= now).is_some() {
            self.signal(Signal::CONT)?;
        }
        match self.rounds.load(Ordering::Relaxed) {
            rounds if rounds != self.last_round.0 => self.last_round = (rounds, now),
            _ if now - self.last_round.1 > HANG => return Err("a worker hangs".into()),
            _ => {}
        }
        Ok(())
    }

    /// Resident KiB, and descriptors.
    fn usage(&self) -> Result<[u64; 2]> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let resident = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse().ok());
        Ok([
            resident.ok_or("no VmRSS")?,
            std::fs::read_dir(format!("/proc/{}/fd", self.child.id()))?.count() as u64,
        ])
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn supervise(duration: Duration) -> Result<()> {
    network::isolate()?;
    let (mut network, totals) = (network::Network::default(), Arc::<Counts>::default());
    let mut workers: Vec<Worker> =
        (0..WORKERS).map(|number| Worker::start(number, 0, &totals)).collect::<Result<_>>()?;
    let (began, mut kills, mut stops, mut samples) =
        (Instant::now(), 0, 0, [const { Vec::new() }; SURVIVORS]);
    while began.elapsed() < duration {
        std::thread::sleep(Duration::from_millis(100));
        let (now, number) = (Instant::now(), fastrand::usize(..WORKERS));
        workers.iter_mut().try_for_each(|worker| worker.look_after(now))?;
        for (samples, worker) in samples.iter_mut().zip(&workers) {
            samples.push(worker.usage()?);
        }
        network.step(now)?;
        match fastrand::u8(..20) {
            0 if number >= SURVIVORS => {
                let life = workers.remove(number).life + 1;
                workers.insert(number, Worker::start(number, life, &totals)?);
                kills += 1;
            }
            1 if workers[number].stopped_until.is_none() => {
                workers[number].signal(Signal::STOP)?;
                workers[number].stopped_until =
                    Some(now + Duration::from_millis(fastrand::u64(..4000)));
                stops += 1;
            }
            _ => {}
        }
    }
    let [succeeded, failed, revoked, bytes] =
        totals.each_ref().map(|total| total.load(Ordering::Relaxed));
    let network::Network { slowdowns, flaps, .. } = network;
    println!(
        "{kills} kills, {stops} stops, {slowdowns} slow links, {flaps} flaps, {revoked} revocations"
    );
    println!(
        "{succeeded} transfers succeeded and {failed} failed; {} MiB verified, no wrong byte and no hang",
        bytes >> 20
    );
    for (number, samples) in samples.iter().enumerate() {
        for (column, what) in ["KiB resident", "descriptors"].into_iter().enumerate() {
            let median = |quarter: &[[u64; 2]]| {
                let mut values: Vec<u64> = quarter.iter().map(|sample| sample[column]).collect();
                values.sort();
                values[values.len() / 2]
            };
            let quarters: Vec<u64> =
                samples.chunks_exact((samples.len() / 4).max(1)).take(4).map(median).collect();
            println!("worker {number}, median of each quarter: {quarters:?} {what}");
            // The first quarter is still touching its pages, and a short run hardly gets past that.
            if duration.as_secs() >= 120 && quarters[3] > quarters[1] + quarters[1] / 10 {
                return Err(format!("{what} have grown").into());
            }
        }
    }
    (succeeded > 0).then_some(()).ok_or("nothing succeeded".into())
}

fn main() -> Result<()> {
    match std::env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [role, number, life] if role == "worker" => worker::run(number.parse()?, life.parse()?),
        [] => supervise(Duration::from_secs(600)),
        [seconds] => supervise(Duration::from_secs(seconds.parse::<u64>()?.max(1))),
        _ => Err("usage: soak [SECONDS]".into()),
    }
}
