//! Promise 1: `Ok` means that the bytes are in place.
#![allow(unsafe_code)]

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use futures::future::try_join_all;
use towline::*;

use crate::support::*;

crate::scenarios![
    blocks_of_every_size_arrive,
    both_ends_write_and_read_at_once,
    one_batch_mixes_regions_and_grants,
    blocks_of_tables_are_paired_by_index on Once,
    many_threads_share_a_connection,
    a_stream_of_pings_starves_no_lane_of_its_thread on Lanes,
    overlapping_blocks_move_as_if_all_were_read_first on OneProcess,
    a_bad_block_moves_nothing,
    rights_and_ownership_are_checked,
    memory_is_found_by_name_address_or_descriptor,
    a_large_table_is_listed_whole,
    allocated_bytes_are_taken_back_without_a_copy on Host,
    a_file_is_read_until_it_changes,
    a_region_is_copied_to_and_from_a_file on Once,
    flush_awaits_detached_transfers_and_reports_their_failure,
    statistics_count_what_happened,
    smaller_transfers_pass_a_million_blocks on Lanes,
    sizes_past_32_bits_are_exact on Host if lacks_memory,
];

async fn blocks_of_every_size_arrive(path: Path) {
    let pair = path.pair(1).await;
    for (seed, block) in (10..).step_by(2).zip([24, 256, 3 * KIB, 4 * KIB, 96 * KIB, 3 * MIB]) {
        let len = (shrunk(1 << 18, 32) * block).min(6 * MIB);
        let (local, remote) =
            (filled(&pair.initiator, &noise(seed, len)), pair.target.alloc(len).unwrap());
        let grant = remote.grant(.., Access::ReadWrite).unwrap();
        let batch = backwards(&local, &grant.descriptor(), block);
        assert_eq!(pair.connection.write(batch.clone()).await.unwrap(), len);
        assert_holds(&remote, &noise(seed, len));
        remote.copy_in(0, &noise(seed + 1, len)).unwrap();
        assert_eq!(pair.connection.read(batch).await.unwrap(), len);
        assert_holds(&local, &noise(seed + 1, len));
    }
    assert_eq!(pair.connection.write(Batch::new()).await.unwrap(), 0);
    assert_eq!(
        pair.connection.read(Batch::single(&pair.local, 1, &pair.descriptor, 1, 0)).await.unwrap(),
        0
    );
}

