//! Draws which GPUs each NIC in use is nearest to.

use std::collections::BTreeMap;

use towline::{Gpu, RdmaPort};

/// Its lines. There are none for a host without GPUs.
pub fn draw(ports: &[RdmaPort], gpus: &[Gpu]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&RdmaPort>>::new();
    for port in ports.iter().filter(|port| !port.near_gpus.is_empty()) {
        groups.entry(&port.near_gpus).or_default().push(port);
    }
    let gpu = |address: &String| match gpus.iter().find(|gpu| gpu.pci_address == *address) {
        Some(gpu) => format!("GPU {}", gpu.index),
        // The driver hides it from this process.
        None => format!("GPU at {address}"),
    };
    let mut lines = Vec::new();
    for (addresses, ports) in groups {
        lines.push(addresses.iter().map(gpu).collect::<Vec<_>>().join(", "));
        for (at, port) in ports.iter().enumerate() {
            let branch = if at + 1 == ports.len() { "└─" } else { "├─" };
            lines.push(format!("{branch} {}:{}", port.device, port.port));
        }
    }
    lines
}
