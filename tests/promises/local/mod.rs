//! What only the local transport has: which way the bytes take, and what is left behind.
#![allow(unsafe_code)]

pub mod mock_peer;

use std::fs::File;

use rustix::fs::SealFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use towline::*;

use crate::support::*;

crate::scenarios![
    it_is_chosen_by_itself_and_reported on Local,
    each_kind_of_memory_takes_its_way on Local,
    either_end_can_turn_pulling_off on Local,
    refused_attach_falls_back_at_the_start_or_later on Local,
    another_user_gets_only_the_ring on Local if lacks_root,
    equal_pids_in_other_namespaces_copy_from_no_wrong_process on Local if lacks_root,
    a_freed_region_is_unmapped_at_the_peer on Local if lacks_mapping,
    a_killed_peer_leaves_nothing_behind on Local if lacks_mapping,
    regions_past_a_limit_are_private_and_still_move on Local if lacks_mapping,
];

/// Where Yama is on, a process cannot attach to its parent, and the engine shares no region.
pub fn lacks_mapping(_: Path) -> Option<String> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.is_ok_and(|scope| scope.trim() != "0").then(|| "needs kernel.yama.ptrace_scope=0".into())
}

fn mappings(pid: impl std::fmt::Display, name: &str) -> usize {
    std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches(name).count()
}

fn lent(engine: &Engine, mut bytes: Vec<u8>) -> Region {
    // SAFETY: the vector is the owner, and nothing else touches it.
    unsafe { engine.lend(bytes.as_mut_ptr(), bytes.len(), bytes) }.unwrap()
}

/// Writes all of `source` in blocks and reads it the other way. Says whether the target pulled it.
async fn is_pulled(pair: &Pair, back: &Connection, source: &Region, block: u64) -> bool {
    let (before, len) = (back.stats().bytes_pulled, source.len());
    let (sinks, readable) = (
        [(); 2].map(|()| lent(&pair.target, vec![0; len as usize])),
        source.grant(.., Access::Read).unwrap(),
    );
    let writable = sinks[0].grant(.., Access::Write).unwrap();
    pair.connection.write(backwards(source, &writable.descriptor(), block)).await.unwrap();
    back.read(backwards(&sinks[1], &readable.descriptor(), block)).await.unwrap();
    sinks.iter().for_each(|sink| assert_holds(sink, &contents(source)));
    let pulled = back.stats().bytes_pulled - before;
    assert!(pulled == 0 || pulled == 2 * len, "{pulled} of twice {len} bytes were pulled");
    pulled > 0
}

async fn it_is_chosen_by_itself_and_reported(path: Path) {
    let (engine, peer) = (
        path.engine_with(|config| config.transports = Config::default().transports),
        Peer::start(path, KIB),
    );
    let connection = engine.session(&peer.address).await.unwrap();
    assert!(connection.is_local() && connection.stats().transport == Some(Transport::Local));

    let tcp_only = path.engine_with(|config| config.transports = vec![Transport::Tcp]);
    let address = tcp_only.listen("127.0.0.1:0").await.unwrap().local_addr();
    let connection = engine.session(address).await.unwrap();
    assert!(!connection.is_local() && connection.stats().transport == Some(Transport::Tcp));
    fails(path.engine().session(address).await, ErrorKind::Unsupported);
}

async fn each_kind_of_memory_takes_its_way(path: Path) {
    let (pair, bytes) = (path.pair(1).await, noise(3, 8 * MIB));
    let back = pair.listener.accept().await.unwrap();
    let (allocated, lent) = (filled(&pair.initiator, &bytes), lent(&pair.initiator, bytes));
    assert!(is_pulled(&pair, &back, &lent, 128 * KIB).await);
    assert!(!is_pulled(&pair, &back, &lent, 64 * KIB).await);
    for (file, is_in_memory) in [
        (File::open(std::env::current_exe().unwrap()).unwrap(), false),
        (ring::memory_file(MIB, SealFlags::empty()), true),
    ] {
        let map = memmap2::MmapOptions::new().len(1 << 20).map_raw_read_only(&file).unwrap();
        // SAFETY: the mapping is the owner, and nobody writes the file.
        let mapped =
            unsafe { pair.initiator.lend_read_only(map.as_ptr(), map.len(), map) }.unwrap();
        assert_eq!(is_pulled(&pair, &back, &mapped, MIB).await, is_in_memory);
    }
    if lacks_mapping(path).is_none() {
        assert_eq!(mappings("self", "towline-region"), 1);
        assert!(is_pulled(&pair, &back, &allocated, 256).await);
        // Once, for all lanes.
        assert_eq!(mappings("self", "towline-region"), 2);
    }
    assert_eq!(pair.connection.stats().bytes_sent, back.stats().bytes_received);
}