async fn blocks_of_tables_are_paired_by_index(path: Path) {
    let pair = path.pair(64).await;
    let (second, far) = (filled(&pair.initiator, &noise(3, 64)), pair.target.alloc(64).unwrap());
    let grant = far.grant(32.., Access::Write).unwrap();
    let (mut here, mut there) = (BlockTable::<Region>::new(), BlockTable::<Descriptor>::new());
    for (region, offset, len) in [(&pair.local, 8, 8), (&second, 56, 8), (&pair.local, 0, 4)] {
        here.push(region, offset, len).unwrap();
    }
    there.push(&pair.descriptor, 0, 8).unwrap();
    there.push(&grant.descriptor(), 24, 8).unwrap();
    fails(here.push(&second, 60, 8), ErrorKind::OutOfBounds);
    fails(there.push(&grant.descriptor(), u64::MAX, 2), ErrorKind::OutOfBounds);
    assert_eq!((here.len(), there.len()), (3, 2));

    let write = |pairs: [(usize, usize); 2]| {
        let mut batch = Batch::new();
        batch.push_indexed(&here, &there, pairs);
        pair.connection.write(batch)
    };
    for (bad, kind, words) in [
        ((3, 0), ErrorKind::OutOfBounds, "block 1: the local table of 3 blocks has no index 3"),
        ((0, 2), ErrorKind::OutOfBounds, "remote table"),
        ((2, 0), ErrorKind::InvalidInput, "has 4 bytes"),
    ] {
        let error = fails(write([(0, 0), bad]).await, kind);
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_holds(&pair.remote, &noise(2, 64));
    assert_eq!(write([(1, 0), (0, 1)]).await.unwrap(), 16);
    assert_holds(&pair.remote, &[&noise(3, 64)[56..], &noise(2, 64)[8..]].concat());
    assert_holds(&far, &[&[0; 56], &noise(1, 64)[8..16]].concat());
}

/// The lane that they take spins, and tokio-uring submits nothing while a task does.
async fn a_stream_of_pings_starves_no_lane_of_its_thread(path: Path) {
    let engine = || path.engine_with(|config| config.workers = 1);
    let pair = Pair::new(engine(), engine(), 4 * MIB, false).await;
    let ping = || {
        pair.connection.read(Batch::single(&pair.local, 0, &pair.descriptor, 0, 64)).wait().unwrap()
    };
    for _ in 0..shrunk(20, 5) {
        (0..20).for_each(|_| assert_eq!(ping(), 64));
        let long = pair.connection.read(pair.all());
        while long.result().is_none() {
            ping();
        }
        long.await.unwrap();
    }
    assert_holds(&pair.local, &noise(2, 4 * MIB));
}

/// Far more than the sockets hold, so that a reader that waited for its writer would deadlock.
async fn both_ends_write_and_read_at_once(path: Path) {
    let part = shrunk(48 * MIB, 6);
    let pair = path.pair(4 * part).await;
    let back = pair.listener.accept().await.unwrap();
    let grant = pair.local.grant(.., Access::ReadWrite).unwrap();
    let forth =
        |index| Batch::single(&pair.local, index * part, &pair.descriptor, index * part, part);
    let backward =
        |index| Batch::single(&pair.remote, index * part, &grant.descriptor(), index * part, part);
    let transfers = [
        pair.connection.write(forth(0)),
        back.read(backward(1)),
        pair.connection.read(forth(2)),
        back.write(backward(3)),
    ];
    try_join_all(transfers).await.unwrap();
    let half = 2 * part as usize;
    let expected = [&noise(1, 4 * part)[..half], &noise(2, 4 * part)[half..]].concat();
    assert_holds(&pair.local, &expected);
    assert_holds(&pair.remote, &expected);
}

async fn one_batch_mixes_regions_and_grants(path: Path) {
    let (pair, layers, len) = (path.pair(1).await, 160, 16 * KIB);
    let sources: Vec<Region> =
        (0..layers).map(|layer| filled(&pair.initiator, &noise(layer, len))).collect();
    let sinks: Vec<Region> = (0..layers).map(|_| pair.target.alloc(len).unwrap()).collect();
    let grants: Vec<Grant> =
        sinks.iter().map(|sink| sink.grant(.., Access::Write).unwrap()).collect();
    let mut batch = Batch::new();
    for offset in (0..len).step_by(256) {
        for (source, grant) in sources.iter().zip(grants.iter().rev()) {
            batch.push(source, offset, &grant.descriptor(), offset, 256);
        }
    }
    pair.connection.write(batch).await.unwrap();
    (0..).zip(sinks.iter().rev()).for_each(|(layer, sink)| assert_holds(sink, &noise(layer, len)));
}

/// Each starts more transfers than any queue holds before it waits, with no executor.
async fn many_threads_share_a_connection(path: Path) {
    let (threads, each, block) = (10, shrunk(3000, 5), 128);
    let pair = path.pair(threads * each * block).await;
    let start = |index| {
        pair.connection.write(Batch::single(
            &pair.local,
            index * block,
            &pair.descriptor,
            index * block,
            block,
        ))
    };
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                let transfers: Vec<Transfer> =
                    (thread * each..(thread + 1) * each).map(start).collect();
                transfers
                    .into_iter()
                    .for_each(|transfer| assert_eq!(transfer.wait().unwrap(), block));
            });
        }
    });
    assert_holds(&pair.remote, &noise(1, pair.local.len()));
}

