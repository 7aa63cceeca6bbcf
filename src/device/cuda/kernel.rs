//! Gathers and scatters small blocks with a kernel of our own, which the driver compiles from PTX.
//!
//! The driver's copies cost about half a microsecond each, so blocks of a few kilobytes leave most of PCIe
//! idle. One launch moves them all, straight between the device and pinned host memory.
//!
//! Every call here, and dropping a `CopyKernel`, needs its context to be current.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::driver::{CudaDriver, HOST_ALLOC_PORTABLE};
use crate::device::copy_list::{CopyList, CopySide};
use crate::device::vendor::{RawHandle, call, written};
use crate::error::{Error, ErrorKind, Result};

pub(super) const SOURCE: &str = concat!(include_str!("copy_blocks.ptx"), "\0");

/// From this mean length on, the driver's copies fill PCIe too, and leave the cores to the program.
const LARGE_BLOCK: usize = 64 << 10;
/// A launch costs about as much as this many copies.
const FEWEST_BLOCKS: usize = 8;
/// A warp moves one row of the table, so longer blocks are cut to keep many warps busy.
const ROW_BYTES: usize = 8 << 10;
const TABLE_ROWS: usize = 8192;
const WARPS_PER_BLOCK: u32 = 8;
/// Each warp has 512 bytes in flight, and PCIe 5 needs about 100 KB.
const MOST_BLOCKS: u32 = 64;

/// A source, a destination and a length.
type TableRow = [u64; 3];

/// Host memory that the device can address.
struct PinnedBytes {
    driver: Arc<CudaDriver>,
    start: u64,
}

impl PinnedBytes {
    fn new(driver: &Arc<CudaDriver>, len: usize) -> Result<Self> {
        // SAFETY: it writes only `start`.
        let start = written(|start| unsafe {
            call!(driver, cuMemHostAlloc(start, len, HOST_ALLOC_PORTABLE))
        })?;
        Ok(Self { driver: Arc::clone(driver), start })
    }

    fn as_ptr<T>(&self) -> *mut T {
        with_exposed_provenance_mut(self.start as usize)
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        // SAFETY: it is what `cuMemHostAlloc` gave, and no kernel is using it.
        unsafe { (self.driver.cuMemFreeHost)(self.start) };
    }
}

pub(super) struct CopyKernel {
    driver: Arc<CudaDriver>,
    module: RawHandle,
    function: RawHandle,
    /// The tables that no launch is using. Freeing pinned memory waits for the whole device, so they stay.
    spare: Mutex<Vec<PinnedBytes>>,
}

impl CopyKernel {
    /// Whether a kernel can reach the blocks, and would be the faster way.
    pub(super) fn suits(moves: &CopyList) -> bool {
        let count = moves.len.len();
        moves.sides.iter().all(|side| matches!(side, CopySide::Pinned | CopySide::Device))
            && count >= FEWEST_BLOCKS
            && moves.len.iter().sum::<usize>() < count * LARGE_BLOCK
    }

    /// Compiles the kernel, and tries it on a known pattern.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the current context.
    pub(super) unsafe fn load(driver: &Arc<CudaDriver>, stream: RawHandle) -> Result<Self> {
        // SAFETY: the texts end in a NUL, each call writes only its handle, and the caller vouches for the
        // stream.
        unsafe {
            let module = written(|to| call!(driver, cuModuleLoadData(to, SOURCE.as_ptr().cast())))?;
            let (function, spare) = Default::default();
            let mut kernel = Self { driver: Arc::clone(driver), module, function, spare };
            let name = c"copy_blocks".as_ptr();
            kernel.function = written(|to| call!(driver, cuModuleGetFunction(to, module, name)))?;
            kernel.try_pattern(stream).map(|()| kernel)
        }
    }

