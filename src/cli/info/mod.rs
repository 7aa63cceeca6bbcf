//! `towline info`: shows which drivers, transports, GPUs and interfaces work on this host, and the
//! settings.

mod json;
mod topology;

use anyhow::Result;
use indicatif::HumanBytes;
use rustix::process::{Resource, getrlimit};
use towline::{Config, Engine, Gpu, Interface, IoDriver, RdmaPort, Transport};

use crate::cli::terminal::say;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: Options) -> Result<()> {
    let config = Config::from_env()?;
    let engine = Engine::new(config.clone());
    if options.json {
        json::print(&config, engine.as_ref().ok())?;
        return Ok(engine.map(drop)?);
    }
    let chosen = engine.as_ref().ok().map(Engine::io_driver);

    say(format_args!("towline {}\n\nI/O drivers", env!("CARGO_PKG_VERSION")))?;
    for &driver in IoDriver::ALL {
        row(
            driver,
            driver.probe(),
            if chosen == Some(driver) { "works, in use" } else { "works" },
        )?;
    }
    say("\nTransports")?;
    for &transport in Transport::ALL {
        let allowed = config.transports.contains(&transport);
        row(
            transport,
            transport.probe_with(&config),
            if allowed { "works" } else { "works, but TOWLINE_TRANSPORTS leaves it out" },
        )?;
    }
    say("\nGPUs")?;
    let gpus = Gpu::list();
    match &gpus {
        Ok(gpus) => gpus.iter().try_for_each(|Gpu { index, name, pci_address, .. }| {
            say(format_args!("  {index:<7}{name}, PCI {pci_address}"))
        })?,
        Err(reason) => say(format_args!("  none: {reason}"))?,
    }
    interfaces(&config)?;
    let ports = RdmaPort::list(&config).unwrap_or_default();
    if !ports.is_empty() {
        rdma(&ports)?;
    }
    let drawing = topology::draw(&ports, &gpus.unwrap_or_default());
    if !drawing.is_empty() {
        say("\nNearest ports")?;
        drawing.iter().try_for_each(|line| say(format_args!("  {line}")))?;
    }
    if let Ok(engine) = &engine {
        say(format_args!("\nCredential\n  {}", engine.describe_credential()))?;
    }
    say("\nSettings")?;
    for (variable, value) in config.variables() {
        match variable {
            "TOWLINE_TCP_CONGESTION" => {
                say(format_args!("  {variable:<32}{}", congestion_control(&config)))?
            }
            _ if ["RDMA", "LIBFABRIC"].iter().any(|it| variable.contains(it))
                && ports.is_empty() => {}
            _ => say(format_args!("  {variable:<32}{value}"))?,
        }
    }
    Ok(engine.map(drop)?)
}

fn interfaces(config: &Config) -> Result<()> {
    say("\nInterfaces")?;
    let chosen = Interface::chosen(config)?;
    for Interface { name, addresses, up, mtu, speed, default_route, .. } in Interface::list()? {
        let left_out =
            up && !addresses.is_empty() && chosen.iter().all(|interface| interface.name != name);
        let facts = [
            (!up).then(|| "down".into()),
            mtu.map(|mtu| format!("MTU {mtu}")),
            speed.map(|speed| format!("{speed} Mb/s")),
            default_route.then(|| "default route".into()),
            left_out.then(|| "left out by the settings".into()),
        ];
        let addresses = addresses.iter().map(|(address, len)| format!("{address}/{len}"));
        let line: Vec<String> = addresses.chain(facts.into_iter().flatten()).collect();
        say(format_args!("  {:<6} {}", name.escape_debug().to_string(), line.join(", ")))?;
    }
    Ok(())
}

fn rdma(ports: &[RdmaPort]) -> Result<()> {
    say("\nRDMA ports")?;
    let mut advice = Vec::new();
    for RdmaPort {
        device,
        port,
        usable,
        mtu,
        pci_address,
        numa_node,
        gids,
        gigabits_per_second,
        ..
    } in ports
    {
        let name = if *port == 0 { device.clone() } else { format!("{device}:{port}") };
        let facts = [
            Some(
                usable
                    .as_ref()
                    .map_or_else(|reason| format!("not used: {reason}"), |_| "in use".into()),
            ),
            gigabits_per_second.map(|speed| format!("{speed} Gb/s")),
            mtu.map(|mtu| format!("MTU {mtu}")),
            pci_address.as_ref().map(|address| format!("PCI {address}")),
            numa_node.map(|node| format!("NUMA node {node}")),
        ];
        say(format_args!(
            "  {name}  {}",
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        ))?;
        for gid in gids {
            let chosen = usable.as_ref().is_ok_and(|&index| index == gid.index);
            let mark = if chosen { "  (preferred)" } else { "" };
            say(format_args!("    GID {:<4}{:<12}{}{mark}", gid.index, gid.kind, gid.address))?;
            if chosen && !gid.routable {
                advice.push(format!("{name} has no routable RoCE v2 GID in use, so it reaches only its own segment. Give its interface an IP address."));
            }
        }
        if let Some(mtu @ ..4096) = mtu.filter(|_| usable.is_ok()) {
            advice.push(format!("{name} sends packets of {mtu} bytes. 4096 is faster, and on RoCE needs an interface MTU of 4200 along the whole path."));
        }
    }
    match getrlimit(Resource::Memlock).current {
        None => say("  Locked memory: unlimited")?,
        Some(limit) => {
            say(format_args!("  Locked memory: {}", HumanBytes(limit)))?;
            advice.push(
                "Without CAP_IPC_LOCK, every region counts against the memlock limit once for each device, and one \
                 that does not fit moves over TCP. Lift it with `ulimit -l unlimited`, LimitMEMLOCK=infinity \
                 (systemd) or --ulimit memlock=-1 (Docker).".into(),
            );
        }
    }
    advice.iter().try_for_each(|line| say(format_args!("  Advice: {line}")))
}

fn row(name: impl std::fmt::Display, trial: towline::Result<()>, if_it_works: &str) -> Result<()> {
    match trial {
        Ok(()) => say(format_args!("  {name:<10} {if_it_works}")),
        Err(reason) => say(format_args!("  {name:<10} unavailable: {reason}")),
    }
}

/// The congestion control algorithm in use: the setting, or else the system's default.
pub fn congestion_control(config: &Config) -> String {
    config.tcp_congestion.clone().unwrap_or_else(|| {
        let system = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control");
        system.map_or_else(|_| "unknown".into(), |name| name.trim().into())
    })
}
