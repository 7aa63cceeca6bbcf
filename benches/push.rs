//! `towline push` against `dd conv=fdatasync` and the transport itself, in alternating rounds.
//!
//! `cargo bench --bench push [-- ROUNDS [GIB]]`. It writes in the build folder.

mod common;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use common::{Result, TOWLINE, median, output};

fn peak_mib(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.trim_end_matches("kB").trim().parse::<f64>().ok()? / 1024.0)
}

/// A command's time in seconds, and the most memory that it was seen to have.
type Run = (f64, f64);

fn measure(command: &mut Command) -> Result<Run> {
    let (began, mut child, mut peak) =
        (Instant::now(), command.stderr(Stdio::null()).spawn()?, 0.0);
    while child.try_wait()?.is_none() {
        peak = peak_mib(child.id()).unwrap_or(peak);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    child
        .wait()?
        .success()
        .then(|| (began.elapsed().as_secs_f64(), peak))
        .ok_or(format!("{command:?} failed").into())
}

fn main() -> Result<()> {
    let mut numbers = std::env::args().filter_map(|argument| argument.parse::<usize>().ok());
    let (rounds, gib) = (numbers.next().unwrap_or(15).max(1), numbers.next().unwrap_or(1));
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (source, pools) = (folder.path().join("source"), folder.path().join("pools"));
    let (mut file, mut block, copy) =
        (File::create(&source)?, vec![0; 1 << 20], pools.join("copy"));
    for _ in 0..gib << 10 {
        fastrand::fill(&mut block);
        file.write_all(&block)?;
    }
    file.sync_all().and_then(|()| fs::create_dir(&pools))?;
    let (gigabytes, forget) = ((gib << 30) as f64 / 1e9, || {
        fs::remove_file(&copy).and_then(|()| File::open(&pools)?.sync_all())
    });

    println!("{gib} GiB; medians of {rounds} rounds, in GB/s; peak MiB");
    println!("transport      dd  itself    push   ratio  client  server  best dd  best push");
    for transport in ["local", "tcp"] {
        let towline = || {
            let mut command = Command::new(TOWLINE);
            command.env("TOWLINE_TRANSPORTS", transport);
            command
        };
        let mut server = towline()
            .args(["serve", "--listen", "127.0.0.1:0", "--pools"])
            .arg(&pools)
            .stdout(Stdio::piped())
            .spawn()?;
        let banner = BufReader::new(server.stdout.take().ok_or("no output")?)
            .lines()
            .next()
            .ok_or("no banner")??;
        let (mut dd, mut push) = (Command::new("dd"), towline());
        dd.args([format!("if={}", source.display()), format!("of={}", copy.display())]);
        dd.args(["bs=1M", "conv=fdatasync"]);
        push.arg("push").arg(&source).args(banner.rsplit(' ').next()).arg("copy");
        let mut run = || -> Result<(f64, Vec<[Run; 2]>)> {
            let itself = common::rates(towline().args(["bench", "--workload", "weights"]))?[0];
            measure(&mut push)?;
            output(Command::new("cmp").args([&source, &copy]))?;
            let mut samples = vec![[(0.0, 0.0); 2]; rounds];
            for (round, sample) in samples.iter_mut().enumerate() {
                // Taking turns to go first keeps them out of step with the system's periodic work.
                for which in [round % 2, 1 - round % 2] {
                    forget()?;
                    sample[which] = measure([&mut dd, &mut push][which])?;
                }
            }
            Ok((itself, samples))
        };
        let (measured, server_peak) = (run(), peak_mib(server.id()));
        server.kill().and_then(|()| server.wait())?;
        let ((itself, samples), server) = (measured?, server_peak.ok_or("the server has gone")?);
        let [dd, push] =
            [0, 1].map(|which| gigabytes / median(samples.iter().map(|sample| sample[which].0)));
        let [best_dd, best_push] = [0, 1].map(|which| {
            samples.iter().map(|sample| gigabytes / sample[which].0).fold(0.0, f64::max)
        });
        let (ratio, client) = (
            100.0 * push / dd.min(itself),
            samples.iter().map(|[_, push]| push.1).fold(0.0, f64::max),
        );
        println!(
            "{transport:9}{dd:8.2}{itself:8.2}{push:8.2}{ratio:7.0}%{client:8.0}{server:8.0}{best_dd:9.2}{best_push:11.2}"
        );
    }
    Ok(())
}