    /// Moves more rows than there are warps, with words of each width, and with gaps that must stay.
    ///
    /// # Safety
    ///
    /// As for `load`.
    unsafe fn try_pattern(&self, stream: RawHandle) -> Result<()> {
        const ROWS: usize = 600;
        const HALF: usize = 64 << 10;
        const _: () = assert!(2 * HALF <= TABLE_ROWS * size_of::<TableRow>());
        let (buffer, mut moves) = (self.new_table()?, CopyList::new([CopySide::Pinned; 2]));
        let mut expected: Vec<u8> = (0..HALF).map(|at| (at % 251 + 1) as u8).collect();
        expected.resize(2 * HALF, 0);
        let (start, mut at) = (buffer.as_ptr::<u8>(), 0usize);
        // SAFETY: the buffer has room for both halves.
        unsafe { start.copy_from(expected.as_ptr(), expected.len()) };
        for row in 0..ROWS {
            let width = [16, 4, 1][row % 3];
            at = (at + 1).next_multiple_of(width);
            let len = width * if row < 3 { 71 } else { 1 + row % 5 };
            let to = 2 * HALF - at - len;
            moves.push(start.wrapping_add(at), start.wrapping_add(to), len);
            expected.copy_within(at..at + len, to);
            at += len;
        }
        // SAFETY: every block lies in the buffer, which no kernel uses once `copy` has returned.
        let is_right = unsafe {
            self.copy(&moves, stream)?;
            std::slice::from_raw_parts(start, expected.len()) == expected
        };
        self.spare.lock().push(buffer);
        let wrong = || Error::new(ErrorKind::Io, "our kernel has copied a known pattern wrongly");
        is_right.then_some(()).ok_or_else(wrong)
    }

    fn new_table(&self) -> Result<PinnedBytes> {
        PinnedBytes::new(&self.driver, TABLE_ROWS * size_of::<TableRow>())
    }

    /// Makes the copies, and waits for them.
    ///
    /// # Safety
    ///
    /// The ranges must be valid, the list must `suit`, and `stream` must be live.
    pub(super) unsafe fn copy(&self, moves: &CopyList, stream: RawHandle) -> Result<()> {
        let spare = self.spare.lock().pop();
        let table = spare.map_or_else(|| self.new_table(), Ok)?;
        let mut rows = moves.iter().flat_map(|(from, to, len)| {
            let row = move |at| [from + at as u64, to + at as u64, ROW_BYTES.min(len - at) as u64];
            (0..len).step_by(ROW_BYTES).map(row)
        });
        let copied = loop {
            let mut count = 0;
            for row in rows.by_ref().take(TABLE_ROWS) {
                // SAFETY: the table has that many rows, and no kernel is using it.
                unsafe { table.as_ptr::<TableRow>().add(count).write(row) };
                count += 1;
            }
            if count == 0 {
                break Ok(());
            }
            // SAFETY: the caller vouches for the ranges in those rows, and for the stream.
            if let Err(error) = unsafe { self.run(&table, count, stream) } {
                break Err(error);
            }
        };
        self.spare.lock().push(table);
        copied
    }

    /// # Safety
    ///
    /// The first `rows` of the table must name valid ranges, and `stream` must be live.
    unsafe fn run(&self, table: &PinnedBytes, rows: usize, stream: RawHandle) -> Result<()> {
        let (mut table, mut count) = (table.start, rows as u64);
        let mut parameters: [*mut c_void; 2] = [(&raw mut table).cast(), (&raw mut count).cast()];
        let blocks = (rows as u32).div_ceil(WARPS_PER_BLOCK).min(MOST_BLOCKS);
        let (threads, parameters) = (32 * WARPS_PER_BLOCK, parameters.as_mut_ptr());
        // SAFETY: the parameters are those of the kernel, and the caller vouches for the rest.
        unsafe {
            let launch = self.driver.cuLaunchKernel;
            let code = launch(
                self.function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                parameters,
                null_mut(),
            );
            self.driver.check("cuLaunchKernel", code)?;
            call!(self.driver, cuStreamSynchronize(stream))
        }
    }
}

impl Drop for CopyKernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its kernel is not running.
        unsafe { (self.driver.cuModuleUnload)(self.module) };
    }
}
