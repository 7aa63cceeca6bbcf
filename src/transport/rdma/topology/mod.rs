//! Decides which of a machine's ports carry data, and which are nearest to some memory. It does no I/O:
//! `sysfs` gathers the facts.
//!
//! Traffic between a GPU and a NIC is fastest when they share a PCIe switch. Through the processor it can
//! fall to a fraction of that, and it slows the near NICs down too.

#[cfg(test)]
pub(super) mod machines;
pub(crate) mod sysfs;

/// Where a device is attached.
#[derive(Clone, Debug, Default)]
pub(crate) struct PciPlace {
    /// Its root complex, each bridge below that, and itself. It is empty if that is unknown.
    pub(crate) path: Vec<String>,
    pub(crate) node: Option<u32>,
}

impl PciPlace {
    pub(crate) fn address(&self) -> Option<&String> {
        self.path.last()
    }

    fn shared_depth(&self, other: &Self) -> usize {
        self.path.iter().zip(&other.path).take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Two devices below one port of a root complex can reach each other without the processor.
    fn shares_a_switch(&self, other: &Self) -> bool {
        self.shared_depth(other) >= 2
    }
}

#[derive(Clone, Debug)]
pub(crate) struct PortFacts {
    pub(crate) place: PciPlace,
    pub(crate) gigabits: Option<u32>,
    /// Only ports on one kind of network can reach each other.
    pub(crate) network: String,
}

/// For each port: whether no other is better for this GPU.
pub(crate) fn nearest(gpu: &PciPlace, ports: &[&PortFacts]) -> Vec<bool> {
    let merit = |port: &&PortFacts| {
        // Of two networks, the one with more ports is the compute fabric.
        let alike = ports.iter().filter(|other| other.network == port.network).count();
        let is_on_its_node = gpu.node.is_some() && gpu.node == port.place.node;
        let place = &port.place;
        (gpu.shares_a_switch(place), port.gigabits, alike, gpu.shared_depth(place), is_on_its_node)
    };
    let merits: Vec<_> = ports.iter().map(merit).collect();
    let best = merits.iter().max();
    merits.iter().map(|merit| Some(merit) == best).collect()
}

/// For each port: why it should carry no data, if it seems to serve storage or management. `gpus` are all
/// of the machine's, whether or not this process may use them.
pub(crate) fn spare_ports(gpus: &[PciPlace], ports: &[&PortFacts]) -> Vec<Option<&'static str>> {
    let (mut serves_a_gpu, mut is_beside_it) = (vec![false; ports.len()], vec![false; ports.len()]);
    for gpu in gpus {
        for (at, _) in nearest(gpu, ports).into_iter().enumerate().filter(|&(_, is_near)| is_near) {
            serves_a_gpu[at] = true;
            is_beside_it[at] |= gpu.shares_a_switch(&ports[at].place);
        }
    }
    // A single one would leave nothing to fail over to.
    let gpus_have_their_own = is_beside_it.iter().filter(|&&is_beside| is_beside).count() >= 2;
    let fastest = ports.iter().filter_map(|port| port.gigabits).max();
    let judge = |(port, serves_a_gpu): (&&PortFacts, bool)| match () {
        () if serves_a_gpu => None,
        () if port.gigabits.is_some() && port.gigabits < fastest => Some("other ports are faster"),
        () => gpus_have_their_own.then_some("every GPU has a nearer port"),
    };
    ports.iter().zip(serves_a_gpu).map(judge).collect()
}

/// A bit for each port that is far from host memory on this NUMA node.
pub(super) fn far_from_node(node: Option<u32>, ports: &[PortFacts]) -> u32 {
    let is_far =
        |port: &PortFacts| node.zip(port.place.node).is_some_and(|(ours, its)| ours != its);
    ports.iter().enumerate().map(|(nic, port)| u32::from(is_far(port)) << nic).sum()
}

/// A bit for each port that is not among the best for this GPU. Ports with a bit in `barred` do not compete.
pub(super) fn far_from_gpu(gpu: &PciPlace, ports: &[PortFacts], barred: u32) -> u32 {
    let (nics, ports): (Vec<_>, Vec<_>) =
        ports.iter().enumerate().filter(|(nic, _)| barred >> nic & 1 == 0).unzip();
    let near = nics.into_iter().zip(nearest(gpu, &ports));
    near.fold(barred, |far, (nic, is_near)| far | u32::from(!is_near) << nic)
}
