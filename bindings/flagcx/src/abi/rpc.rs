//! The functions with C linkage, which vLLM and SGLang call through ctypes.

use std::ffi::{c_char, c_int};

use towline_bindings::{Place, invalid};

use super::boundary::{Out, required, status};
use super::{connections, memory};
use crate::handles::{CONNS, Handle};

#[unsafe(export_name = "flagcxP2pRpcEngineCreate")]
extern "C" fn create() -> Handle {
    connections::create()
}

#[unsafe(export_name = "flagcxP2pRpcEngineDestroy")]
extern "C" fn destroy(engine: Handle) {
    connections::destroy(engine);
}

#[unsafe(export_name = "flagcxP2pRpcGetPort")]
extern "C" fn port(engine: Handle) -> c_int {
    connections::port(engine)
}

#[unsafe(export_name = "flagcxP2pRpcStartServer")]
extern "C" fn start_server(engine: Handle) -> c_int {
    connections::start_server(engine)
}

#[unsafe(export_name = "flagcxP2pRpcRegister")]
unsafe extern "C" fn register(engine: Handle, address: u64, len: u64, id: Out<u64>) -> c_int {
    // SAFETY: the header asks the caller for what `register_in` requires.
    unsafe { memory::register_in(Place::Anywhere, engine, address, len, id) }
}

#[unsafe(export_name = "flagcxP2pRpcRegisterHost")]
unsafe extern "C" fn register_host(engine: Handle, address: u64, len: u64, id: Out<u64>) -> c_int {
    // SAFETY: the header asks the caller for what `register_in` requires.
    unsafe { memory::register_in(Place::Host, engine, address, len, id) }
}

#[unsafe(export_name = "flagcxP2pRpcGetConn")]
unsafe extern "C" fn session(engine: Handle, address: *const c_char) -> Handle {
    // SAFETY: the header asks for a C string here, as it does for `GetConn`.
    unsafe { connections::session(engine, address) }
}

#[unsafe(export_name = "flagcxP2pRpcBatchWriteSync")]
unsafe extern "C" fn write_batch(
    conn: Handle,
    count: c_int,
    local: *const u64,
    remote: *const u64,
    sizes: *const u64,
) -> c_int {
    status("RpcBatchWriteSync", || {
        let conn = CONNS.get(conn)?;
        let count = usize::try_from(count).map_err(|_| invalid(format!("count is {count}")))?;
        if count == 0 {
            return Ok(());
        }
        let list = |name, start: *const u64| {
            // SAFETY: it is not NULL, and the header asks for `count` numbers there.
            required(
                name,
                (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, count) }),
            )
        };
        conn.write_by_address(list("srcVa", local)?, list("dstVa", remote)?, list("sizes", sizes)?)
    })
}
