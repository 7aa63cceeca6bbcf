//! Pools: what a client can do, and what it is refused.

pub mod durability;
pub mod rpmem;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use futures::FutureExt;
use futures::future::try_join_all;
use tempfile::TempDir;
use towline::*;

use crate::support::*;

crate::scenarios![
    only_what_is_committed_reaches_the_file on Host,
    scattered_commits_run_side_by_side on Host,
    overlapping_writable_maps_are_refused on Host,
    a_client_that_vanishes_is_fenced_and_freed on Host,
    a_pool_is_replaced_whole_or_not_at_all on Host,
    offsets_past_32_bits_are_exact on Once,
    names_cannot_leave_the_folder on Once,
    every_misuse_has_a_status_and_spoils_nothing on Once,
    mapped_bytes_are_limited on Once,
    a_dropped_call_takes_no_others_reply on Once,
    nothing_succeeds_on_a_connection_that_has_dialled_again on Once,
    a_large_folder_is_listed_whole on Once,
    a_client_that_speaks_nonsense_is_answered on Once,
    two_servers_do_not_write_one_file on Once,
];

/// A server whose pool "p" holds `noise(2)`, and a client with it open.
pub struct Store {
    pub engine: Engine,
    pub pools: Pools,
    pub pool: Pool,
    pub address: String,
    server: PoolServer,
    pub folder: TempDir,
}

impl Store {
    pub async fn new(path: Path, len: u64) -> Self {
        Self::served_by(path, path.engine(), disk::folder(), len).await
    }