async fn overlapping_blocks_move_as_if_all_were_read_first(path: Path) {
    let (engine, len) = (path.engine(), 24 * MIB);
    let own =
        engine.session(engine.listen("127.0.0.1:0").await.unwrap().local_addr()).await.unwrap();
    let mut expected = noise(1, len);
    let region = filled(&engine, &expected);
    let grant = region.grant(.., Access::ReadWrite).unwrap();
    let swap = |len| vec![(0, len, len), (len, 0, len)];
    let shift = (0..1000).map(|block| (block * 4096, (block + 1) * 4096, 4096)).collect();
    let cases = [
        vec![(0, 1, len - 1)],
        vec![(64, 0, len - 64)],
        vec![(5, 7, 10)],
        swap(len / 2),
        shift,
        vec![(0, len / 2, len / 2)],
    ];
    for (blocks, writes) in cases.iter().flat_map(|blocks| [(blocks, true), (blocks, false)]) {
        region.copy_in(0, &noise(blocks.len() as u64 + u64::from(writes), len)).unwrap();
        let (before, mut batch) = (contents(&region), Batch::new());
        expected.clone_from(&before);
        for &(from, to, len) in blocks {
            let (local, remote) = if writes { (from, to) } else { (to, from) };
            batch.push(&region, local, &grant.descriptor(), remote, len);
            expected[to as usize..][..len as usize]
                .copy_from_slice(&before[from as usize..][..len as usize]);
        }
        let transfer = if writes { own.write(batch) } else { own.read(batch.notify("moved")) };
        assert_eq!(transfer.await.unwrap(), blocks.iter().map(|block| block.2).sum::<u64>());
        assert_holds(&region, &expected);
    }
    assert_eq!(own.stats().bytes_pulled > 0, path.pull != Pull::Never);
}

async fn a_bad_block_moves_nothing(path: Path) {
    let pair = path.pair(KIB).await;
    for (local, remote, len) in
        [(1, 0, KIB), (0, 1, KIB), (u64::MAX, 0, 2), (0, u64::MAX, 2), (1, 1, u64::MAX)]
    {
        let mut batch = pair.all();
        batch.push(&pair.local, local, &pair.descriptor, remote, len);
        let error = fails(pair.connection.write(batch).await, ErrorKind::OutOfBounds);
        assert!(error.to_string().contains("block 1") && !error.is_retryable(), "{error}");
        assert_eq!(error.peer(), Some(pair.connection.peer_address()));
    }
    assert_holds(&pair.remote, &noise(2, KIB));
    fails(pair.local.copy_in(KIB, &[0]), ErrorKind::OutOfBounds);
    fails(pair.local.grant(..=KIB, Access::Read), ErrorKind::OutOfBounds);
    fails(pair.initiator.alloc(u64::MAX), ErrorKind::Io);
}

async fn rights_and_ownership_are_checked(path: Path) {
    let pair = path.pair(KIB).await;
    let [readable, writable] =
        [Access::Read, Access::Write].map(|access| pair.remote.grant(.., access).unwrap());
    fails(
        pair.connection.write(whole(&pair.local, &readable.descriptor())).await,
        ErrorKind::AccessDenied,
    );
    fails(
        pair.connection.read(whole(&pair.local, &writable.descriptor())).await,
        ErrorKind::AccessDenied,
    );
    fails(
        pair.connection.write(whole(&pair.remote, &pair.descriptor)).await,
        ErrorKind::InvalidInput,
    );

    static CONSTANT: [u8; KIB as usize] = [7; KIB as usize];
    if lacks_file_mappings(path).is_some() {
        return;
    }
    // SAFETY: a static lives for ever, and the engine does not write what is lent read-only.
    let constant =
        unsafe { pair.initiator.lend_read_only(CONSTANT.as_ptr(), CONSTANT.len(), ()) }.unwrap();
    fails(pair.connection.read(whole(&constant, &pair.descriptor)).await, ErrorKind::AccessDenied);
    fails(constant.grant(.., Access::ReadWrite), ErrorKind::AccessDenied);
    fails(constant.copy_in(0, &[0]), ErrorKind::AccessDenied);
    pair.connection.write(whole(&constant, &pair.descriptor)).await.unwrap();
    assert_holds(&pair.remote, &CONSTANT);
    // SAFETY: it is refused before anything is touched.
    fails(unsafe { pair.initiator.lend(std::ptr::null_mut(), 1, ()) }, ErrorKind::InvalidInput);
}

