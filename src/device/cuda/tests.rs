//! Our declarations and our kernel, against NVIDIA's own header, stub and assembler.

use std::mem::offset_of;
use std::process::Command;

use super::driver::*;
use super::{Vendor, kernel};
use crate::library::headers::HeaderCheck;

#[test]
#[ignore = "needs cuda.h: scripts/test-declarations"]
fn declarations_agree_with_the_header() {
    // With this, the header also declares the versions of a function that its newest has replaced.
    let mut check = HeaderCheck::new("#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>");
    check.declare::<IpcMemHandle>();
    check.declare::<CopyAttributes>();
    for (name, signature) in CudaDriver::signatures() {
        check.function(&format!("&{name}"), signature);
    }
    check.equal("sizeof(CUmemcpyAttributes)", size_of::<CopyAttributes>());
    check.equal(
        "offsetof(CUmemcpyAttributes, srcAccessOrder)",
        offset_of!(CopyAttributes, source_order),
    );
    check.equal("offsetof(CUmemcpyAttributes, flags)", offset_of!(CopyAttributes, flags));
    check.equal("CUDA_SUCCESS", SUCCESS);
    check.equal("CUDA_ERROR_OUT_OF_MEMORY", OUT_OF_MEMORY);
    check.equal("CUDA_ERROR_NOT_READY", NOT_READY);
    check.equal("CUDA_ERROR_NOT_SUPPORTED", NOT_SUPPORTED);
    check.equal("CU_POINTER_ATTRIBUTE_MEMORY_TYPE", ATTRIBUTE_MEMORY_TYPE);
    check.equal("CU_POINTER_ATTRIBUTE_SYNC_MEMOPS", ATTRIBUTE_SYNC_MEMOPS);
    check.equal("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", ATTRIBUTE_DEVICE_ORDINAL);
    check.equal("CU_MEMORYTYPE_DEVICE", MEMORY_TYPE_DEVICE);
    check.equal("CU_STREAM_CAPTURE_MODE_RELAXED", CAPTURE_MODE_RELAXED);
    check.equal("CU_MEMHOSTALLOC_PORTABLE", HOST_ALLOC_PORTABLE);
    check.equal("CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", DMA_BUF_FD);
    check.equal("CU_STREAM_NON_BLOCKING", STREAM_NON_BLOCKING);
    check.equal("CU_EVENT_DISABLE_TIMING", EVENT_DISABLE_TIMING);
    check.equal("CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS", LAZY_ENABLE_PEER_ACCESS);
    check.equal("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", SOURCE_IN_STREAM_ORDER);
    check.equal("CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE", OVERLAP_WITH_COMPUTE);
    check.compile();
}

#[test]
#[ignore = "needs NVIDIA's stub: scripts/test-declarations"]
fn declarations_load_from_the_stub_which_has_no_gpu() {
    let driver = CudaDriver::open(false).unwrap();
    assert!(driver.cuMemcpyBatchAsync.is_some() && driver.cuMemGetHandleForAddressRange.is_some());
    assert_eq!((driver.locate(4096), driver.current()), (None, None));
    let error = driver.list().unwrap_err();
    assert!(error.message().starts_with("cuInit failed with"), "{error}");
}

#[test]
#[ignore = "needs ptxas: scripts/test-declarations"]
fn declarations_of_the_kernel_assemble() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.ptx"), kernel::SOURCE.trim_end_matches('\0'))
        .unwrap();
    // From the T4 to the B200.
    for gpu in ["sm_75", "sm_80", "sm_90", "sm_100"] {
        let mut assembler = Command::new("ptxas");
        assembler.args(["--warning-as-error", "--warn-on-spills", "-arch", gpu, "kernel.ptx"]);
        assert!(assembler.current_dir(&folder).status().unwrap().success(), "{gpu}");
    }
}