    pub async fn served_by(path: Path, target: Engine, folder: TempDir, len: u64) -> Self {
        fs::write(folder.path().join("p"), noise(2, len)).unwrap();
        let listener = target.listen("127.0.0.1:0").await.unwrap();
        let (server, address) = (
            PoolServer::start(&target, &listener, &folder).unwrap(),
            listener.local_addr().to_string(),
        );
        let engine = path.engine();
        let pools = Pools::connect(&engine, &address).await.unwrap();
        let pool = pools.open("p", Access::ReadWrite).await.unwrap();
        Self { engine, pools, pool, address, server, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(&self.folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub async fn other_client(&self) -> (Pools, Pool) {
        let pools = Pools::connect(&self.engine, &self.address).await.unwrap();
        let pool = pools.open("p", Access::ReadWrite).await.unwrap();
        (pools, pool)
    }

    pub fn write(&self, map: &PoolMap, bytes: &[u8]) -> Transfer {
        self.pools.connection().write(whole(&filled(&self.engine, bytes), &map.descriptor()))
    }

    /// Maps as much as `bytes` at `offset`, and writes them.
    pub async fn written(&self, pool: &Pool, offset: u64, bytes: &[u8]) -> PoolMap {
        let map = pool.map(offset..offset + bytes.len() as u64, Access::ReadWrite).await.unwrap();
        self.write(&map, bytes).await.unwrap();
        map
    }

    pub async fn read(&self, grant: Descriptor) -> Vec<u8> {
        let sink = self.engine.alloc(grant.len()).unwrap();
        self.pools.connection().read(whole(&sink, &grant)).await.unwrap();
        contents(&sink)
    }
}

async fn only_what_is_committed_reaches_the_file(path: Path) {
    let (len, start) = (shrunk(8 * MIB, 8), 1001);
    let (store, mut expected, fresh) =
        (Store::new(path, len).await, noise(2, len), noise(1, len - 2000));
    assert_eq!(store.pool.len(), len);
    let map = store.pool.map(start..len - 999, Access::ReadWrite).await.unwrap();
    assert!(store.read(map.descriptor()).await == expected[1001..len as usize - 999]);
    store.write(&map, &fresh).await.unwrap();
    assert!(store.file("p") == expected);

    let ranges = [700_000..800_001, 5..6, 0..0, 100..300, 200..250, 300..310];
    map.commit(ranges.clone()).await.unwrap();
    for range in ranges.map(|range| range.start as usize..range.end as usize) {
        expected[start as usize..][range.clone()].copy_from_slice(&fresh[range]);
    }
    map.unmap().await.unwrap();
    fails(store.write(&map, b"late").await, ErrorKind::Revoked);
    assert!(store.file("p") == expected);
    let again = store.pool.map(.., Access::Read).await.unwrap();
    assert!(store.read(again.descriptor()).await == expected);
    assert!(store.read(store.pool.contents().await.unwrap()).await == expected);
}

async fn scattered_commits_run_side_by_side(path: Path) {
    let (len, parts) = (shrunk(4 * MIB, 8), shrunk(200, 10));
    let store = Store::new(path, len).await;
    let map = store.written(&store.pool, 0, &noise(1, len)).await;
    // Every other block in one call, which takes several requests, and the rest in many calls.
    let blocks = |first: u64, step: u64| {
        (first..len / 64).step_by(step as usize).map(|block| block * 64..(block + 1) * 64)
    };
    let odd = (0..parts).map(|part| map.commit(blocks(2 * part + 1, 2 * parts)));
    try_join_all(odd.chain([map.commit(blocks(0, 2))])).await.unwrap();
    assert!(store.file("p") == noise(1, len));
}

async fn overlapping_writable_maps_are_refused(path: Path) {
    let store = Store::new(path, KIB).await;
    fs::hard_link(store.path("p"), store.path("alias")).unwrap();
    let (first, (pools, other)) =
        (store.pool.map(100..200, Access::Write).await.unwrap(), store.other_client().await);
    let alias = pools.open("alias", Access::Write).await.unwrap();
    for (pool, range) in
        [(&store.pool, 199..200), (&other, 0..101), (&other, 0..KIB), (&alias, 150..160)]
    {
        assert!(
            fails(pool.map(range, Access::ReadWrite).await, ErrorKind::AlreadyExists)
                .to_string()
                .contains("100..200")
        );
    }
    let _beside = try_join_all(
        [
            (0..100, Access::Write),
            (200..300, Access::Write),
            (0..KIB, Access::Read),
            (150..150, Access::Write),
        ]
        .map(|(range, access)| other.map(range, access)),
    )
    .await
    .unwrap();
    drop(first);
    store.pool.map(100..150, Access::Write).await.unwrap().unmap().await.unwrap();
    let _last = store.pool.map(100..200, Access::Write).await.unwrap();
    store.pool.close().await.unwrap();
    other.map(100..200, Access::Write).await.unwrap();
}

async fn a_client_that_vanishes_is_fenced_and_freed(path: Path) {
    let store = Store::new(path, MIB).await;
    let doomed = path.engine();
    let pools = Pools::connect(&doomed, &store.address).await.unwrap();
    let (pool, _draft) =
        (pools.open("p", Access::Write).await.unwrap(), pools.create("new", KIB).await.unwrap());
    let map = pool.map(.., Access::Write).await.unwrap();
    store.write(&map, &noise(1, MIB)).await.unwrap();
    doomed.close();
    while store.pool.map(.., Access::Write).await.is_err() || store.names() != ["p"] {}
    fails(store.write(&map, b"late").await, ErrorKind::Revoked);
    fails(map.commit_all().await, ErrorKind::Closed);
    assert!(store.file("p") == noise(2, MIB));

    // The same when it is the server that goes.
    drop(store.server);
    assert!(store.pool.map(.., Access::Read).await.is_err());
}

async fn a_pool_is_replaced_whole_or_not_at_all(path: Path) {
    let store = Store::new(path, KIB).await;
    fs::set_permissions(store.path("p"), fs::Permissions::from_mode(0o662)).unwrap();
    fails(store.pools.create("p", MIB).await, ErrorKind::AlreadyExists);
    store.pool.close().await.unwrap();
    for is_published in [false, true] {
        let draft = store.pools.create("p", MIB).await.unwrap();
        let map = store.written(&draft, 0, &noise(1, MIB / 2)).await;
        assert!(
            fails(draft.publish().await, ErrorKind::InvalidInput).to_string().contains("commit")
        );
        map.commit_all().await.unwrap();
        assert!(store.file("p") == noise(2, KIB) && store.pools.list().await.unwrap().len() == 1);
        if is_published {
            let older = store.pools.open("p", Access::Write).await.unwrap();
            fails(draft.publish().await, ErrorKind::AlreadyExists);
            older.close().await.unwrap();
            draft.publish().await.unwrap();
            fails(draft.publish().await, ErrorKind::InvalidInput);
            store.written(&draft, MIB - 3, b"end").await.commit_all().await.unwrap();
        }
        draft.close().await.unwrap();
        assert_eq!(store.names(), ["p"]);
    }
    assert!(store.file("p") == [noise(1, MIB / 2), vec![0; (1 << 19) - 3], b"end".into()].concat());
    assert_eq!(fs::metadata(store.path("p")).unwrap().permissions().mode() & 0o777, 0o662);
}

async fn offsets_past_32_bits_are_exact(path: Path) {
    let (store, offset) = (Store::new(path, 1).await, (1 << 40) + 5);
    let file = File::create_new(store.path("huge")).unwrap();
    file.write_all_at(b"before", offset + MIB).unwrap();
    let pool = store.pools.open("huge", Access::ReadWrite).await.unwrap();
    assert_eq!(pool.len(), offset + MIB + 6);
    // It leaves its bytes in memory that the next map of this length takes over.
    drop(store.written(&pool, 0, &noise(1, 2 * MIB + 6)).await);
    store.written(&pool, offset, b"after").await.commit_all().await.unwrap();
    let map = pool.map(offset - MIB.., Access::Read).await.unwrap();
    let zeros = vec![0; 1 << 20];
    assert!(
        store.read(map.descriptor()).await
            == [&zeros[..], b"after", &zeros[5..], b"before"].concat()
    );
}

async fn names_cannot_leave_the_folder(path: Path) {
    let (store, outside) = (Store::new(path, 1).await, disk::folder());
    fs::write(outside.path().join("secret"), "secret").unwrap();
    std::os::unix::fs::symlink(outside.path().join("secret"), store.path("link")).unwrap();
    std::os::unix::fs::symlink(outside.path().join("absent"), store.path("dangling")).unwrap();
    std::os::unix::fs::symlink(outside.path(), store.path("door")).unwrap();
    fs::create_dir(store.path("inner")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, store.path("fifo"), rustix::fs::Mode::RWXU).unwrap();
    let (absolute, relative) = (
        format!("{}/secret", outside.path().display()),
        format!("../{}/secret", outside.path().file_name().unwrap().display()),
    );
    let mut raw = Raw::connect(&store).await;
    for name in [
        &absolute,
        &relative,
        "link",
        "dangling",
        "door/secret",
        "inner",
        "inner/../p",
        "fifo",
        "..",
        ".",
        "",
        "p\0",
        ".towline-pool-1",
    ] {
        fails(store.pools.open(name, Access::Read).await, ErrorKind::InvalidInput);
        fails(store.pools.create(name, 1).await, ErrorKind::InvalidInput);
        for verb in ["Open", "Create"] {
            let request = raw::message(
                verb,
                [
                    ("pool", 1.into()),
                    ("name", name.into()),
                    ("access", "ReadWrite".into()),
                    ("len", 1.into()),
                ],
            );
            assert_eq!(raw.code_of(&request).await, Some(6), "{verb} {name:?}");
        }
    }
    fails(store.pools.open(&"n".repeat(256), Access::Read).await, ErrorKind::LimitExceeded);
    assert_eq!(store.pools.list().await.unwrap().len(), 1);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    store.pools.create(&"n".repeat(255), 0).await.unwrap().publish().await.unwrap();
}

async fn every_misuse_has_a_status_and_spoils_nothing(path: Path) {
    let store = Store::new(path, KIB).await;
    assert!(
        fails(store.pools.open("absent", Access::Read).await, ErrorKind::NotFound)
            .to_string()
            .contains("\"absent\"")
    );
    fails(store.pool.map(1..KIB + 1, Access::Read).await, ErrorKind::OutOfBounds);
    fails(store.pools.create("vast", u64::MAX).await, ErrorKind::Io);
    let readable = store.pools.open("p", Access::Read).await.unwrap();
    fails(readable.map(.., Access::Write).await, ErrorKind::AccessDenied);
    let map = readable.map(.., Access::Read).await.unwrap();
    fails(map.commit_all().await, ErrorKind::AccessDenied);
    fails(store.write(&map, b"x").await, ErrorKind::AccessDenied);
    readable.close().await.unwrap();
    fails(readable.map(.., Access::Read).await, ErrorKind::Closed);

    let map = store.written(&store.pool, 0, &noise(1, KIB)).await;
    fails(map.commit([0..5, 5..KIB + 1]).await, ErrorKind::OutOfBounds);
    assert!(store.file("p") == noise(2, KIB) && store.names() == ["p"]);
    map.commit_all().await.unwrap();
    File::options().write(true).open(store.path("p")).unwrap().set_len(5).unwrap();
    fails(store.pool.map(.., Access::Read).await, ErrorKind::FileChanged);
    fs::remove_file(store.path("p")).unwrap();
    fails(map.commit_all().await, ErrorKind::FileChanged);

    let plain = path.pair(1).await;
    fails(Pools::connect(&store.engine, plain.listener.local_addr()).await, ErrorKind::Unsupported);
    fails(
        PoolServer::start(&plain.target, &plain.listener, store.path("absent")),
        ErrorKind::NotFound,
    );
    let screened = plain.target.listen_screened("127.0.0.1:0").await.unwrap();
    fails(PoolServer::start(&plain.target, &screened, &store.folder), ErrorKind::InvalidInput);
    let _elsewhere = PoolServer::start(
        &plain.target,
        &plain.target.listen("127.0.0.1:0").await.unwrap(),
        &store.folder,
    )
    .unwrap();
    let impatient = path.engine_with(|config| config.timeout = patience() / 2);
    fails(Pools::connect(&impatient, plain.listener.local_addr()).await, ErrorKind::Unsupported);
}

async fn mapped_bytes_are_limited(path: Path) {
    let target = path.engine_with(|config| config.pool_max_mapped = MIB);
    let store = Store::served_by(path, target, disk::folder(), MIB).await;
    let (first, (_pools, other)) =
        (store.pool.map(1.., Access::Read).await.unwrap(), store.other_client().await);
    assert!(
        fails(other.map(..2, Access::Write).await, ErrorKind::LimitExceeded)
            .to_string()
            .contains("TOWLINE_POOL_MAX_MAPPED")
    );
    first.unmap().await.unwrap();
    other.map(.., Access::Write).await.unwrap();
}

async fn a_dropped_call_takes_no_others_reply(path: Path) {
    let store = Store::new(path, KIB).await;
    for len in 1..200 {
        drop(store.pool.map(..KIB, Access::Write).now_or_never());
        drop(store.pools.create("new", 1).now_or_never());
        assert_eq!(store.pool.map(..len, Access::Write).await.unwrap().descriptor().len(), len);
    }
    assert_eq!(store.names(), ["p"]);
}

async fn nothing_succeeds_on_a_connection_that_has_dialled_again(path: Path) {
    let store = Store::new(path, KIB).await;
    let proxy = Proxy::to(store.address.parse().unwrap()).await;
    let pools = Pools::connect(&store.engine, proxy.address).await.unwrap();
    let pool = pools.open("p", Access::Write).await.unwrap();
    let (kept, dropped) =
        tokio::try_join!(pool.map(..5, Access::Write), pool.map(5.., Access::Write)).unwrap();
    proxy.cut(0..=LANES);
    pools.connection().wait_for_state(|state| state == ConnectionState::Idle).await;
    // The new session answers this with a success.
    drop(dropped);
    fails(kept.commit_all().await, ErrorKind::ConnectionLost);
    fails(pools.list().await, ErrorKind::Closed);
}

async fn a_large_folder_is_listed_whole(path: Path) {
    let store = Store::new(path, 7).await;
    (0..1000).for_each(|index| {
        fs::write(store.path(&format!("{index:0255}")), vec![0; index % 5]).unwrap()
    });
    let (first, second) = tokio::try_join!(store.pools.list(), store.pools.list()).unwrap();
    assert!(first == second && first.iter().map(|pool| pool.name.clone()).eq(store.names()));
    assert!(first.iter().map(|pool| pool.len).eq((0..1000).map(|index| index % 5).chain([7])));
}

/// A client from `docs/protocol.md`.
struct Raw {
    connection: Connection,
    engine: Engine,
}

impl Raw {
    async fn connect(store: &Store) -> Self {
        let options = ConnectOptions::new().private_data(".towline-pools-1");
        let (connection, greeting) = (
            store.engine.connect(&store.address, options).await.unwrap(),
            store.engine.alloc(KIB).unwrap(),
        );
        connection.recv(Blocks::single(&greeting, 0, KIB)).await.unwrap();
        Self { connection, engine: store.engine.clone() }
    }

    async fn code_of(&mut self, request: &[u8]) -> Option<u64> {
        let (request, reply) =
            (filled(&self.engine, request), self.engine.alloc(64 * KIB).unwrap());
        self.connection.send(Blocks::single(&request, 0, request.len())).await.unwrap();
        self.connection.recv(Blocks::single(&reply, 0, reply.len())).await.unwrap();
        rmpv::decode::read_value(&mut &contents(&reply)[4..]).unwrap()["fault"]["code"].as_u64()
    }
}

async fn a_client_that_speaks_nonsense_is_answered(path: Path) {
    let store = Store::new(path, KIB).await;
    let mut raw = Raw::connect(&store).await;
    let open = raw::message(
        "Open",
        [("pool", 1.into()), ("name", "p".into()), ("access", "ReadWrite".into())],
    );
    let map = |offset: u64, len: u64| {
        raw::message(
            "Map",
            [
                ("map", 2.into()),
                ("pool", 1.into()),
                ("offset", offset.into()),
                ("len", len.into()),
                ("access", "Write".into()),
            ],
        )
    };
    let commit = |ranges: &[[u64; 2]]| {
        let ranges = ranges.iter().map(|range| rmpv::Value::Array(range.map(Into::into).into()));
        raw::message("Commit", [("map", 2.into()), ("ranges", ranges.collect())])
    };
    for (request, code) in [
        (vec![], Some(20)),
        (noise(1, 100), Some(20)),
        (raw::message("FromALaterRelease", []), Some(20)),
        (map(0, 1), Some(18)),
        (open.clone(), None),
        (open, Some(20)),
        (map(u64::MAX, 2), Some(2)),
        (commit(&[]), Some(18)),
        (map(24, 1000), None),
        (map(0, 1), Some(20)),
        (commit(&[[999, 2]]), Some(2)),
        (commit(&[[u64::MAX, 2]]), Some(2)),
        (commit(&[[0, 9], [8, 1]]), Some(2)),
        (commit(&[[0, 9], [9, 991]]), None),
    ] {
        assert_eq!(raw.code_of(&request).await, code, "{}", request.escape_ascii());
    }
    assert!(store.file("p") == noise(2, KIB));
}

async fn two_servers_do_not_write_one_file(path: Path) {
    let (store, second) = (Store::new(path, KIB).await, path.engine());
    let draft = store.pools.create("new", 1).await.unwrap();
    fs::write(store.path(".towline-pool-left-by-a-kill"), "").unwrap();
    let listener = second.listen("127.0.0.1:0").await.unwrap();
    let _server = PoolServer::start(&second, &listener, &store.folder).unwrap();
    draft.publish().await.unwrap();
    assert_eq!(store.names(), ["new", "p"]);
    let pools = Pools::connect(&store.engine, listener.local_addr()).await.unwrap();
    fails(pools.open("p", Access::Write).await, ErrorKind::AlreadyExists);
    fails(pools.create("p", 1).await, ErrorKind::AlreadyExists);
    store.pool.close().await.unwrap();
    pools.open("p", Access::Write).await.unwrap();
}
