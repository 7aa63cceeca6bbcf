//! When commit returns `Ok`, the bytes are on stable storage.

use std::fs::{self, File};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use towline::*;

use super::Store;
use crate::support::disk::{self, Call};
use crate::support::wire::run;
use crate::support::*;

crate::scenarios![
    every_acknowledged_commit_outlives_a_kill on Once if lacks_a_disk,
    the_reply_follows_the_sync_which_follows_the_write on Once,
    a_pool_gets_its_name_between_two_syncs on Once,
    a_failed_write_is_followed_by_no_success on Once,
    a_failed_sync_is_followed_by_no_success on Once,
    a_full_disk_is_reported on Once if lacks_mounts,
    a_block_device_is_a_pool_and_its_errors_are_reported on Once if lacks_loop_devices,
];

fn lacks_a_disk(_: Path) -> Option<String> {
    let kind = rustix::fs::statfs(env!("CARGO_TARGET_TMPDIR")).unwrap().f_type;
    (kind == libc::TMPFS_MAGIC).then(|| "needs a build folder that is not on tmpfs".into())
}

pub fn lacks_mounts(_: Path) -> Option<String> {
    let mounts =
        Command::new("unshare").args(["--mount", "mount", "-t", "tmpfs", "none", "/tmp"]).output();
    (!mounts.is_ok_and(|output| output.status.success())).then(|| "needs root".into())
}

fn lacks_loop_devices(path: Path) -> Option<String> {
    let finds = || {
        Command::new("losetup").arg("--find").output().is_ok_and(|output| output.status.success())
    };
    lacks_mounts(path).or_else(|| (!finds()).then(|| "needs a loop device".into()))
}

const BLOCK: u64 = 4 * KIB;
const BLOCKS: u64 = 32;

fn stamped(version: u64) -> Vec<u8> {
    version.to_le_bytes().repeat(BLOCK as usize / 8)
}

/// In the server's process. A kill leaves the page cache, so this keeps what a power cut would: the
/// file as it was when the last sync that ended began.
pub fn imitate_power_cuts() {
    disk::intercept(|call, file, make| {
        let before = (call == Call::SyncData).then(|| fs::read(&file).unwrap());
        let result = make();
        if let Some(bytes) = before {
            fs::write(file.with_extension("partial"), bytes).unwrap();
            fs::rename(file.with_extension("partial"), file.with_extension("synced")).unwrap();
        }
        result
    });
}

async fn every_acknowledged_commit_outlives_a_kill(path: Path) {
    let (engine, folder, mut random) = (path.engine(), disk::folder(), fastrand::Rng::with_seed(1));
    for name in ["p", "p.synced"] {
        fs::write(folder.path().join(name), stamped(0).repeat(BLOCKS as usize)).unwrap();
    }
    let (versions, commits) = (AtomicU64::new(1), AtomicU64::new(0));
    let acknowledged: Vec<AtomicU64> = (0..BLOCKS).map(|_| AtomicU64::new(0)).collect();
    for _ in 0..200 {
        let server = Peer::start_with(path, 1, &[("PEER_POOLS", folder.path().to_str().unwrap())]);
        let pools = Pools::connect(&engine, &server.address).await.unwrap();
        let map =
            pools.open("p", Access::Write).await.unwrap().map(.., Access::Write).await.unwrap();
        // Each writer has every eighth block, and commits two at a time.
        let write = async |(first, mut random): (u64, fastrand::Rng)| -> Result<()> {
            let source = engine.alloc(BLOCK)?;
            loop {
                let (version, blocks) = (
                    versions.fetch_add(1, SeqCst),
                    [(); 2].map(|()| first + 8 * random.u64(..BLOCKS / 8)),
                );
                source.copy_in(0, &stamped(version))?;
                for block in blocks {
                    pools
                        .connection()
                        .write(Batch::single(&source, 0, &map.descriptor(), block * BLOCK, BLOCK))
                        .await?;
                }
                map.commit(blocks.map(|block| block * BLOCK..(block + 1) * BLOCK)).await?;
                blocks
                    .iter()
                    .for_each(|&block| acknowledged[block as usize].store(version, SeqCst));
                commits.fetch_add(1, SeqCst);
            }
        };
        let (enough, delay) =
            (commits.load(SeqCst) + random.u64(..20), Duration::from_micros(random.u64(..2000)));
        let writers = join_all((0..8).map(|first| (first, random.fork())).map(write));
        let kill = async {
            until(|| commits.load(SeqCst) >= enough).await;
            tokio::task::spawn_blocking(move || drop((std::thread::sleep(delay), server)))
                .await
                .unwrap();
        };
        tokio::join!(writers, kill);
        for name in ["p", "p.synced"] {
            for (block, acknowledged) in fs::read(folder.path().join(name))
                .unwrap()
                .chunks(BLOCK as usize)
                .zip(&acknowledged)
            {
                // A later commit may have torn it.
                let oldest =
                    block.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).min().unwrap();
                assert!(
                    oldest >= acknowledged.load(SeqCst),
                    "{name} has version {oldest}, not {acknowledged:?}"
                );
            }
        }
    }
    assert!(commits.load(SeqCst) > 1000);
}