async fn either_end_can_turn_pulling_off(path: Path) {
    for at_target in [false, true] {
        let engine = |pulls| path.engine_with(|config| config.local_pull = pulls);
        let pair = Pair::new(engine(at_target), engine(!at_target), 4 * MIB, false).await;
        let back = pair.listener.accept().await.unwrap();
        assert!(!is_pulled(&pair, &back, &pair.local, MIB).await && back.is_local());
    }
}

async fn refused_attach_falls_back_at_the_start_or_later(path: Path) {
    for is_first in [true, false] {
        let pair = path.pair(1).await;
        let (back, source) =
            (pair.listener.accept().await.unwrap(), lent(&pair.initiator, noise(3, 8 * MIB)));
        assert_eq!(is_pulled(&pair, &back, &source, MIB).await, is_first);
        seccompiler::apply_filter_all_threads(&refusing(libc::SYS_process_vm_readv, libc::EPERM))
            .unwrap();
        assert!(!is_pulled(&pair, &back, &source, MIB).await);
        assert_eq!(pair.connection.stats().bytes_sent, back.stats().bytes_received);
    }
}

async fn another_user_gets_only_the_ring(path: Path) {
    let (engine, len) = (path.engine(), 8 * MIB);
    let region = filled(&engine, &noise(1, len));
    let _grant = region.grant(.., Access::Read).unwrap().publish("kv").unwrap();
    let mut peer = Peer::start_with(path, len, &[("PEER_USER", "65534")]);
    assert_eq!(peer.fetch(engine.listen("127.0.0.1:0").await.unwrap().local_addr(), 1), 0);
    assert!(mappings(peer.pid(), "towline-region") <= 1);

    let connection = engine.session(&peer.address).await.unwrap();
    let (remote, sink) = (connection.lookup("kv").await.unwrap(), engine.alloc(len).unwrap());
    connection.read(whole(&sink, &remote)).await.unwrap();
    assert_holds(&sink, &noise(1, len));
    assert!(connection.is_local() && connection.stats().bytes_pulled == 0);
}

/// Both peers are process 1, with the same layout, so a copy by number would find the reader's own zeros.
async fn equal_pids_in_other_namespaces_copy_from_no_wrong_process(path: Path) {
    let [mut reader, source] = [(); 2].map(|()| Peer::start_in_container(path, 8 * MIB));
    assert_eq!(reader.fetch(&source.address, 2), 0);

    // From outside, the kernel gives the number that is right here.
    let engine = path.engine();
    let (connection, sink) =
        (engine.session(&source.address).await.unwrap(), engine.alloc(8 * MIB).unwrap());
    connection.read(whole(&sink, &connection.lookup("kv").await.unwrap())).await.unwrap();
    assert_holds(&sink, &noise(2, 8 * MIB));
    assert_eq!(connection.stats().bytes_pulled, 8 * MIB);
}

async fn a_freed_region_is_unmapped_at_the_peer(path: Path) {
    let pair = path.pair(1).await;
    let back = pair.listener.accept().await.unwrap();
    for deregisters in [false, true] {
        let source = filled(&pair.initiator, &noise(3, 8 * MIB));
        assert!(is_pulled(&pair, &back, &source, MIB).await);
        assert_eq!(mappings("self", "towline-region"), 2);
        let kept = if deregisters {
            source.into_allocation().await.ok()
        } else {
            drop(source);
            None
        };
        until(|| mappings("self", "towline-region") == usize::from(deregisters)).await;
        assert!(kept.is_none_or(|bytes| *bytes == noise(3, 8 * MIB)));
    }
}

async fn a_killed_peer_leaves_nothing_behind(path: Path) {
    let (engine, peer) = (path.engine(), Peer::start(path, 8 * MIB));
    let (connection, sink) =
        (engine.session(&peer.address).await.unwrap(), lent(&engine, vec![0; 8 << 20]));
    connection.read(whole(&sink, &connection.lookup("kv").await.unwrap())).await.unwrap();
    assert_eq!([mappings("self", "towline-region"), mappings("self", "towline-ring")], [1, LANES]);
    assert_eq!(mappings(peer.pid(), "/dev/shm"), 0);
    drop(peer);
    until(|| mappings("self", "memfd:towline") == 0).await;
}

async fn regions_past_a_limit_are_private_and_still_move(path: Path) {
    let pair = path.pair(1).await;
    let back = pair.listener.accept().await.unwrap();
    let mut regions: Vec<Region> =
        (0..200).map(|_| pair.initiator.alloc(2 * MIB).unwrap()).collect();
    assert_eq!(mappings("self", "towline-region"), 128);
    assert!(is_pulled(&pair, &back, &regions[199], MIB).await);
    regions.clear();

    setrlimit(Resource::Fsize, Rlimit { current: Some(MIB), maximum: None }).unwrap();
    assert!(is_pulled(&pair, &back, &filled(&pair.initiator, &noise(3, 4 * MIB)), MIB).await);
    assert!(
        fails(Transport::Local.probe(), ErrorKind::Unsupported).to_string().contains("ulimit -f")
    );
}
