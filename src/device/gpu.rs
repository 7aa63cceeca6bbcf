//! The public descriptions of a GPU and of a GPU allocation.

/// A GPU that this process can use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its CUDA ordinal, which depends on `CUDA_VISIBLE_DEVICES`.
    pub index: u32,
    /// Its model.
    pub name: String,
    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub pci_address: String,
}

/// What another process needs in order to open a GPU allocation itself. Transfers need none.
///
/// Whoever opens it can read and write the whole allocation, whatever is granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpcHandle {
    /// A `CUipcMemHandle`.
    pub bytes: [u8; 64],
    /// The address of the allocation in this process.
    pub base: u64,
    /// The length of the allocation.
    pub len: u64,
}
