//! Stubs for the symbols without which FlagCX's Python wrapper does not load. Most only report that they
//! are not supported.

use std::ffi::{CStr, c_char, c_int};

use super::boundary::{Out, set_last_error};

// `flagcxResult_t`
const SUCCESS: c_int = 0;
const INVALID_ARGUMENT: c_int = 4;
const NOT_SUPPORTED: c_int = 9;

const REFUSAL: &CStr =
    c"not supported: this libflagcx.so is Towline, which does point-to-point only";

/// Fails any call. A C caller cleans up its own arguments, so this can stand for a function with any.
extern "C" fn refuse() -> c_int {
    set_last_error(&REFUSAL.to_string_lossy());
    NOT_SUPPORTED
}

macro_rules! refused {
    ($($name:ident)+) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("flagcx", stringify!($name)))]
            extern "C" fn refused() -> c_int {
                refuse()
            }
        };
    )+};
}

refused! {
    GetUniqueId CommInitRank CommDestroy CommRegister CommWindowRegister CommWindowDeregister
    AllReduce Reduce AllGather ReduceScatter Broadcast Send Recv GroupStart GroupEnd
    OneSideRegister OneSideSignalRegister OneSideStagingRegister OneSideStagingDeregister
    Get Put BatchPut PutSignal Signal WaitSignal ReadCounter WaitCounter MemAlloc MemFree
    DevCommCreate DevCommDestroy DevCommGetDevicePtr DevCommFreeDevicePtr
    DevMemCreate DevMemDestroy DevMemGetDevicePtr DevMemFreeDevicePtr
}

/// Stands in for FlagCX's table of device functions, which is shorter than this.
type DeviceHandle = [extern "C" fn() -> c_int; 128];

#[unsafe(export_name = "flagcxDeviceHandleInit")]
extern "C" fn make_device_handle(handle: Out<&'static DeviceHandle>) -> c_int {
    static HANDLE: DeviceHandle = [refuse; _];
    handle.map(|handle| handle.write(&HANDLE)).map_or(INVALID_ARGUMENT, |_| SUCCESS)
}

#[unsafe(export_name = "flagcxDeviceHandleFree")]
extern "C" fn free_device_handle(_handle: usize) -> c_int {
    SUCCESS
}

/// Towline's version, with two decimal digits for each part.
#[unsafe(export_name = "flagcxGetVersion")]
extern "C" fn version(version: Out<c_int>) -> c_int {
    let parts = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ];
    let number = parts.iter().fold(0, |number, part| number * 100 + part.parse().unwrap_or(0));
    version.map(|version| version.write(number)).map_or(INVALID_ARGUMENT, |_| SUCCESS)
}

#[unsafe(export_name = "flagcxGetErrorString")]
extern "C" fn error_string(code: c_int) -> *const c_char {
    let text = match code {
        SUCCESS => c"no error",
        INVALID_ARGUMENT => c"invalid argument",
        NOT_SUPPORTED => REFUSAL,
        _ => c"the call failed; towlineLastError() says why",
    };
    text.as_ptr()
}
