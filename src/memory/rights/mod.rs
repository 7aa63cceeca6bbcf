//! Checks that lent memory is mapped with the rights that it needs, since a copy would crash otherwise.
//! It also finds out whether the pages belong to a file, and so may fault or stall later.
#![allow(unsafe_code)]

mod probe;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use super::pages::sealed_file;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
struct Mapping {
    start: u64,
    end: u64,
    readable: bool,
    writable: bool,
    /// The device of the mapped file, or 0 for anonymous memory.
    device: u64,
    /// Whether its name begins with one of `UNFAILING`.
    is_unfailing: bool,
}

/// The name prefixes of mapped files that never raise SIGBUS, because nobody can truncate them and no
/// file system's size limits them: shared anonymous memory, System V's, and our own sealed files. The pages
/// that a GPU's driver pins are of this kind too.
const UNFAILING: [&str; 4] = ["/dev/zero", "[anon_shmem:", "/SYSV", "/memfd:towline-region"];

/// A process with few mappings never has its pages probed.
const FREE_LINES: usize = 512;

fn is_unfailing(name: &[u8]) -> bool {
    UNFAILING
        .into_iter()
        .chain(crate::device::pinned_files())
        .any(|start| name.starts_with(start.as_bytes()))
}

#[derive(Default)]
pub(super) struct Checked {
    /// Some of the range maps a file that is not only in memory, so a page fault may wait for a disk.
    pub(super) may_stall: bool,
    /// Some of the range maps a file, so touching it may one day raise SIGBUS.
    pub(super) may_fault: bool,
}

/// This process's mappings, for checking ranges that the caller keeps mapped meanwhile. It remembers what it has
/// learnt, so that many ranges cost little more than one.
pub(crate) struct Mappings {
    /// `None` without `/proc`.
    maps: Option<BufReader<File>>,
    /// By their ends.
    known: BTreeMap<u64, Mapping>,
    memory_devices: OnceCell<Vec<u64>>,
}

impl Mappings {
    pub(crate) fn open() -> Self {
        let maps = File::open("/proc/self/maps").ok().map(BufReader::new);
        Self { maps, known: BTreeMap::new(), memory_devices: OnceCell::new() }
    }

    fn known_at(&self, address: u64) -> Option<Mapping> {
        let (_, next) = self.known.range(address + 1..).next()?;
        Some(*next).filter(|mapping| mapping.start <= address)
    }

    /// Finds out what is at `address`. False if that would take more than `lines` more lines of the list.
    fn learn(&mut self, address: u64, lines: usize) -> bool {
        let is_known = self.known_at(address).is_some();
        let Some(maps) = self.maps.as_mut().filter(|_| !is_known) else { return true };
        if let Ok(found) = mapping_at(maps.get_ref(), address) {
            self.known.extend(found.map(|mapping| (mapping.end, mapping)));
            return true;
        }
        // The list is in order, and is read only as far as it must be.
        let list = maps.split(b'\n').map_while(io::Result::ok).filter_map(|line| parse(&line));
        for (read, mapping) in (1..).zip(list) {
            self.known.insert(mapping.end, mapping);
            if mapping.end > address || read == lines {
                return mapping.end > address;
            }
        }
        true
    }

