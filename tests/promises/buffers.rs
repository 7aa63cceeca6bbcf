//! Buffers that are registered without `unsafe`, and taken back.

use std::sync::Arc;

use towline::*;

use crate::support::*;

crate::scenarios![
    buffers_come_back_with_what_peers_wrote on Host,
    a_buffer_is_held_while_it_is_used_and_a_refused_one_comes_back on Once,
];

async fn buffers_come_back_with_what_peers_wrote(path: Path) {
    async fn check<B: AsMut<[u8]> + Send + 'static>(pair: &Pair, buffer: B) {
        let sink = pair.target.register(buffer).unwrap();
        let (grant, clone) = (sink.grant(.., Access::Write).unwrap(), Region::clone(&sink));
        let source = pair.initiator.register_read_only(bytes::Bytes::from(noise(3, 4096))).unwrap();
        let write = || pair.connection.write(whole(&source, &grant.descriptor()));
        write().await.unwrap();
        assert!(sink.into_inner().await.unwrap().as_mut() == noise(3, 4096));
        fails(write().await, ErrorKind::Revoked);
        assert!(clone.copy_in(0, b"late").is_err() && clone.copy_out(0, &mut [0]).is_err());
        let read = pair.connection.read(whole(&source, &pair.descriptor));
        fails(read.await, ErrorKind::AccessDenied);
    }
    let pair = path.pair(4096).await;
    check(&pair, vec![0; 4096]).await;
    check(&pair, [0; 4096]).await;
    check(&pair, bytes::BytesMut::zeroed(4096)).await;
    check(&pair, memmap2::MmapMut::map_anon(4096).unwrap()).await;
    assert!(pair.target.register(Vec::new()).unwrap().into_inner().await.unwrap().is_empty());
}

async fn a_buffer_is_held_while_it_is_used_and_a_refused_one_comes_back(path: Path) {
    let (engine, shared) = (path.engine(), Arc::<[u8]>::from(noise(1, KIB)));
    let grant = engine.register_read_only(Arc::clone(&shared)).unwrap().grant(.., Access::Read);
    assert_eq!(Arc::strong_count(&shared), 2);
    drop(grant.unwrap());
    until(|| Arc::strong_count(&shared) == 1).await;

    let file = tempfile::tempfile().unwrap();
    #[allow(unsafe_code)]
    // SAFETY: nothing reads it.
    let beyond_the_end = unsafe { memmap2::MmapOptions::new().len(4096).map(&file) }.unwrap();
    let refused = engine.register_read_only(beyond_the_end).unwrap_err();
    assert!(refused.to_string().contains("past the end") && refused.buffer.len() == 4096);

    let kept = engine.register(noise(2, KIB)).unwrap();
    engine.close();
    assert!(kept.into_inner().await.unwrap() == noise(2, KIB));
}
