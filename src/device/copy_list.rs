//! The copies that one call to a device makes.

/// Where all of a list's sources are, or all of its destinations.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CopySide {
    Host,
    /// Host memory from `OpenDevice::allocate_pinned`.
    Pinned,
    /// On the device that copies, or imported by it.
    Device,
    OtherDevice,
}

impl CopySide {
    pub(super) fn is_on_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }
}

/// Three lists of equal length, as drivers take them.
pub(crate) struct CopyList {
    /// The sources' side, and the destinations'.
    pub(crate) sides: [CopySide; 2],
    pub(crate) from: Vec<u64>,
    pub(crate) to: Vec<u64>,
    pub(crate) len: Vec<usize>,
}

impl CopyList {
    pub(crate) fn new(sides: [CopySide; 2]) -> Self {
        Self { sides, from: Vec::new(), to: Vec::new(), len: Vec::new() }
    }

    pub(crate) fn push(&mut self, from: *const u8, to: *mut u8, len: usize) {
        self.from.push(from.expose_provenance() as u64);
        self.to.push(to.expose_provenance() as u64);
        self.len.push(len);
    }

    /// Each source, destination and length.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, u64, usize)> {
        (0..self.len.len()).map(|at| (self.from[at], self.to[at], self.len[at]))
    }
}
