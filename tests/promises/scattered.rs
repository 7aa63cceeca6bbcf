//! One grant over scattered blocks.

use towline::*;

use crate::support::*;

crate::scenarios![
    scattered_blocks_are_laid_end_to_end,
    rights_and_bounds_hold,
    revoking_or_deregistering_is_a_fence,
    deregistering_one_region_fences_the_blocks_in_the_others if lacks_proxy,
    a_thousand_pages_travel_in_one_notification on Host,
];

/// Blocks of uneven lengths in two regions, in random order, with the region and range of each.
fn scatter(regions: &[Region; 2], longest: u64) -> (Blocks, Vec<(usize, std::ops::Range<usize>)>) {
    let (mut random, mut places) = (fastrand::Rng::with_seed(longest), Vec::new());
    for (index, region) in regions.iter().enumerate() {
        for start in (0..region.len()).step_by(longest as usize) {
            places.push((index, start as usize..(start + random.u64(0..=longest)) as usize));
        }
    }
    random.shuffle(&mut places);
    let mut blocks = Blocks::new();
    for (index, range) in &places {
        blocks.push(&regions[*index], range.start as u64, range.len() as u64);
    }
    (blocks, places)
}

async fn scattered_blocks_are_laid_end_to_end(path: Path) {
    let (pair, size) = (path.pair(KIB).await, shrunk(8 * MIB, 8));
    for longest in [size / 2, size / 128, size / 1024] {
        let mut expected = [noise(3, size), noise(4, size)];
        let regions = expected.each_ref().map(|bytes| filled(&pair.target, bytes));
        let (blocks, places) = scatter(&regions, longest);
        let grant = pair.target.grant_blocks(blocks, Access::ReadWrite).unwrap();
        let (remote, len) = (grant.descriptor(), grant.descriptor().len());
        let gathered: Vec<u8> = places
            .iter()
            .flat_map(|(index, range)| expected[*index][range.clone()].to_vec())
            .collect();

        let local = filled(&pair.initiator, &noise(5, len));
        pair.connection.read(whole(&local, &remote)).await.unwrap();
        assert_holds(&local, &gathered);
        let sum = pair.connection.checksum(&remote, 1, len / 4).await.unwrap();
        assert_eq!(sum, xxhash_rust::xxh3::xxh3_128(&gathered[1..][..len as usize / 4]));

        // The writer's blocks end at other places than the grant's do.
        let (fresh, mut batch) = (noise(6, len), Batch::new());
        local.copy_in(0, &fresh).unwrap();
        for at in (0..len as usize).step_by(30_001).rev().map(|at| at as u64) {
            batch.push(&local, at, &remote, at, 30_001.min(len - at));
        }
        pair.connection.write(batch).await.unwrap();
        let mut rest = fresh.as_slice();
        for (index, range) in places {
            let bytes = rest.split_off(..range.len()).unwrap();
            expected[index][range].copy_from_slice(bytes);
        }
        regions.iter().zip(&expected).for_each(|(region, bytes)| assert_holds(region, bytes));
    }
}

fn two_blocks(first: &Region, second: &Region) -> Blocks {
    let mut blocks = Blocks::single(first, KIB, KIB);
    blocks.push(second, 0, KIB);
    blocks
}

async fn rights_and_bounds_hold(path: Path) {
    let pair = path.pair(2 * KIB).await;
    let grant = |blocks, access| pair.target.grant_blocks(blocks, access);
    fails(grant(Blocks::single(&pair.remote, 1, 2 * KIB), Access::Read), ErrorKind::OutOfBounds);
    fails(grant(two_blocks(&pair.remote, &pair.local), Access::Read), ErrorKind::InvalidInput);
    let constant = pair.target.register_read_only(noise(3, KIB)).unwrap();
    fails(grant(two_blocks(&pair.remote, &constant), Access::Write), ErrorKind::AccessDenied);
    assert_eq!(grant(Blocks::new(), Access::Read).unwrap().descriptor().len(), 0);

    let readable = grant(two_blocks(&pair.remote, &constant), Access::Read).unwrap();
    let remote = readable.descriptor();
    fails(pair.connection.write(whole(&pair.local, &remote)).await, ErrorKind::AccessDenied);
    let beyond = Batch::single(&pair.local, 0, &remote, 1, 2 * KIB);
    fails(pair.connection.read(beyond).await, ErrorKind::OutOfBounds);
    pair.connection.read(whole(&pair.local, &remote)).await.unwrap();
    assert_holds(&pair.local, &[&noise(2, 2 * KIB)[KIB as usize..], &noise(3, KIB)].concat());
}

