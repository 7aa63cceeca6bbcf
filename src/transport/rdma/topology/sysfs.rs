//! Reads where devices are attached, and how fast their links are. A container sees the whole host's PCI
//! devices there, and nothing here starts a GPU's driver.

use std::path::Path;

use super::PciPlace;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";

fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

/// `device` is a PCI device's folder, or a link to it. Its real path lists the bridges above it.
pub(crate) fn place_of(device: &Path) -> PciPlace {
    let real = device.canonicalize().unwrap_or_default();
    let steps: Vec<String> = real.iter().map(|step| step.to_string_lossy().into()).collect();
    let root = steps.iter().position(|step| step.starts_with("pci") && step.contains(':'));
    let path = root.map(|root| steps[root..].to_vec()).unwrap_or_default();
    PciPlace { path, node: read(device, "numa_node").parse().ok() }
}

pub(crate) fn place_at(pci_address: &str) -> PciPlace {
    place_of(&Path::new(PCI_DEVICES).join(pci_address))
}

/// The speed of a port of the RDMA device in this folder. Its file reads like `400 Gb/sec (4X NDR)`.
pub(crate) fn gigabits(device: &Path, port: u8) -> Option<u32> {
    let rate = read(device, &format!("ports/{port}/rate"));
    Some(rate.split(' ').next()?.parse::<f32>().ok()?.ceil() as u32).filter(|&speed| speed > 0)
}

/// Every GPU and other accelerator of the host, in the order of their addresses.
pub(crate) fn gpus() -> Vec<PciPlace> {
    gpus_in(Path::new(PCI_DEVICES))
}

fn gpus_in(devices: &Path) -> Vec<PciPlace> {
    let is_gpu = |device: &Path| match read(device, "class").get(..6) {
        // A 3D controller, another display controller, or a processing accelerator.
        Some("0x0302" | "0x0380" | "0x1200") => true,
        // A server's management chip is a VGA controller too, so only NVIDIA's and AMD's count.
        Some("0x0300") => matches!(&*read(device, "vendor"), "0x10de" | "0x1002"),
        _ => false,
    };
    let all = std::fs::read_dir(devices).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = all.filter(|device| is_gpu(device)).collect();
    found.sort();
    found.iter().map(|device| place_of(device)).collect()
}

#[test]
fn gpus_bridges_and_speeds_are_read() {
    let sysfs = tempfile::tempdir().unwrap();
    let (devices, write) = (sysfs.path().join("devices"), |file: &Path, text: &str| {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, format!("{text}\n")).unwrap();
    });
    std::fs::create_dir(&devices).unwrap();
    for (address, class, vendor, node) in [
        ("0000:1b:00.0", "0x030200", "0x10de", "1"),
        ("0000:1a:00.0", "0x120000", "0x1002", "-1"),
        ("0000:03:00.0", "0x030000", "0x1a03", "0"),
        ("0000:18:00.0", "0x020700", "0x15b3", "0"),
    ] {
        let folder = sysfs.path().join("pci0000:15/0000:15:01.0").join(address);
        for (name, text) in [("class", class), ("vendor", vendor), ("numa_node", node)] {
            write(&folder.join(name), text);
        }
        std::os::unix::fs::symlink(folder, devices.join(address)).unwrap();
    }
    let found: Vec<_> =
        gpus_in(&devices).into_iter().map(|gpu| (gpu.path.join(" "), gpu.node)).collect();
    let path = |address| format!("pci0000:15 0000:15:01.0 {address}");
    assert_eq!(found, [(path("0000:1a:00.0"), None), (path("0000:1b:00.0"), Some(1))]);

    write(&devices.join("ports/1/rate"), "400 Gb/sec (4X NDR)");
    write(&devices.join("ports/2/rate"), "2.5 Gb/sec (1X SDR)");
    assert_eq!([1, 2, 3].map(|port| gigabits(&devices, port)), [Some(400), Some(3), None]);
}