async fn the_reply_follows_the_sync_which_follows_the_write(path: Path) {
    let (store, calls, gate) = (
        Store::new(path, KIB).await,
        Arc::new(Mutex::new(Vec::new())),
        Arc::new(tokio::sync::Semaphore::new(0)),
    );
    let (map, (_pools, other)) =
        (store.written(&store.pool, 0, &noise(1, 512)).await, store.other_client().await);
    let (theirs, log, held) =
        (other.map(512.., Access::Write).await.unwrap(), Arc::clone(&calls), Arc::clone(&gate));
    disk::intercept(move |call, _, make| {
        assert_eq!(std::thread::current().name(), Some("towline-disk"));
        let written = (call == Call::Write).then(make);
        log.lock().unwrap().push(call);
        written.unwrap_or_else(|| {
            (futures::executor::block_on(held.acquire()).unwrap().forget(), make()).1
        })
    });
    let seen = async |count| until(|| calls.lock().unwrap().len() == count).await;
    let mut first = std::pin::pin!(map.commit_all());
    tokio::select! { _ = &mut first => panic!("it has not been synced"), () = seen(2) => {} }
    assert!(
        calls.lock().unwrap().eq(&[Call::Write, Call::SyncData])
            && store.file("p").starts_with(&noise(1, 512))
    );

    // These are written while the first sync runs, so it cannot count for them.
    let mut later = try_join_all([&map, &theirs].repeat(10).into_iter().map(PoolMap::commit_all));
    tokio::select! { _ = &mut later => panic!("they have not been synced"), () = seen(22) => {} }
    store.write(&map, b"the network goes on").await.unwrap();
    assert!(tokio::time::timeout(SHORT, &mut first).await.is_err());
    gate.add_permits(1);
    first.await.unwrap();
    assert!(tokio::time::timeout(SHORT, &mut later).await.is_err());
    gate.add_permits(1);
    later.await.unwrap();
    assert_eq!(calls.lock().unwrap()[22..], [Call::SyncData]);
}

async fn a_pool_gets_its_name_between_two_syncs(path: Path) {
    let (store, syncs) = (Store::new(path, 1).await, Arc::new(Mutex::new(Vec::new())));
    let (draft, named, log) =
        (store.pools.create("new", 5).await.unwrap(), store.path("new"), Arc::clone(&syncs));
    disk::intercept(move |call, file, make| {
        (log.lock().unwrap().push((call, file.is_dir(), named.exists())), make()).1
    });
    store.written(&draft, 0, &[0; 5]).await.write_out().await.unwrap();
    assert_eq!(syncs.lock().unwrap().remove(0).0, Call::Write);
    draft.publish().await.unwrap();
    assert_eq!(
        *syncs.lock().unwrap(),
        [(Call::SyncAll, false, false), (Call::SyncAll, true, true)]
    );

    draft.close().await.unwrap();
    disk::fail(Call::SyncAll, libc::EIO);
    fails(store.pools.open("new", Access::Write).await, ErrorKind::Io);
    let draft = store.pools.create("new", 9).await.unwrap();
    fails(draft.publish().await, ErrorKind::Io);
    disk::mend();
    fails(draft.publish().await, ErrorKind::Io);
    draft.close().await.unwrap();
    assert!(store.file("new") == [0; 5] && store.names() == ["new", "p"]);
}

async fn a_failed_write_is_followed_by_no_success(path: Path) {
    let store = Store::new(path, KIB).await;
    let draft = store.pools.create("new", KIB).await.unwrap();
    for pool in [&store.pool, &draft] {
        let maps =
            [store.written(pool, 0, b"first").await, store.written(pool, 5, b"second").await];
        disk::fail(Call::Write, libc::ENOSPC);
        assert!(
            fails(maps[0].commit_all().await, ErrorKind::Io).to_string().contains("No space left")
        );
        disk::mend();
        join_all(maps.iter().map(PoolMap::commit_all))
            .await
            .into_iter()
            .for_each(|result| drop(fails(result, ErrorKind::Io)));
    }
    fails(draft.publish().await, ErrorKind::Io);

    // The kernel has lost nothing, so a fresh start can succeed.
    let again = store.pools.open("p", Access::Write).await.unwrap();
    store.written(&again, 0, b"third").await.commit_all().await.unwrap();
    assert!(store.file("p").starts_with(b"third"));
}