async fn revoking_or_deregistering_is_a_fence(path: Path) {
    let (pair, half) = (path.pair(KIB).await, shrunk(2 * MIB, 8));
    let local = filled(&pair.initiator, &noise(1, 2 * half));
    for deregisters in [false, true] {
        let regions = [3, 4].map(|seed| filled(&pair.target, &noise(seed, half)));
        let mut blocks = Blocks::new();
        for at in (0..half >> 16).rev().map(|block| block << 16) {
            regions.iter().for_each(|region| blocks.push(region, at, 64 * KIB));
        }
        let grant = pair.target.grant_blocks(blocks, Access::Write).unwrap();
        let batch = whole(&local, &grant.descriptor());
        pair.connection.write(batch.clone()).await.unwrap();
        let writing = async {
            loop {
                let all = (0..4).map(|_| pair.connection.write(batch.clone()));
                if let Some(error) =
                    futures::future::join_all(all).await.into_iter().find_map(Result::err)
                {
                    break error;
                }
            }
        };
        let fencing = async {
            tokio::task::yield_now().await;
            if deregisters { regions[1].deregister().await } else { grant.revoke().await }.unwrap();
            regions[0].copy_in(0, &noise(7, half)).unwrap();
        };
        assert_eq!(tokio::join!(writing, fencing).0.kind(), ErrorKind::Revoked);
        assert_holds(&regions[0], &noise(7, half));
    }
}

async fn deregistering_one_region_fences_the_blocks_in_the_others(path: Path) {
    let pair = path.proxied_pair(MIB).await;
    let (other, mut blocks) =
        (filled(&pair.target, b"other"), Blocks::single(&pair.remote, 0, MIB));
    blocks.push(&other, 0, 5);
    let grant = pair.target.grant_blocks(blocks, Access::Write).unwrap();
    let first_byte = Batch::single(&pair.local, 0, &grant.descriptor(), 0, 1);
    pair.connection.write(first_byte).await.unwrap();
    let before = contents(&pair.remote);
    pair.proxy().allow(Flow::lanes(Flow::Up), 256 * KIB);
    let write = pair.connection.write(whole(&pair.local, &grant.descriptor()));
    pair.proxy().holding(KIB).await;
    // GPU memory gets a slice only once it has all of it.
    until(|| path.memory != Memory::Host || contents(&pair.remote) != before).await;
    other.deregister().await.unwrap();
    pair.remote.copy_in(0, &noise(3, MIB)).unwrap();
    pair.proxy().release();
    fails(write.await, ErrorKind::Revoked);
    assert_holds(&pair.remote, &noise(3, MIB));
}

async fn a_thousand_pages_travel_in_one_notification(path: Path) {
    let page = shrunk(16 * KIB, 4);
    let (pair, mut pages) = (path.pair(2048 * page).await, BlockTable::<Region>::new());
    (0..2048).for_each(|index| pages.push(&pair.remote, index * page, page).unwrap());
    let (request, mut blocks) = ((0..1024).map(|index| 2047 - 2 * index), Blocks::new());
    blocks.push_indexed(&pages, request.clone());
    let grant = pair.target.grant_blocks(blocks, Access::Write).unwrap();
    pair.listener.accept().await.unwrap().notify(grant.descriptor().to_bytes()).await.unwrap();

    let remote = Descriptor::from_bytes(&arrived(&pair.initiator).await).unwrap();
    pair.connection.write(Batch::single(&pair.local, 0, &remote, 0, remote.len())).await.unwrap();
    let (sent, mut expected) = (noise(1, 2048 * page), noise(2, 2048 * page));
    for (index, bytes) in request.zip(sent.chunks(page as usize)) {
        expected[index * page as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    assert_holds(&pair.remote, &expected);
}
