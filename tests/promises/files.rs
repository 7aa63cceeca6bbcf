//! Files that are published by their path, and checksums.

use std::fs;

use towline::*;
use xxhash_rust::xxh3::xxh3_128;

use crate::support::*;

crate::scenarios![
    a_lookup_finds_the_file_that_is_at_the_path_now on Host,
    a_checksum_shows_the_bytes_as_they_are_now on Host,
];

async fn a_lookup_finds_the_file_that_is_at_the_path_now(path: Path) {
    let (pair, folder) = (path.pair(KIB).await, tempfile::tempdir().unwrap());
    let (file, draft) = (folder.path().join("weights"), folder.path().join("draft"));
    fails(pair.target.publish_file("w", &file), ErrorKind::NotFound);
    fs::write(&file, noise(3, KIB)).unwrap();
    let published = pair.target.publish_file("w", &file).unwrap();
    fails(pair.target.publish_file("w", &file), ErrorKind::AlreadyExists);
    let read = async |remote| pair.connection.read(whole(&pair.local, &remote)).await;

    let first = pair.connection.lookup("w").await.unwrap();
    assert_eq!(pair.connection.lookup("w").await.unwrap(), first);
    fs::write(&draft, noise(4, KIB)).and_then(|()| fs::rename(&draft, &file)).unwrap();
    let second = pair.connection.lookup("w").await.unwrap();
    for (version, seed) in [(second, 4), (first, 3)] {
        read(version).await.unwrap();
        assert_holds(&pair.local, &noise(seed, KIB));
    }

    fs::remove_file(&file).unwrap();
    fails(pair.connection.lookup("w").await, ErrorKind::NotFound);
    fails(read(first).await, ErrorKind::Revoked);
    fs::write(&file, noise(5, 2 * KIB)).unwrap();
    let listed = pair.connection.published().await.unwrap();
    assert_eq!(listed.iter().map(|row| row.descriptor.len()).collect::<Vec<_>>(), [KIB, 2 * KIB]);

    drop(published);
    fails(read(listed[1].descriptor).await, ErrorKind::Revoked);
    fails(pair.connection.lookup("w").await, ErrorKind::NotFound);
}

async fn a_checksum_shows_the_bytes_as_they_are_now(path: Path) {
    let pair = path.pair(MIB).await;
    let checksum = |offset, len| pair.connection.checksum(&pair.descriptor, offset, len);
    assert_eq!(checksum(7, KIB).await.unwrap(), xxh3_128(&noise(2, MIB)[7..][..1024]));
    pair.remote.copy_in(0, &noise(3, MIB)).unwrap();
    assert_eq!(checksum(0, MIB).await.unwrap(), xxh3_128(&noise(3, MIB)));
    fails(checksum(1, MIB).await, ErrorKind::OutOfBounds);
    fails(checksum(u64::MAX, 2).await, ErrorKind::OutOfBounds);
    for len in [0, 4 * MIB + 1] {
        fails(checksum(0, len).await, ErrorKind::InvalidInput);
    }
    let writable = pair.remote.grant(.., Access::Write).unwrap();
    fails(pair.connection.checksum(&writable.descriptor(), 0, 1).await, ErrorKind::AccessDenied);
}
