//! GPUs and NICs on a made-up PCI bus, which each scenario mounts over the real one.

use std::fs;
use std::os::unix::fs::symlink;

use towline::*;

use super::libfabric::{efa, rails_used};
use crate::support::wire::run;
use crate::support::*;

crate::scenarios![
    any_two_gpus_use_their_nearest_nics on Efa if lacks_root,
    a_far_nic_serves_only_while_the_near_one_is_dead on Efa if lacks_root,
    libfabric_is_a_default_only_on_efa on Efa if lacks_root,
];

const LEN: u64 = 8 * MIB;

/// Of eight NICs, efa5 shares a switch with GPU 0, and efa7 with GPU 1.
fn mount_bus() {
    run("mount -t tmpfs bus /sys/bus");
    fs::create_dir_all("/sys/bus/pci/devices").unwrap();
    for (bus, switch) in (0..8).map(|nic| (nic, nic)).chain([(0xa0, 5), (0xa1, 7)]) {
        let address = format!("ffff:{bus:02x}:00.0");
        let folder = format!("/sys/bus/pciffff:{switch:02}/port/switch/{address}");
        fs::create_dir_all(&folder).unwrap();
        fs::write(format!("{folder}/class"), if bus < 8 { "0x020000" } else { "0x030200" })
            .unwrap();
        symlink(folder, format!("/sys/bus/pci/devices/{address}")).unwrap();
    }
    efa(8);
}

/// Writes from one GPU to the peer's other.
async fn write(pair: &Pair, from: u32) {
    let (local, remote) =
        (pair.initiator.alloc_on_gpu(from, LEN), pair.target.alloc_on_gpu(1 - from, LEN));
    let (local, remote) = (local.unwrap(), remote.unwrap());
    let grant = remote.grant(.., Access::Write).unwrap();
    local.copy_in(0, &noise(from.into(), LEN)).unwrap();
    pair.connection.write(backwards(&local, &grant.descriptor(), 64 * KIB)).await.unwrap();
    assert_holds(&remote, &noise(from.into(), LEN));
}

/// Writes until all of a transfer takes this one rail. The first may find it not open yet.
async fn until_only(pair: &Pair, from: u32, rail: &str) {
    let bytes =
        || rails_used(&pair.connection).into_iter().find(|it| it.0 == rail).map_or(0, |it| it.1);
    loop {
        let before = bytes();
        write(pair, from).await;
        if bytes() == before + LEN {
            return;
        }
    }
}

async fn any_two_gpus_use_their_nearest_nics(path: Path) {
    mount_bus();
    let pair = path.pair(1).await;
    until_only(&pair, 0, "efa5 efa7").await;
    until_only(&pair, 1, "efa7 efa5").await;
    // The four that every link has, and these two.
    assert_eq!(pair.connection.stats().rails.len(), 6);

    let ports = RdmaPort::list(&path.config()).unwrap();
    let near =
        ports.iter().flat_map(|port| port.near_gpus.iter().map(|gpu| (&*port.device, &**gpu)));
    assert_eq!(near.collect::<Vec<_>>(), [("efa5", "ffff:a0:00.0"), ("efa7", "ffff:a1:00.0")]);
}

async fn a_far_nic_serves_only_while_the_near_one_is_dead(path: Path) {
    mount_bus();
    let (log, pair) = (Log::capture(tracing::Level::WARN), path.pair(1).await);
    efa(8).set("dead_nics", 1 << 5);
    for _ in 0..3 {
        write(&pair, 0).await;
    }
    assert!(rails_used(&pair.connection).iter().all(|(rail, _)| !rail.contains("efa5")));
    efa(8).set("dead_nics", 0);
    until_only(&pair, 0, "efa5 efa7").await;
    assert_eq!(log.text().matches("a NIC that is far from it").count(), 1, "{}", log.text());
}

async fn libfabric_is_a_default_only_on_efa(path: Path) {
    run("mount -t tmpfs class /sys/class");
    let chosen = async |library: &std::path::Path| {
        let engine = || {
            path.engine_with(|config| {
                (config.transports, config.libfabric_library) =
                    (Config::default().transports, library.into());
                config.transports.retain(|it| ![Transport::Local, Transport::Verbs].contains(it));
            })
        };
        Pair::new(engine(), engine(), 1, false).await.connection.stats().transport.unwrap()
    };
    let (log, library) = (Log::capture(tracing::Level::WARN), path.config().libfabric_library);
    assert_eq!(chosen(&library).await, Transport::Tcp);
    fs::create_dir_all("/sys/class/infiniband/rdmap0s6/device").unwrap();
    symlink("../../../bus/pci/drivers/efa", "/sys/class/infiniband/rdmap0s6/device/driver")
        .unwrap();
    assert_eq!((chosen(&library).await, log.text()), (Transport::Libfabric, String::new()));
    assert_eq!(chosen("libabsent.so".as_ref()).await, Transport::Tcp);
    assert!(
        log.text().contains("there is an EFA device, but libfabric cannot be loaded"),
        "{}",
        log.text()
    );
}
