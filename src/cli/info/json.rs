//! `towline info --json`.

use anyhow::Result;
use serde_json::{Map, Value, json};
use towline::{Config, Engine, Gpu, Interface, IoDriver, RdmaPort, Transport};

use crate::cli::terminal::say_json;

fn reason<T>(trial: &towline::Result<T>) -> Option<String> {
    trial.as_ref().err().map(ToString::to_string)
}

fn port(port: &RdmaPort) -> Value {
    let gids = port.gids.iter().map(|gid| {
        json!({"index": gid.index, "kind": gid.kind, "address": gid.address.to_string(), "routable": gid.routable})
    });
    json!({
        "device": port.device,
        "port": port.port,
        "in_use": port.usable.is_ok(),
        "reason": reason(&port.usable),
        "gid_index": port.usable.as_ref().ok(),
        "mtu": port.mtu,
        "pci_address": port.pci_address,
        "numa_node": port.numa_node,
        "gigabits_per_second": port.gigabits_per_second,
        "near_gpus": port.near_gpus,
        "gids": gids.collect::<Value>(),
    })
}

pub fn print(config: &Config, engine: Option<&Engine>) -> Result<()> {
    let driver = |driver: &IoDriver| {
        let (trial, in_use) = (driver.probe(), engine.map(Engine::io_driver) == Some(*driver));
        json!({"name": driver.to_string(), "works": trial.is_ok(), "reason": reason(&trial), "in_use": in_use})
    };
    let transport = |transport: &Transport| {
        let (trial, allowed) =
            (transport.probe_with(config), config.transports.contains(transport));
        json!({"name": transport, "works": trial.is_ok(), "reason": reason(&trial), "allowed": allowed})
    };
    let gpu =
        |gpu: &Gpu| json!({"index": gpu.index, "name": gpu.name, "pci_address": gpu.pci_address});
    let chosen = Interface::chosen(config)?;
    let interface = |interface: &Interface| {
        let addresses = interface.addresses.iter().map(|(address, len)| format!("{address}/{len}"));
        json!({
            "name": interface.name,
            "addresses": addresses.collect::<Value>(),
            "up": interface.up,
            "mtu": interface.mtu,
            "megabits_per_second": interface.speed,
            "default_route": interface.default_route,
            "in_use": chosen.iter().any(|it| it.name == interface.name),
        })
    };
    let settings = config.variables().map(|(name, value)| (name.into(), value.into()));
    say_json(&json!({
        "version": env!("CARGO_PKG_VERSION"),
        "io_drivers": IoDriver::ALL.iter().map(driver).collect::<Value>(),
        "transports": Transport::ALL.iter().map(transport).collect::<Value>(),
        "gpus": Gpu::list().iter().flatten().map(gpu).collect::<Value>(),
        "interfaces": Interface::list()?.iter().map(interface).collect::<Value>(),
        "rdma_ports": RdmaPort::list(config).iter().flatten().map(port).collect::<Value>(),
        "credential": engine.map(Engine::describe_credential),
        "settings": settings.collect::<Map<_, _>>(),
    }))
}