    /// Checks that the range is readable, and writable if `written`. Without `/proc` it cannot tell, so it
    /// accepts the range and assumes that every page may fault.
    pub(super) fn check(&mut self, start: u64, len: u64, written: bool) -> Result<Checked> {
        let (mut checked, mut next) = (Checked::default(), start);
        if self.maps.is_none() {
            return Ok(Checked { may_fault: len > 0, ..checked });
        }
        // A line of the list costs about as much as probing eight pages does.
        let lines = FREE_LINES + len as usize / (8 * rustix::param::page_size());
        if len > 0
            && !self.learn(start, lines)
            && let Some(probed) = probe::check(start..start + len, written)
        {
            return Ok(probed);
        }
        while next < start + len {
            self.learn(next, usize::MAX);
            let mapping = self
                .known_at(next)
                .ok_or_else(|| Error::invalid(format!("address {next:#x} is not mapped")))?;
            if !mapping.readable {
                return Err(Error::invalid(format!("the processor cannot read address {next:#x}")));
            } else if written && !mapping.writable {
                let message = format!("address {next:#x} is mapped read-only");
                return Err(Error::new(ErrorKind::AccessDenied, message));
            }
            next = mapping.end.min(start + len);
            if mapping.device == 0 {
                continue;
            }
            checked.may_stall |=
                !self.memory_devices.get_or_init(memory_devices).contains(&mapping.device);
            checked.may_fault |= !mapping.is_unfailing;
            if would_fault(next - 1) {
                let last = next - 1;
                return Err(Error::invalid(format!(
                    "address {last:#x} is past the end of its file"
                )));
            }
        }
        Ok(checked)
    }
}

/// The devices whose files are only in memory.
fn memory_devices() -> Vec<u64> {
    // Shared anonymous memory and memory files are all on one device.
    let known = [
        sealed_file("towline-trial", 0).and_then(|file| file.metadata()),
        std::fs::metadata("/dev/shm"),
    ];
    known.iter().flatten().map(MetadataExt::dev).collect()
}

/// Asks the kernel for the mapping at `address`. From Linux 6.11 this one call replaces reading the whole
/// list, which takes a millisecond in a large process.
fn mapping_at(maps: &File, address: u64) -> io::Result<Option<Mapping>> {
    const PROCMAP_QUERY: libc::Ioctl = 0xc068_6611_u32 as _;
    let (mut query, mut name) = ([0u64; 13], [0u8; libc::PATH_MAX as usize]);
    (query[0], query[2]) = (size_of_val(&query) as u64, address);
    // The buffer sizes for the name and for a build id share one word.
    let rooms = [name.len() as u32, 0].map(u32::to_ne_bytes);
    query[10] = u64::from_ne_bytes(crate::wire::field(rooms.as_flattened(), 0));
    query[11] = name.as_mut_ptr().expose_provenance() as u64;
    // SAFETY: `query` has the layout of `struct procmap_query`, and gives the size of `name`.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, query.as_mut_ptr()) } != 0 {
        let error = io::Error::last_os_error();
        return if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) };
    }
    let [_, _, _, start, end, flags, _, _, _, device, ..] = query;
    let bytes = device.to_ne_bytes();
    let [major, minor] = [0, 4].map(|at| u32::from_ne_bytes(crate::wire::field(&bytes, at)));
    let device = libc::makedev(major, minor);
    Ok(Some(Mapping {
        start,
        end,
        readable: flags & 1 != 0,
        writable: flags & 2 != 0,
        device,
        is_unfailing: is_unfailing(&name),
    }))
}

/// A line is like `7f10-7f30 rw-p 00000000 fe:00 1234    /path`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|&byte| byte == b' ').filter(|field| !field.is_empty());
    let mut field = || str::from_utf8(fields.next()?).ok();
    let (range, rights, _offset, device) = (field()?, field()?, field()?, field()?);
    let name = fields.nth(1).unwrap_or_default();
    let pair = |text: &str, between| {
        let (first, second) = text.split_once(between)?;
        u64::from_str_radix(first, 16).ok().zip(u64::from_str_radix(second, 16).ok())
    };
    let ((start, end), (major, minor)) = (pair(range, '-')?, pair(device, ':')?);
    let device = libc::makedev(major as u32, minor as u32);
    Some(Mapping {
        start,
        end,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        is_unfailing: is_unfailing(name),
        device,
    })
}

/// Whether reading `address` would raise SIGBUS. Before Linux 5.14 it cannot tell, and says no.
fn would_fault(address: u64) -> bool {
    let error = probe::populate(address..address + 1, false).err();
    error.is_some_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}