async fn memory_is_found_by_name_address_or_descriptor(path: Path) {
    let pair = path.pair(16).await;
    let (connection, late) = (&pair.connection, pair.target.alloc(MIB).unwrap());
    let address = late.as_ptr() as u64;
    let private = late.grant(.., Access::ReadWrite).unwrap();
    fails(connection.lookup_address(address, 1, Access::Read).await, ErrorKind::NotFound);

    let outer = late.grant(.., Access::Read).unwrap().publish("späte Schicht").unwrap();
    let inner = late.grant(100..200, Access::Write).unwrap().publish_unnamed().unwrap();
    assert_eq!(connection.lookup("späte Schicht").await.unwrap(), outer.descriptor());
    assert_eq!(
        connection.lookup_address(address + MIB - 1, 1, Access::Read).await.unwrap(),
        outer.descriptor()
    );
    fails(connection.lookup_address(address + 190, 16, Access::Write).await, ErrorKind::NotFound);
    fails(connection.lookup_address(u64::MAX, u64::MAX, Access::Read).await, ErrorKind::NotFound);
    let found = connection.lookup_address(address + 184, 16, Access::Write).await.unwrap();
    assert_eq!(found, inner.descriptor());
    let offset = found.offset_of(address + 184, 16).unwrap();
    connection.write(Batch::single(&pair.local, 0, &found, offset, 16)).await.unwrap();
    assert_eq!(contents(&late)[183..201], [&[0], &noise(1, 16)[..], &[0]].concat());

    fails(late.grant(.., Access::Read).unwrap().publish("kv"), ErrorKind::AlreadyExists);
    fails(
        late.grant(.., Access::Read).unwrap().publish(&"x".repeat(1025)),
        ErrorKind::LimitExceeded,
    );
    outer.revoke().await.unwrap();
    fails(connection.lookup("späte Schicht").await, ErrorKind::NotFound);
    let successor = late.grant(..1, Access::Read).unwrap().publish("späte Schicht").unwrap();
    drop(outer);
    assert_eq!(connection.lookup("späte Schicht").await.unwrap(), successor.descriptor());

    let travelled = Descriptor::from_bytes(&private.descriptor().to_bytes()).unwrap();
    connection.read(whole(&pair.local, &travelled)).await.unwrap();
    assert_holds(&pair.local, &[0; 16]);
}

async fn a_large_table_is_listed_whole(path: Path) {
    let pair = path.pair(1).await;
    let name =
        |index: usize| format!("{index:0width$}", width = if index < 200 { 1024 } else { 8 });
    let publish =
        |index| pair.remote.grant(.., Access::Read).unwrap().publish(&name(index)).unwrap();
    let grants: Vec<Grant> = (0..shrunk(20_000, 4) as usize).map(publish).collect();
    let listed = pair.connection.published().await.unwrap();
    assert_eq!(listed.len(), 1 + grants.len());
    for (index, (row, grant)) in listed[1..].iter().zip(&grants).enumerate() {
        assert_eq!((row.name.clone(), row.descriptor), (Some(name(index)), grant.descriptor()));
    }
}

async fn allocated_bytes_are_taken_back_without_a_copy(path: Path) {
    let pair = path.pair(MIB).await;
    pair.connection.write(pair.all()).await.unwrap();
    let bytes = pair.remote.clone().into_allocation().await.unwrap();
    assert_eq!(bytes.as_ptr(), pair.remote.as_ptr());
    pair.local.copy_in(0, &noise(3, MIB)).unwrap();
    fails(pair.connection.write(pair.all()).await, ErrorKind::Revoked);
    fails(pair.connection.lookup("kv").await, ErrorKind::NotFound);
    fails(pair.remote.copy_in(0, &[0]), ErrorKind::Deregistered);
    fails(pair.remote.grant(.., Access::Read), ErrorKind::Deregistered);
    fails(pair.remote.clone().into_allocation().await, ErrorKind::InvalidInput);
    assert!(*bytes == noise(1, MIB));
}

