//! A lane's shared memory: a byte ring in each direction, and the state of each end's pull offers.
//!
//! The peer can write any of it at any time. So positions are checked on every use, and bytes are
//! copied out before anything looks at them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::method;
use crate::limits;
use crate::memory::{Pages, Scatter, racy_copy, sealed_file};
use crate::sync::{OfferSlot, RingPosition};

pub(super) const CAPACITY: usize = 1 << 20;
const FILE_BYTES: usize = 2 * (size_of::<SideHeader>() + CAPACITY);

/// The header that one end writes. The file holds the dialler's header, then the listener's, and then
/// their two rings.
#[repr(C, align(4096))]
struct SideHeader {
    /// How many bytes this end has put in its own ring.
    written: RingPosition,
    /// How many bytes this end has taken from the other's ring.
    taken: RingPosition,
    /// The address at which this end has mapped the file.
    address: AtomicU64,
    /// The `method` bits by which this end can pull.
    methods: AtomicU64,
    /// Not 0 once this end's lane has stopped.
    closed: AtomicU64,
    cookie: [AtomicU64; 2],
    /// What a GPU's driver knows this end's process by, or 0.
    importer_id: AtomicU64,
    _unused: [AtomicU64; 26],
    offers: [OfferSlot; limits::OPEN_PULL_OFFERS],
}

const _: () = assert!(size_of::<SideHeader>() == 4096 && offset_of!(SideHeader, offers) == 512);

pub(crate) struct Ring {
    _pages: Pages,
    base: *mut u8,
    ours: usize,
    /// Our own positions. The shared ones are only copies, since the peer could change those.
    written: AtomicU64,
    taken: AtomicU64,
    /// What `written` may reach, by the peer's position when we last read it.
    write_limit: AtomicU64,
    cookie: u128,
    /// The peer's pid in our namespace, or 0 if it has none there.
    pid: i32,
    /// The `method` bits that we allow with this peer, in both directions.
    allowed: u64,
    same_process: bool,
}

// SAFETY: `base` points into `_pages`, which belong to no thread.
unsafe impl Send for Ring {}
// SAFETY: it treats those pages as changed by others at any time.
unsafe impl Sync for Ring {}

/// The part of a ring that one call reads or writes. It may wrap round, and so has two pieces.
pub(super) struct RingWindow<'a> {
    pieces: [(*mut u8, usize); 2],
    used: usize,
    _ring: &'a Ring,
}

impl Ring {
    /// Makes the dialler's end, and gives the file to send to the listener.
    pub(super) fn create() -> io::Result<(Self, File)> {
        let file = sealed_file("towline-ring", FILE_BYTES as u64)?;
        Ok((Self::map(&file, 0)?, file))
    }

    /// Makes the listener's end from the dialler's file.
    pub(crate) fn accept(file: &File) -> io::Result<Self> {
        Self::map(file, 1)
    }

    fn map(file: &File, ours: usize) -> io::Result<Self> {
        let mut pages = Pages::of_file(file, FILE_BYTES, true)?.without_huge_pages();
        let (base, cookie) = (pages.start(), crate::id::random().map_err(io::Error::other)?);
        let (written, taken, pid, allowed, same_process) = Default::default();
        let ring = Self {
            _pages: pages,
            base,
            ours,
            written,
            taken,
            write_limit: 0.into(),
            cookie,
            pid,
            allowed,
            same_process,
        };
        ring.ours().address.store(base.expose_provenance() as u64, Ordering::Relaxed);
        for (slot, half) in ring.ours().cookie.iter().zip(cookie.to_ne_bytes().as_chunks().0) {
            slot.store(u64::from_ne_bytes(*half), Ordering::Relaxed);
        }
        Ok(ring)
    }

    /// Tests how we can pull from the peer, and records that in our header for the peer to read. `pid`
    /// and `is_our_user` come from the kernel, not from the peer. The error says why cross-memory attach does
    /// not work, and the ring is ready all the same.
    pub(super) fn meet(&mut self, pid: i32, is_our_user: bool, pulls: bool) -> io::Result<()> {
        (self.pid, self.same_process) = (pid, pid == std::process::id() as i32);
        // Never pull from another user's process. It could use our rights to read a third process.
        self.allowed = match (pulls && is_our_user, self.same_process) {
            (false, _) => 0,
            (true, true) => method::DIRECT,
            (true, false) => method::ATTACH | method::MAP | method::IPC,
        };
        let methods = self.allowed & if pid == 0 { method::IPC } else { u64::MAX };
        let tried = if methods & method::ATTACH == 0 {
            Ok(())
        } else {
            self.attach(&Scatter::default(), &[])
        };
        let failed = if tried.is_ok() { 0 } else { method::ATTACH };
        self.ours().methods.store(methods & !failed, Ordering::Relaxed);
        tried
    }