async fn a_failed_sync_is_followed_by_no_success(path: Path) {
    let store = Store::new(path, KIB).await;
    let (map, (pools, other)) =
        (store.written(&store.pool, 0, b"first").await, store.other_client().await);
    let theirs = other.map(512.., Access::Write).await.unwrap();
    // As the kernel does, it reports the error once.
    disk::intercept(|call, _, make| {
        if call == Call::SyncData { (disk::mend(), -libc::EIO as isize).1 } else { make() }
    });
    for _ in 0..2 {
        for result in join_all([&map, &theirs].repeat(5).into_iter().map(PoolMap::commit_all)).await
        {
            assert!(
                fails(result, ErrorKind::Io).to_string().contains("sync of the pool has failed")
            );
        }
    }
    tokio::try_join!(store.pool.close(), other.close()).unwrap();
    fails(pools.open("p", Access::Write).await, ErrorKind::Io);

    pools.open("p", Access::Read).await.unwrap();
    store.pools.create("p", 5).await.unwrap().publish().await.unwrap();
    let replaced = store.pools.open("p", Access::Write).await.unwrap();
    store.written(&replaced, 0, b"fresh").await.commit_all().await.unwrap();
}

/// The test has mounts of its own.
struct SmallDisk(std::path::PathBuf);

impl SmallDisk {
    fn at(folder: &std::path::Path) -> Self {
        run(&format!("mount -t tmpfs -o size=2m none {}", folder.display()));
        Self(folder.into())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        run(&format!("umount --lazy {}", self.0.display()));
    }
}

async fn a_full_disk_is_reported(path: Path) {
    let (folder, store) = (disk::folder(), &mut None);
    let _disk = SmallDisk::at(folder.path());
    let store = store.insert(Store::served_by(path, path.engine(), folder, KIB).await);
    assert!(
        fails(store.pools.create("new", 8 * MIB).await, ErrorKind::Io)
            .to_string()
            .contains("No space left")
    );
    File::create_new(store.path("sparse")).unwrap().set_len(8 * MIB).unwrap();
    let sparse = store.pools.open("sparse", Access::Write).await.unwrap();
    let map = store.written(&sparse, 0, &noise(1, 8 * MIB)).await;
    assert!(fails(map.commit_all().await, ErrorKind::Io).to_string().contains("No space left"));
    fails(map.commit(std::iter::once(0..1)).await, ErrorKind::Io);
    assert!(store.file("p") == noise(2, KIB) && store.names() == ["p", "sparse"]);
}

/// The device's file is on a disk that is too small, so the kernel's own write-back fails.
async fn a_block_device_is_a_pool_and_its_errors_are_reported(path: Path) {
    let (store, under) = (Store::new(path, 1).await, disk::folder());
    let (_disk, image) = (SmallDisk::at(under.path()), under.path().join("image"));
    File::create_new(&image).unwrap().set_len(16 * MIB).unwrap();
    let device = run(&format!("losetup --find --show {}", image.display()));
    // It is detached once this is closed.
    let _open = File::open(device.trim()).unwrap();
    run(&format!("losetup --detach {}", device.trim()));
    File::create_new(store.path("device")).unwrap();
    run(&format!("mount --bind {} {}", device.trim(), store.path("device").display()));
    let _bound = SmallDisk(store.path("device"));

    let pool = store.pools.open("device", Access::ReadWrite).await.unwrap();
    assert_eq!([pool.len(), store.pools.list().await.unwrap()[0].len], [16 * MIB; 2]);
    fails(store.pools.create("device", 1).await, ErrorKind::InvalidInput);
    store.written(&pool, 1001, b"on the device").await.commit_all().await.unwrap();
    assert!(fs::read(&image).unwrap()[1001..].starts_with(b"on the device"));
    assert!(store.read(pool.contents().await.unwrap()).await[1001..].starts_with(b"on the device"));

    let map = store.written(&pool, 0, &noise(1, 16 * MIB)).await;
    assert!(
        fails(map.commit_all().await, ErrorKind::Io)
            .to_string()
            .contains("sync of the pool has failed")
    );
    fails(map.commit(std::iter::once(0..1)).await, ErrorKind::Io);
}