async fn a_region_is_copied_to_and_from_a_file(path: Path) {
    let (pair, file, len) = (path.pair(9 * MIB).await, tempfile::tempfile().unwrap(), 9 * MIB - 3);
    pair.local.copy_to_file(3, len, &file, 100).unwrap();
    pair.remote.copy_from_file(1, len, &file, 100).unwrap();
    let (old, end) = (noise(2, 9 * MIB), len as usize + 1);
    assert_holds(&pair.remote, &[&old[..1], &noise(1, 9 * MIB)[3..], &old[end..]].concat());
    fails(pair.remote.copy_from_file(0, len, &file, 101), ErrorKind::FileChanged);
    fails(pair.remote.copy_from_file(0, 1, &file, u64::MAX), ErrorKind::Io);
    fails(pair.local.copy_to_file(4, len, &file, 1 << 30), ErrorKind::OutOfBounds);
    assert_eq!(file.metadata().unwrap().len(), len + 100);
}

async fn a_file_is_read_until_it_changes(path: Path) {
    let (pair, len) = (path.pair(3 * MIB).await, 3 * MIB);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&noise(5, len)).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    let grant = pair.target.grant_file(file.try_clone().unwrap()).unwrap();
    let mut batch = Batch::single(&pair.local, 10, &grant.descriptor(), 10, len - 10);
    batch.push(&pair.local, 0, &pair.descriptor, 0, 10);
    pair.connection.read(batch.clone()).await.unwrap();
    assert_holds(&pair.local, &[&noise(2, len)[..10], &noise(5, len)[10..]].concat());
    fails(pair.connection.write(batch.clone()).await, ErrorKind::AccessDenied);

    file.write_all_at(b"same size", 0).unwrap();
    fails(pair.connection.read(batch.clone()).await, ErrorKind::FileChanged);
    file.set_len(len - 1).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    fails(pair.connection.read(batch).await, ErrorKind::FileChanged);
    pair.connection.read(pair.all()).await.unwrap();
}

async fn flush_awaits_detached_transfers_and_reports_their_failure(path: Path) {
    let (count, block) = (5000, 2 * KIB);
    let pair = path.pair(count * block).await;
    let _not_awaited = pair.connection.recv(Blocks::new());
    for at in (0..count).map(|index| index * block) {
        pair.connection
            .write(Batch::single(&pair.local, at, &pair.descriptor, at, block))
            .detach()
            .await;
    }
    pair.connection.flush().await.unwrap();
    assert_holds(&pair.remote, &noise(1, count * block));

    let held = pair.connection.read(pair.all());
    pair.connection.flush().await.unwrap();
    assert!(matches!(held.result(), Some(Ok(_))));

    pair.grant.revoke().await.unwrap();
    pair.connection.write(pair.all()).detach().await;
    fails(pair.connection.flush().await, ErrorKind::Revoked);
    pair.connection.flush().await.unwrap();
}

async fn statistics_count_what_happened(path: Path) {
    let pair = path.pair(3 * MIB).await;
    let mut write = pair.connection.write(pair.all());
    (&mut write).await.unwrap();
    assert_eq!((write.progress().done, write.progress().total), (3 * MIB, 3 * MIB));
    pair.connection.read(Batch::single(&pair.local, 0, &pair.descriptor, 0, 5)).await.unwrap();
    fails(
        pair.connection.read(whole(&pair.remote, &pair.descriptor)).await,
        ErrorKind::InvalidInput,
    );

    let (here, back) = (pair.connection.stats(), pair.listener.accept().await.unwrap());
    assert_eq!(here.transport, Some(path.transport));
    assert_eq!(
        (here.bytes_sent, here.bytes_received, here.transfers, here.errors),
        (3 * MIB, 5, 2, 1)
    );
    assert!(!here.latency.p50.is_zero() && here.latency.p50 <= here.latency.max);
    until(|| !path.is_rdma() || back.stats().bytes_sent > 0).await;
    assert_eq!(
        (back.stats().bytes_sent, back.stats().bytes_received, back.stats().transfers),
        (5, 3 * MIB, 0)
    );
    assert_eq!(
        (pair.connection.peer_id(), back.peer_id()),
        (Some(pair.target.id()), Some(pair.initiator.id()))
    );
}

