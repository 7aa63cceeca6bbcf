//! Tests copies through a fake GPU vendor. Its addresses are not canonical, so the test crashes if the
//! processor follows one.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix_futex_sync::Mutex;

use super::allocator::Allocator;
use super::backing::Memory;
use super::staging::Staging;
use crate::device::{CopyList, Devices, Gpu, GpuContext, GpuVendor, MemoryKind, RawHandle, Vendor};
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::memory::Scatter;

const FIRST_ADDRESS: u64 = 0x4000_0000_0000_0000;
const SIZE: u64 = 1 << 20;

struct Opaque {
    bytes: Mutex<Vec<u8>>,
    /// The number of copies in each call.
    calls: Mutex<Vec<usize>>,
    is_broken: AtomicBool,
}

fn unsupported<T>() -> Result<T> {
    Err(Error::unsupported("this device cannot"))
}

impl Vendor for Opaque {
    fn list(&self) -> Result<Vec<Gpu>> {
        Ok(vec![Gpu {
            index: 3,
            vendor: GpuVendor::Cuda,
            name: "opaque".into(),
            pci_address: String::new(),
        }])
    }

    fn current(&self) -> Option<u32> {
        None
    }

    fn locate(&self, address: u64) -> Option<u32> {
        (FIRST_ADDRESS..FIRST_ADDRESS + SIZE).contains(&address).then_some(3)
    }

    fn open(self: Arc<Self>, _: u32) -> Result<Box<dyn GpuContext>> {
        Ok(Box::new(self))
    }
}

impl GpuContext for Arc<Opaque> {
    fn within(&self, calls: &mut dyn FnMut()) -> Result<()> {
        calls();
        Ok(())
    }

    /// Its memory is two allocations.
    fn allocation_around(&self, address: u64) -> Result<Range<u64>> {
        let start = address - address % (SIZE / 2);
        Ok(start..start + SIZE / 2)
    }

    fn allocate(&self, _: MemoryKind, len: usize) -> Result<u64> {
        // SAFETY: it takes a number.
        Ok(unsafe { libc::malloc(len) }.expose_provenance() as u64)
    }

    unsafe fn free(&self, _: MemoryKind, start: u64) -> Result<()> {
        // SAFETY: it is what `malloc` gave.
        unsafe { libc::free(std::ptr::with_exposed_provenance_mut(start as usize)) };
        Ok(())
    }

    fn create_stream(&self) -> Result<RawHandle> {
        Ok(RawHandle::default())
    }

