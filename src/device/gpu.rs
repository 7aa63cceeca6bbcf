//! The public descriptions of a GPU and of a GPU allocation.

/// A GPU that this process can use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// Its driver's number for it, which depends on variables such as `CUDA_VISIBLE_DEVICES`.
    pub index: u32,
    /// Whose driver it has.
    pub vendor: GpuVendor,
    /// Its model.
    pub name: String,
    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`. It is empty if the driver does not say.
    pub pci_address: String,
}

/// A kind of GPU, named after its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuVendor {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Rocm,
    /// Huawei's, whose devices are also called NPUs.
    Ascend,
}

/// What another process needs in order to open a GPU allocation itself. Transfers need none.
///
/// Whoever opens it can read and write the whole allocation, whatever is granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IpcHandle {
    /// A `CUipcMemHandle`, a `hipIpcMemHandle_t`, or Ascend's key.
    pub bytes: [u8; 64],
    /// The address of the allocation in this process.
    pub base: u64,
    /// The length of the allocation.
    pub len: u64,
}
