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

/// Its time in seconds, and the most memory that it was seen to have.
fn measure(command: &mut Command) -> Result<(f64, f64)> {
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
    let (rounds, gib) = (numbers.next().unwrap_or(5).max(1), numbers.next().unwrap_or(1));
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

    println!("{gib} GiB; medians of {rounds} rounds, in GB/s and of each round's ratio; peak MiB");
    println!("transport      dd  itself    push   ratio  client  server");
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
        let round = |_| -> Result<[f64; 5]> {
            let mut dd = Command::new("dd");
            dd.args([format!("if={}", source.display()), format!("of={}", copy.display())]);
            let dd = gigabytes / measure(dd.args(["bs=1M", "conv=fdatasync"]))?.0;
            forget()?;
            let itself = common::rates(towline().args(["bench", "--workload", "weights"]))?[0];
            let (seconds, peak) = measure(
                towline().arg("push").arg(&source).args(banner.rsplit(' ').next()).arg("copy"),
            )?;
            output(Command::new("cmp").args([&source, &copy]))?;
            forget()?;
            Ok([dd, itself, gigabytes / seconds, gigabytes / seconds / dd.min(itself), peak])
        };
        let (samples, server_peak) =
            ((0..rounds).map(round).collect::<Result<Vec<_>>>(), peak_mib(server.id()));
        server.kill().and_then(|()| server.wait())?;
        let samples = samples?;
        let [dd, itself, push, ratio] =
            [0, 1, 2, 3].map(|at| median(samples.iter().map(|sample| sample[at])));
        let (client, server) = (
            samples.iter().map(|sample| sample[4]).fold(0.0, f64::max),
            server_peak.ok_or("the server has gone")?,
        );
        println!(
            "{transport:9}{dd:8.2}{itself:8.2}{push:8.2}{:7.0}%{client:8.0}{server:8.0}",
            100.0 * ratio
        );
    }
    Ok(())
}