    unsafe fn destroy_stream(&self, _: RawHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronise(&self, _: RawHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn start_zeroing(&self, _: u64, _: usize, _: RawHandle) -> Result<()> {
        unsupported()
    }

    unsafe fn start_copies(
        &self,
        CopyList { from, to, len, .. }: &CopyList,
        _: RawHandle,
    ) -> Result<()> {
        if self.is_broken.load(Ordering::Relaxed) {
            return unsupported();
        }
        self.calls.lock().push(len.len());
        let mut bytes = self.bytes.lock();
        let mut real = |address: u64| match address.checked_sub(FIRST_ADDRESS) {
            Some(offset) => bytes.as_mut_ptr().wrapping_add(offset as usize),
            None => std::ptr::with_exposed_provenance_mut(address as usize),
        };
        // Copy in reverse, since no order is promised.
        for at in (0..len.len()).rev() {
            // SAFETY: the caller vouches for the ranges.
            unsafe { std::ptr::copy(real(from[at]), real(to[at]), len[at]) };
        }
        Ok(())
    }

    fn create_event(&self) -> Result<RawHandle> {
        unsupported()
    }

    unsafe fn destroy_event(&self, _: RawHandle) -> Result<()> {
        unsupported()
    }

    unsafe fn record(&self, _: RawHandle, _: RawHandle) -> Result<()> {
        unsupported()
    }

    unsafe fn is_reached(&self, _: RawHandle) -> Result<bool> {
        unsupported()
    }

    fn export(&self, _: Range<u64>) -> Result<[u8; 64]> {
        Ok([7; 64])
    }

    fn import(&self, _: &[u8; 64]) -> Result<u64> {
        unsupported()
    }

    unsafe fn end_import(&self, _: &[u8; 64], _: u64) -> Result<()> {
        unsupported()
    }
}

thread_local! {
    static OPAQUE: Arc<Opaque> = Arc::new(Opaque {
        bytes: Mutex::new(vec![0; SIZE as usize]),
        calls: Mutex::default(),
        is_broken: false.into(),
    });
}

struct Bench {
    device: Arc<Opaque>,
    devices: Devices,
    allocator: Arc<Allocator>,
}

impl Bench {
    /// The fake vendor is listed after one whose driver is missing, which must be skipped.
    fn new() -> Self {
        let devices = Devices::of(vec![|_| unsupported(), |_| Ok(OPAQUE.with(Arc::clone))]);
        Self { device: OPAQUE.with(Arc::clone), devices, allocator: Allocator::new(EngineId(1)) }
    }

    fn lend(&self, offset: u64, len: u64) -> Result<Arc<Memory>> {
        let start = std::ptr::without_provenance_mut((FIRST_ADDRESS + offset) as usize);
        // SAFETY: the fake device's memory lives as long as this thread.
        unsafe {
            Memory::lent(
                &self.allocator,
                Some(&self.devices),
                &mut super::Mappings::open(),
                (start, len),
                true,
                Box::new(()),
            )
        }
        .map(Arc::new)
    }
}

#[test]
fn a_range_is_recognised_across_allocations_but_exported_only_within_one() {
    let bench = Bench::new();
    let whole = bench.lend(0, SIZE).unwrap();
    assert_eq!(whole.device().unwrap().gpu.index, 3);
    assert_eq!(whole.export().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(bench.lend(SIZE - 10, 10).unwrap().export().unwrap().base, FIRST_ADDRESS + SIZE / 2);
    assert!(bench.lend(1, SIZE).err().unwrap().to_string().contains("past the memory of GPU 3"));
    assert!(bench.devices.open(0).err().unwrap().to_string().contains("no GPU 0"));
}

#[test]
fn blocks_on_the_host_and_the_device_move_in_one_batch_for_each_direction() {
    let (bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(1));
    let host = Arc::new(Memory::allocate(&bench.allocator, SIZE).unwrap());
    let memories = [host, bench.lend(0, SIZE).unwrap()];
    // Disjoint blocks of `len` bytes in all, in one half of each memory.
    let blocks = |mut at: u64, mut len: u64, random: &mut fastrand::Rng| {
        let mut scatter = Scatter::default();
        while len > 0 {
            let block = random.u64(1..=len.min(300));
            scatter.extend(&memories[random.usize(..2)], std::iter::once((at, block)));
            (at, len) = (at + block + random.u64(..2), len - block);
        }
        assert!(scatter.enter());
        scatter
    };
    for _ in 0..50 {
        let mut sent = vec![0; random.usize(10_000..100_000)];
        random.fill(&mut sent);
        memories[0].copy_in(0, &sent).unwrap();
        let first = blocks(SIZE / 4, sent.len() as u64, &mut random);
        let second = blocks(SIZE / 2, sent.len() as u64, &mut random);
        first.copy_from(&Scatter::of_buffer(&memories[0], sent.len(), Arc::new(()))).unwrap();
        second.copy_from(&first).unwrap();
        let mut arrived = Vec::new();
        second.copy_out_blocking(&mut arrived).unwrap();
        assert!(arrived == sent);
        let calls = std::mem::take(&mut *bench.device.calls.lock());
        assert!(calls.len() == 1 + 3 + 1 && calls.iter().all(|&copies| copies > 5), "{calls:?}");
    }
    bench.device.is_broken.store(true, Ordering::Relaxed);
    assert!(memories[1].copy_in(0, b"x").is_err());
}

#[test]
fn pinned_buffers_are_reused_and_limited_but_never_waited_for() {
    let bench = Bench::new();
    let device = bench.devices.open(3).unwrap();
    let staging = Staging::new(&bench.allocator);
    let take =
        |_| staging.spare_pinned(&device).unwrap_or_else(|| staging.new_pinned(&device).unwrap());
    let first = take(0).memory.base();
    let held: Vec<_> = (0..limits::PINNED_BUFFERS + 5).map(take).collect();
    let bases: std::collections::HashSet<_> =
        held.iter().map(|buffer| buffer.memory.base()).collect();
    assert_eq!((held[0].memory.base(), bases.len()), (first, held.len()));
    drop(held);
    let spare: Vec<_> = std::iter::from_fn(|| staging.spare_pinned(&device)).collect();
    assert_eq!(spare.len(), limits::PINNED_BUFFERS);
}