/// The lanes are held until all is queued, so the order is the engine's choice alone.
async fn smaller_transfers_pass_a_million_blocks(path: Path) {
    let len = 1_000_000 * 128;
    let pair = path.proxied_pair(len).await;
    let long_lanes = || Flow::lanes(Flow::Up).skip(1);
    pair.proxy().hold(long_lanes());
    let burst = pair.connection.write(backwards(&pair.local, &pair.descriptor, 128));
    let [medium, short] = [MIB, 64]
        .map(|len| pair.connection.write(Batch::single(&pair.local, 0, &pair.descriptor, 0, len)));
    short.await.unwrap();
    assert_eq!(burst.progress().done, 0);
    pair.proxy().allow(long_lanes(), len / 5);
    medium.await.unwrap();
    assert!(burst.progress().done < len);
    pair.proxy().release();
    burst.await.unwrap();
    assert_holds(&pair.remote, &noise(1, len));
}

fn lacks_memory(path: Path) -> Option<String> {
    (proc_number("/proc/meminfo", "MemAvailable") < 12 * MIB)
        .then(|| "needs 12 GiB of free memory".into())
        .or_else(|| lacks_file_mappings(path))
}

/// The source is one small file mapped over and over, with a period that divides no power of two.
async fn sizes_past_32_bits_are_exact(path: Path) {
    const GIB: u64 = 1 << 30;
    const PERIOD: u64 = 3 * MIB;
    const OFFSET: u64 = 5 * GIB;
    let pattern = noise(4, PERIOD);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern).unwrap();
    let mut repeats = memmap2::MmapMut::map_anon((1400 * PERIOD) as usize).unwrap();
    for window in repeats.chunks_mut(PERIOD as usize) {
        let (at, flags) = (window.as_mut_ptr().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces a part of our own mapping, which unmaps it in the end.
        let mapped =
            unsafe { libc::mmap(at, window.len(), libc::PROT_READ, flags, file.as_raw_fd(), 0) };
        assert_eq!(mapped, at);
    }
    let pair = path.pair(1).await;
    let back = pair.listener.accept().await.unwrap();
    // SAFETY: the mapping is the owner, and nobody writes it.
    let source =
        unsafe { pair.initiator.lend_read_only(repeats.as_ptr(), repeats.len(), repeats) }.unwrap();
    let sink = pair.target.alloc(OFFSET + 4 * GIB + MIB).unwrap();
    let grants = [source.grant(.., Access::Read).unwrap(), sink.grant(.., Access::Write).unwrap()];
    let [readable, writable] = grants.each_ref().map(Grant::descriptor);

    // Each is longer than the last, so the byte behind it has never been written.
    for (shift, len) in (0..).zip([2 * GIB - 1, 2 * GIB + 1, 4 * GIB - 1, 4 * GIB + 1, 4 * GIB + 7])
    {
        let transfer = match shift {
            0 | 3 => pair.connection.write(Batch::single(&source, shift, &writable, OFFSET, len)),
            1 | 2 => back.read(Batch::single(&sink, OFFSET, &readable, shift, len)),
            _ => {
                let mut neighbours = Batch::single(&source, shift, &writable, OFFSET, 3 * GIB);
                neighbours.push(
                    &source,
                    shift + 3 * GIB,
                    &writable,
                    OFFSET + 3 * GIB,
                    len - 3 * GIB,
                );
                pair.connection.write(neighbours)
            }
        };
        assert_eq!(transfer.await.unwrap(), len);
        let expected = [&pattern[shift as usize..], &pattern[..shift as usize]].concat();
        let mut found = expected.clone();
        for at in (0..len).step_by(PERIOD as usize) {
            let part = PERIOD.min(len - at) as usize;
            sink.copy_out(OFFSET + at, &mut found[..part]).unwrap();
            assert!(found[..part] == expected[..part], "wrong bytes near {at} of {len}");
        }
        for outside in [OFFSET - 1, OFFSET + len, OFFSET % (4 * GIB)] {
            sink.copy_out(outside, &mut found[..1]).unwrap();
            assert_eq!(found[0], 0);
        }
    }
}
