//! No allocation per block, anywhere in either engine.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use towline::{Access, Batch, Config, Engine};

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[tokio::test]
async fn allocations_follow_slices_and_not_blocks() {
    let (blocks, len) = (65_536, 256);
    let [initiator, target] = [(); 2].map(|()| Engine::new(Config::default()).unwrap());
    let [local, remote] =
        [&initiator, &target].map(|engine| engine.alloc(2 * blocks * len).unwrap());
    let grant = remote.grant(.., Access::ReadWrite).unwrap();
    let peer =
        initiator.session(target.listen("127.0.0.1:0").await.unwrap().local_addr()).await.unwrap();
    for start in [towline::Connection::write, towline::Connection::read] {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        let mut batch = Batch::new();
        (0..blocks).for_each(|block| {
            batch.push(&local, 2 * block * len, &grant.descriptor(), 2 * block * len, len)
        });
        start(&peer, batch).await.unwrap();
        let allocations = ALLOCATIONS.load(Ordering::Relaxed) - before;
        assert!(allocations < blocks / 16, "{allocations} allocations for {blocks} blocks");
    }
}
