use crate::Result;
use crate::memory::device;

/// A GPU that this process can use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its CUDA ordinal, which depends on `CUDA_VISIBLE_DEVICES`.
    pub index: u32,
    /// Its model.
    pub name: String,
    /// As sysfs spells it, such as `0000:3b:00.0`.
    pub pci_address: String,
}

impl Gpu {
    /// Loads and starts the driver, and lists its GPUs. The error says what is missing.
    pub fn list() -> Result<Vec<Self>> {
        device::load()?.list()
    }

    /// The index of the GPU that the calling thread works on, if any. It starts no driver.
    pub fn current() -> Option<u32> {
        device::already_loaded()?.current()
    }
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
