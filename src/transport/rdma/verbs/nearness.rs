//! Finds which NICs are nearest to a GPU, from sysfs. Traffic between the two is fastest when they share
//! a PCIe switch, and slowest when it crosses between processors.

use std::path::{Path, PathBuf};

use crate::device::Gpu;

/// For each NIC, given by its sysfs folder: whether another NIC is nearer to `gpu`.
pub(super) fn far_from<'a>(gpu: &Gpu, nics: impl Iterator<Item = &'a Path>) -> Vec<bool> {
    let gpu = Path::new("/sys/bus/pci/devices").join(&gpu.pci_address);
    far_from_folder(&gpu, nics.map(|nic| nic.join("device")))
}

fn far_from_folder(gpu: &Path, nics: impl Iterator<Item = PathBuf>) -> Vec<bool> {
    let node = |device: &Path| std::fs::read_to_string(device.join("numa_node")).ok();
    // A device's real path lists the bridges above it.
    let path = |device: &Path| device.canonicalize().unwrap_or_default();
    let (our_path, our_node) = (path(gpu), node(gpu));
    let nearness = |nic: PathBuf| {
        let shared = path(&nic).iter().zip(&our_path).take_while(|(its, ours)| its == ours).count();
        (shared, our_node.is_some() && node(&nic) == our_node)
    };
    let all: Vec<_> = nics.map(nearness).collect();
    let best = all.iter().max();
    all.iter().map(|nic| Some(nic) < best).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_switch_beats_a_shared_node_which_beats_the_rest() {
        let sysfs = tempfile::tempdir().unwrap();
        let device = |path: &str, node: &str| {
            let folder = sysfs.path().join(path);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("numa_node"), node).unwrap();
            folder
        };
        let gpu = device("root0/switch/down0/gpu", "0");
        let nics = [
            device("root2/nic", "1"),
            device("root1/nic", "0"),
            device("root0/other/nic", "0"),
            device("root0/switch/down1/nic", "0"),
            device("root0/switch/down2/nic", "0"),
        ];
        let far = |gpu: &Path, count: usize| far_from_folder(gpu, nics[..count].iter().cloned());
        assert_eq!(far(&gpu, 5), [true, true, true, false, false]);
        assert_eq!(far(&gpu, 3), [true, true, false]);
        assert_eq!(far(&gpu, 2), [true, false]);
        assert_eq!(far(&sysfs.path().join("unknown"), 2), [false, false]);
    }
}