    pub(super) fn set_importer_id(&self, id: Option<&u32>) {
        id.inspect(|&&id| self.ours().importer_id.store(id.into(), Ordering::Relaxed));
    }

    pub(super) fn their_importer_id(&self) -> Option<u32> {
        self.theirs().importer_id.load(Ordering::Relaxed).try_into().ok().filter(|&id| id != 0)
    }

    fn side(&self, index: usize) -> &SideHeader {
        // SAFETY: the pages begin with two sides, which are aligned and hold only atomics.
        unsafe { &*self.base.cast::<SideHeader>().add(index) }
    }

    fn ours(&self) -> &SideHeader {
        self.side(self.ours)
    }

    fn theirs(&self) -> &SideHeader {
        self.side(1 - self.ours)
    }

    pub(crate) fn is_within_process(&self) -> bool {
        self.same_process
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid
    }

    /// Whether we may pull by `method`, and have not given it up.
    pub(super) fn can_pull(&self, method: u64) -> bool {
        self.allowed & self.ours().methods.load(Ordering::Relaxed) & method != 0
    }

    pub(super) fn give_up(&self, method: u64) {
        self.ours().methods.fetch_and(!method, Ordering::Relaxed);
    }

    pub(super) fn can_offer(&self, method: u64) -> bool {
        self.allowed & self.theirs().methods.load(Ordering::Relaxed) & method != 0
    }

    /// Copies from the peer's addresses, by cross-memory attach. The copy also reads our cookie through
    /// the peer's mapping, which proves that the pid still names a process that maps this very file.
    pub(super) fn attach(&self, to: &Scatter, from: &[libc::iovec]) -> io::Result<()> {
        let offset = self.ours * size_of::<SideHeader>() + offset_of!(SideHeader, cookie);
        let there = self.theirs().address.load(Ordering::Relaxed).wrapping_add(offset as u64);
        to.copy_from_process(self.pid, from, (there, self.cookie))
    }

    /// True only if the kernel says that the peer's process has no memory any more.
    pub(super) fn is_peer_dead(&self) -> bool {
        let has_gone = |error: io::Error| error.raw_os_error() == Some(libc::ESRCH);
        self.can_pull(method::ATTACH) && self.attach(&Scatter::default(), &[]).is_err_and(has_gone)
    }

