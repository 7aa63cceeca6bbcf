//! Our declarations, against AMD's own headers and library.

use std::mem::offset_of;

use super::Vendor;
use super::driver::*;
use crate::library::headers::HeaderCheck;

#[test]
#[ignore = "needs HIP's headers: scripts/test-declarations"]
fn declarations_agree_with_the_header() {
    let mut check = HeaderCheck::new(
        "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n#include <hsa/hsa_ext_amd.h>",
    );
    check.declare::<HipIpcHandle>();
    check.declare::<HipPointerFacts>();
    for (name, signature) in HipDriver::signatures() {
        match name {
            // The newest header that is packaged is ROCm 6's.
            "hipMemcpyBatchAsync" => {}
            // These have templates of the same name.
            "hipMalloc" => check.function("(hipError_t(*)(void **, size_t)) hipMalloc", signature),
            "hipHostMalloc" => check
                .function("(hipError_t(*)(void **, size_t, unsigned)) hipHostMalloc", signature),
            _ => check.function(&format!("&{name}"), signature),
        }
    }
    check.equal("sizeof(hipPointerAttribute_t)", size_of::<HipPointerFacts>());
    check.equal("offsetof(hipPointerAttribute_t, type)", offset_of!(HipPointerFacts, kind));
    check.equal("offsetof(hipPointerAttribute_t, device)", offset_of!(HipPointerFacts, device));
    check.equal("hipSuccess", SUCCESS);
    check.equal("HSA_STATUS_SUCCESS", SUCCESS);
    check.equal("hipErrorOutOfMemory", OUT_OF_MEMORY);
    check.equal("hipErrorNotReady", NOT_READY);
    check.equal("hipErrorNotSupported", NOT_SUPPORTED);
    check.equal("hipMemoryTypeDevice", MEMORY_TYPE_DEVICE);
    check.equal("hipMemoryTypeManaged", MEMORY_TYPE_MANAGED);
    check.equal("hipMemcpyDefault", COPY_BY_ADDRESS);
    check.equal("hipStreamCaptureModeRelaxed", CAPTURE_MODE_RELAXED);
    check.equal("hipHostMallocPortable", HOST_ALLOC_PORTABLE);
    check.equal("hipStreamNonBlocking", STREAM_NON_BLOCKING);
    check.equal("hipEventDisableTiming", EVENT_DISABLE_TIMING);
    check.equal("hipIpcMemLazyEnablePeerAccess", LAZY_ENABLE_PEER_ACCESS);
    check.compile();
}

#[test]
#[ignore = "needs AMD's library and no GPU: scripts/test-declarations"]
fn declarations_load_from_the_library_and_asking_does_not_start_it() {
    let driver = HipDriver::open(false).unwrap();
    assert!(driver.hsa_amd_portable_export_dmabuf.is_some());
    assert_eq!((driver.locate(4096), driver.current(), driver.is_started()), (None, None, false));
    let error = driver.list().unwrap_err();
    assert!(error.message().starts_with("hipGetDeviceCount failed with hipError"), "{error}");
}
