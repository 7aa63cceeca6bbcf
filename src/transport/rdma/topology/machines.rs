//! Models of real machines, after their makers' diagrams, and the choices that are made on them.

use super::{PciPlace, PortFacts, far_from_gpu, spare_ports};

#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) gpus: Vec<PciPlace>,
    pub(crate) ports: Vec<PortFacts>,
}

impl Machine {
    /// A new device below a port of root complex `root`. Devices at one port share a switch.
    fn place(&self, root: u32, port: u32, node: u32) -> PciPlace {
        let own = self.gpus.len() + self.ports.len();
        let path = format!("pci{root} port{port} up down{own} device{own}");
        PciPlace { path: path.split(' ').map(String::from).collect(), node: Some(node) }
    }

    fn add_gpu(&mut self, root: u32, node: u32) {
        self.gpus.push(self.place(root, 0, node));
    }

    fn add_ports(&mut self, count: usize, (root, port, node): (u32, u32, u32), link: (u32, &str)) {
        for _ in 0..count {
            let place = self.place(root, port, node);
            self.ports.push(PortFacts { place, gigabits: Some(link.0), network: link.1.into() });
        }
    }

    /// Eight GPUs on two NUMA nodes, each with `count` ports on its switch.
    fn with_eight_gpus(count: usize, link: (u32, &str)) -> Self {
        let mut machine = Self::default();
        for gpu in 0..8 {
            machine.add_gpu(gpu, gpu / 4);
            machine.add_ports(count, (gpu, 0, gpu / 4), link);
        }
        machine
    }

    /// Its two cards for storage are as fast as the compute ports, and on the same kind of network.
    pub(crate) fn dgx_h100() -> Self {
        let mut machine = Self::with_eight_gpus(1, (400, "InfiniBand"));
        (0..2).for_each(|node| machine.add_ports(2, (10 + node, 0, node), (400, "InfiniBand")));
        machine
    }

    pub(crate) fn aws_p5() -> Self {
        Self::with_eight_gpus(4, (100, "efa-direct"))
    }

    /// Fourteen ports. Some of those for storage share a GPU's switch, and one of them is as fast.
    pub(crate) fn with_storage_nics() -> Self {
        let mut machine = Self::with_eight_gpus(1, (400, "InfiniBand"));
        machine.add_ports(2, (0, 0, 0), (200, "RoCE"));
        machine.add_ports(1, (4, 0, 1), (400, "RoCE"));
        machine.add_ports(1, (4, 1, 1), (200, "RoCE"));
        machine.add_ports(2, (10, 0, 0), (25, "RoCE"));
        machine
    }

    /// Without the ports that an engine leaves out.
    pub(crate) fn in_use(mut self) -> Self {
        let mut spare = spare_ports(&self.gpus, &self.ports.iter().collect::<Vec<_>>()).into_iter();
        self.ports.retain(|_| spare.next().unwrap().is_none());
        self
    }

    fn used(&self) -> Vec<usize> {
        let spare = spare_ports(&self.gpus, &self.ports.iter().collect::<Vec<_>>());
        (0..spare.len()).filter(|&at| spare[at].is_none()).collect()
    }

    fn near(&self, gpu: usize, barred: u32) -> Vec<usize> {
        let far = far_from_gpu(&self.gpus[gpu], &self.ports, barred);
        (0..self.ports.len()).filter(|nic| far >> nic & 1 == 0).collect()
    }
}

#[test]
fn every_compute_port_is_used_and_no_other() {
    for (machine, ports, compute) in [
        (Machine::dgx_h100(), 12, 8),
        (Machine::with_storage_nics(), 14, 8),
        (Machine::aws_p5(), 32, 32),
    ] {
        assert_eq!((machine.ports.len(), machine.used()), (ports, (0..compute).collect()));
        let (machine, each) = (machine.in_use(), compute / 8);
        for gpu in 0..8 {
            assert_eq!(machine.near(gpu, 0), Vec::from_iter(gpu * each..(gpu + 1) * each));
        }
    }
}

#[test]
fn a_gpu_whose_port_refuses_it_turns_to_its_numa_node() {
    assert_eq!(Machine::dgx_h100().in_use().near(5, 1 << 5), [4, 6, 7]);
}

#[test]
fn a_pod_with_one_gpu_uses_whatever_ports_it_was_given() {
    // It sees all of the host's GPUs on the PCI bus, but only its own port.
    for port in [5, 0, 9] {
        let mut pod = Machine::dgx_h100();
        pod.ports = vec![pod.ports.swap_remove(port)];
        assert_eq!((pod.used(), pod.near(5, 0)), (vec![0], vec![0]));
    }
    // A sandbox shows only its GPU. The far ports stay for failover.
    let mut pod = Machine::dgx_h100().in_use();
    pod.gpus = vec![pod.gpus.swap_remove(5)];
    assert_eq!((pod.used().len(), pod.near(0, 0)), (8, vec![5]));
}

#[test]
fn without_switches_or_gpus_the_fastest_ports_are_used() {
    // A virtual machine gives each device a root of its own.
    let mut machine = Machine::default();
    for gpu in 0..8 {
        machine.add_gpu(gpu, gpu / 4);
        machine.add_ports(1, (20 + gpu, 0, gpu / 4), (400, "InfiniBand"));
    }
    machine.add_ports(1, (30, 0, 0), (100, "RoCE"));
    assert_eq!((machine.used().len(), machine.near(1, 0)), (8, vec![0, 1, 2, 3]));
    machine.gpus.clear();
    assert_eq!(machine.used(), Vec::from_iter(0..8));
    machine.ports.iter_mut().for_each(|port| port.gigabits = None);
    assert_eq!(machine.used().len(), 9);
}