    /// True only if /proc shows that a signal or a debugger has stopped the peer's process.
    pub(super) fn is_peer_stopped(&self) -> bool {
        let line = std::fs::read(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        // The state follows the program's name, which is in brackets and may hold anything.
        let after_name = line.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        matches!(after_name, [b' ', b'T' | b't', ..])
    }

    /// The slot of one of our offers. A tag's low byte is the slot's index.
    pub(super) fn our_offer(&self, tag: u64) -> &OfferSlot {
        &self.ours().offers[tag as usize % limits::OPEN_PULL_OFFERS]
    }

    pub(super) fn their_offer(&self, tag: u64) -> &OfferSlot {
        &self.theirs().offers[tag as usize % limits::OPEN_PULL_OFFERS]
    }

    /// Tells the peer that the lane has stopped. Call it before withdrawing the lane's offers.
    pub(super) fn close(&self) {
        self.ours().closed.store(1, Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    pub(super) fn has_peer_closed(&self) -> bool {
        std::sync::atomic::fence(Ordering::SeqCst);
        self.theirs().closed.load(Ordering::Relaxed) != 0
    }

    /// How many bytes we can read, or `None` if the peer's position is impossible.
    pub(super) fn readable(&self) -> Option<usize> {
        checked(self.theirs().written.read().wrapping_sub(self.taken.load(Ordering::Relaxed)))
    }

    /// How many bytes we can write, or `None` if the peer's position is impossible.
    pub(super) fn writable(&self) -> Option<usize> {
        checked(self.written.load(Ordering::Relaxed).wrapping_sub(self.theirs().taken.read()))
            .map(|used| CAPACITY - used)
    }

    /// As `writable`, but at most `most`. It reads the peer's position only when it must, since fetching
    /// that cache line delays both ends.
    pub(super) fn writable_up_to(&self, most: usize) -> Option<usize> {
        let written = self.written.load(Ordering::Relaxed);
        if written + most as u64 <= self.write_limit.load(Ordering::Relaxed) {
            return Some(most);
        }
        let room = self.writable()?;
        self.write_limit.store(written + room as u64, Ordering::Relaxed);
        Some(room.min(most))
    }

    /// How much the peer has written for us.
    pub(super) fn incoming(&self) -> &RingPosition {
        &self.theirs().written
    }

    /// Call it in place of a wake-up that `write` has asked for. It is true if the peer reads all that we
    /// have written within `limit`, and so needs none. The peer's request then stands for the next write.
    pub(super) fn is_read_within(&self, limit: Duration) -> bool {
        let began = Instant::now();
        while self.writable() != Some(CAPACITY) {
            if began.elapsed() > limit {
                return false;
            }
            std::hint::spin_loop();
        }
        self.ours().written.ask();
        true
    }

    pub(super) fn ask_for_room(&self) {
        self.theirs().taken.ask();
    }

    /// Lets `fill` put up to `len` bytes in our ring. Gives how many it did, and whether to wake the peer.
    pub(super) fn write(&self, len: usize, fill: impl FnOnce(&mut RingWindow)) -> (usize, bool) {
        self.through(self.ours, (&self.written, &self.ours().written), len, fill)
    }

    /// Lets `empty` take up to `len` bytes from the peer's ring. The result is as for `write`.
    pub(super) fn read(&self, len: usize, empty: impl FnOnce(&mut RingWindow)) -> (usize, bool) {
        self.through(1 - self.ours, (&self.taken, &self.ours().taken), len, empty)
    }

    fn through(
        &self,
        ring: usize,
        (position, shared): (&AtomicU64, &RingPosition),
        len: usize,
        copy: impl FnOnce(&mut RingWindow),
    ) -> (usize, bool) {
        let start = position.load(Ordering::Relaxed);
        assert!(len <= CAPACITY);
        let bytes = self.base.wrapping_add(2 * size_of::<SideHeader>() + ring * CAPACITY);
        let at = start as usize % CAPACITY;
        let first = len.min(CAPACITY - at);
        let pieces = [(bytes.wrapping_add(at), first), (bytes, len - first)];
        let mut window = RingWindow { pieces, used: 0, _ring: self };
        copy(&mut window);
        let end = start + window.used as u64;
        position.store(end, Ordering::Relaxed);
        (window.used, window.used > 0 && shared.advance(end))
    }
}

fn checked(used: u64) -> Option<usize> {
    (used <= CAPACITY as u64).then_some(used as usize)
}

impl RingWindow<'_> {
    /// Uses up at most `most` bytes, calling `visit` with each part's address, position and length.
    fn walk(&mut self, most: usize, mut visit: impl FnMut(*mut u8, usize, usize)) -> usize {
        let mut done = 0;
        for (start, left) in &mut self.pieces {
            let len = (most - done).min(*left);
            if len > 0 {
                visit(*start, done, len);
            }
            (*start, *left, done) = (start.wrapping_add(len), *left - len, done + len);
        }
        self.used += done;
        done
    }

    /// Gives how many of `bytes` fit.
    pub(super) fn put(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: the part lies in the ring, and `done + len` within `bytes`.
        self.walk(bytes.len(), |to, done, len| unsafe {
            racy_copy(bytes.as_ptr().add(done), to, len)
        })
    }

    pub(super) fn put_scatter(&mut self, scatter: &mut Scatter) {
        // SAFETY: the part lies in the ring.
        self.walk(scatter.remaining(), |to, _, len| unsafe { scatter.gather(to, len) });
    }

    /// Appends at most `most` bytes to `out`.
    pub(super) fn take(&mut self, out: &mut Vec<u8>, most: usize) {
        let to = out.spare_capacity_mut()[..most].as_mut_ptr().cast::<u8>();
        // SAFETY: the part lies in the ring, and `done + len` within the spare capacity, of which
        // the walk initialises as much as it says.
        unsafe {
            let len = self.walk(most, |from, done, len| racy_copy(from, to.add(done), len));
            out.set_len(out.len() + len);
        }
    }

    pub(super) fn take_scatter(&mut self, scatter: &mut Scatter) {
        // SAFETY: the part lies in the ring.
        self.walk(scatter.remaining(), |from, _, len| unsafe { scatter.spread(from, len) });
    }
}

#[test]
fn a_wake_up_is_spared_only_for_bytes_that_are_read_and_is_then_still_owed() {
    let (ours, file) = Ring::create().unwrap();
    let theirs = Ring::accept(&file).unwrap();
    let write = || ours.write(1, |window| _ = window.put(&[7]));
    theirs.incoming().ask();
    assert_eq!(write(), (1, true));
    assert!(!ours.is_read_within(Duration::ZERO));
    theirs.read(1, |window| window.take(&mut Vec::with_capacity(1), 1));
    assert!(ours.is_read_within(Duration::ZERO));
    assert_eq!(write(), (1, true));
}
