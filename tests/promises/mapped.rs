//! Promise 8 for lent pages that come to fault: they give an error, and never SIGBUS.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Write;
use std::process::Command;

use memmap2::{MmapMut, MmapOptions};
use towline::*;

use crate::pools::durability::lacks_mounts;
use crate::support::*;

crate::scenarios![
    a_mapped_file_moves_like_any_memory on Host if lacks_file_mappings,
    a_truncated_file_fails_only_its_own_transfers on Lanes,
    a_truncated_file_is_no_signal_where_a_sandbox_refuses_the_kernels_copy on Once,
    a_full_disk_behind_a_mapping_fails_the_write on Lanes if lacks_mounts,
    a_truncated_file_is_never_inlined on Verbs,
    a_truncated_file_is_kept_from_a_gpus_driver on SimulatedGpu,

];

const LEN: u64 = 2 * MIB;

/// One in memory, and one on the disk.
fn files() -> [File; 2] {
    let in_memory = rustix::fs::memfd_create("mapped", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    [in_memory.into(), tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap()]
}

fn map(file: &File) -> MmapMut {
    // SAFETY: only the engine touches the mapping.
    unsafe { MmapOptions::new().map_mut(file) }.unwrap()
}

fn lend(engine: &Engine, file: &File) -> Region {
    let mut map = map(file);
    // SAFETY: the mapping is the owner.
    unsafe { engine.lend(map.as_mut_ptr(), map.len(), map) }.unwrap()
}

fn lend_filled(engine: &Engine, mut file: &File) -> Region {
    file.write_all(&noise(3, LEN)).unwrap();
    lend(engine, file)
}

async fn a_mapped_file_moves_like_any_memory(path: Path) {
    let pair = path.pair(KIB).await;
    // A device cannot pin a writable mapping of a file on the disk.
    let kinds = if path.is_rdma() && !path.has_lanes() { 1 } else { 2 };
    for (near, far) in files().iter().zip(&files()).take(kinds) {
        let (local, remote) = (lend_filled(&pair.initiator, near), lend_filled(&pair.target, far));
        let grant = remote.grant(.., Access::ReadWrite).unwrap();
        for (seed, block) in [(4, 512), (6, 256 * KIB)] {
            local.copy_in(0, &noise(seed, LEN)).unwrap();
            pair.connection.write(backwards(&local, &grant.descriptor(), block)).await.unwrap();
            assert_holds(&remote, &noise(seed, LEN));
            remote.copy_in(0, &noise(seed + 1, LEN)).unwrap();
            pair.connection.read(backwards(&local, &grant.descriptor(), block)).await.unwrap();
            assert_holds(&local, &noise(seed + 1, LEN));
        }
    }
}

/// The region is the source and the destination, of its own transfers and of a peer's.
async fn meet_truncation(pair: &Pair, file: &File) {
    let back = pair.listener.accept().await.unwrap();
    let region = lend_filled(&pair.target, file);
    let grant = region.grant(.., Access::ReadWrite).unwrap();
    let ours = pair.local.grant(.., Access::ReadWrite).unwrap();
    file.set_len(0).unwrap();
    for (len, block) in [(256, 256), (LEN, 512), (LEN, LEN)] {
        for start in [Connection::read, Connection::write] {
            for (connection, local, remote) in
                [(&pair.connection, &pair.local, &grant), (&back, &region, &ours)]
            {
                let mut batch = Batch::new();
                for at in (0..len / block).rev().map(|index| index * block) {
                    batch.push(local, at, &remote.descriptor(), at, block);
                }
                fails(start(connection, batch).await, ErrorKind::Io);
            }
        }
    }
    let error = fails(region.copy_in(0, b"x"), ErrorKind::Io);
    assert!(error.to_string().contains("truncated"), "{error}");
    fails(region.copy_out(0, &mut [0]), ErrorKind::Io);
    assert_holds(&pair.local, &noise(1, LEN));

    file.set_len(LEN).unwrap();
    pair.connection.write(whole(&pair.local, &grant.descriptor())).await.unwrap();
    assert_holds(&region, &noise(1, LEN));
}

async fn a_truncated_file_fails_only_its_own_transfers(path: Path) {
    for file in files() {
        meet_truncation(&path.pair(LEN).await, &file).await;
    }
}

async fn a_truncated_file_is_no_signal_where_a_sandbox_refuses_the_kernels_copy(path: Path) {
    for call in [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev] {
        seccompiler::apply_filter_all_threads(&refusing(call, libc::EPERM)).unwrap();
    }
    a_mapped_file_moves_like_any_memory(path).await;
    a_truncated_file_fails_only_its_own_transfers(path).await;
}

async fn a_truncated_file_is_kept_from_a_gpus_driver(path: Path) {
    a_truncated_file_fails_only_its_own_transfers(path).await;
}

async fn a_full_disk_behind_a_mapping_fails_the_write(path: Path) {
    let (folder, pair) = (tempfile::tempdir().unwrap(), path.pair(LEN).await);
    let mut mount = Command::new("mount");
    assert!(
        mount
            .args(["-t", "tmpfs", "-o", "size=512k", "none"])
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );
    let file = tempfile::tempfile_in(folder.path()).unwrap();
    file.set_len(LEN).unwrap();
    let grant = lend(&pair.target, &file).grant(.., Access::Write).unwrap();
    for block in [512, LEN] {
        fails(
            pair.connection.write(backwards(&pair.local, &grant.descriptor(), block)).await,
            ErrorKind::Io,
        );
    }
    pair.connection.write(pair.all()).await.unwrap();
    assert!(Command::new("umount").arg("--lazy").arg(folder.path()).status().unwrap().success());
}

/// The device has pinned the pages, and goes on with them. Only the processor would fault.
async fn a_truncated_file_is_never_inlined(path: Path) {
    let (pair, [file, _]) = (path.pair(KIB).await, files());
    let region = lend_filled(&pair.initiator, &file);
    file.set_len(0).unwrap();
    pair.connection.write(Batch::single(&region, 0, &pair.descriptor, 0, 16)).await.unwrap();
    assert_eq!(contents(&pair.remote)[..16], noise(3, LEN)[..16]);
}
