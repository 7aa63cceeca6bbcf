//! The exported functions for engines, connections, notifications and settings.

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::sync::Arc;

use futures::executor::block_on;

use super::boundary::{Out, guard, required, set_last_error, status, string};
use super::cxx::{Vector, new_string};
use crate::engine::Engine;
use crate::handles::{CONNS, ENGINES, Handle};
use crate::notifs::{self, Message};
use crate::settings::{GlobalConfig, SETTINGS};

#[unsafe(export_name = "_Z21flagcxP2pEngineCreatev")]
pub(super) extern "C" fn create() -> Handle {
    guard("Create", 0, || Ok(ENGINES.add(Arc::new(Engine::create()?))))
}

#[unsafe(export_name = "_Z22flagcxP2pEngineDestroyP15FlagcxP2pEngine")]
pub(super) extern "C" fn destroy(engine: Handle) {
    guard("Destroy", (), || {
        // Remove the handle last, so that a concurrent `MrDestroy` still finds the engine and waits for
        // its fence.
        let destroyed = ENGINES.find(engine).map_or(Ok(()), |engine| engine.destroy());
        ENGINES.remove(engine);
        destroyed
    });
}

#[unsafe(export_name = "_Z25flagcxP2pEngineStopAcceptP15FlagcxP2pEngine")]
extern "C" fn stop_accept(engine: Handle) {
    guard("StopAccept", (), || {
        ENGINES.find(engine).inspect(|engine| engine.accept_queue.stop());
        Ok(())
    });
}

#[unsafe(export_name = "_Z22flagcxP2pEngineConnectP15FlagcxP2pEnginePKciib")]
unsafe extern "C" fn connect(
    engine: Handle,
    host: *const c_char,
    _gpu: c_int,
    port: c_int,
    _same_process: bool,
) -> Handle {
    // SAFETY: the header asks for a C string.
    guard("Connect", 0, || ENGINES.get(engine)?.connect(unsafe { string("ipAddr", host) }?, port))
}

#[unsafe(export_name = "_Z28flagcxP2pEngineStartListenerP13FlagcxP2pConn")]
extern "C" fn start_listener(conn: Handle) -> c_int {
    // There is nothing to start, since notifications arrive without a listener.
    status("StartListener", || CONNS.get(conn).map(drop))
}

#[unsafe(export_name = "_Z21flagcxP2pEngineAcceptP15FlagcxP2pEnginePcmPi")]
unsafe extern "C" fn accept(
    engine: Handle,
    ip_buffer: *mut u8,
    room: usize,
    gpu: Out<c_int>,
) -> Handle {
    guard("Accept", 0, || {
        let Some((conn, ip, its_gpu)) = ENGINES.get(engine)?.accept() else {
            // This is how an accepting thread ends, so it is not logged.
            set_last_error("Accept: the engine has stopped accepting");
            return Ok(0);
        };
        if !ip_buffer.is_null() && room > 0 {
            let len = ip.len().min(room - 1);
            // SAFETY: the header asks for `room` bytes there, and `len` is less.
            unsafe {
                ip_buffer.copy_from_nonoverlapping(ip.as_ptr(), len);
                ip_buffer.add(len).write(0);
            }
        }
        gpu.map(|gpu| gpu.write(its_gpu.into()));
        Ok(conn)
    })
}

#[unsafe(export_name = "_Z26flagcxP2pEngineConnDestroyP13FlagcxP2pConn")]
extern "C" fn destroy_connection(handle: Handle) {
    guard("ConnDestroy", (), || {
        if let Some(conn) = CONNS.find(handle).filter(|conn| !conn.is_cached) {
            block_on(conn.connection().close());
            CONNS.remove(handle);
        }
        Ok(())
    });
}

#[unsafe(export_name = "_Z26flagcxP2pEngineConnIsLocalP13FlagcxP2pConn")]
extern "C" fn is_local(conn: Handle) -> bool {
    guard("ConnIsLocal", false, || Ok(CONNS.get(conn)?.connection().is_local()))
}

#[unsafe(export_name = "_Z25flagcxP2pEngineGetRpcPortP15FlagcxP2pEngine")]
pub(super) extern "C" fn port(engine: Handle) -> c_int {
    guard("GetRpcPort", -1, || Ok(ENGINES.get(engine)?.listener.local_addr().port().into()))
}

#[unsafe(export_name = "_Z29flagcxP2pEngineStartRpcServerP15FlagcxP2pEngine")]
pub(super) extern "C" fn start_server(engine: Handle) -> c_int {
    status("StartRpcServer", || ENGINES.get(engine)?.accept_queue.open())
}

#[unsafe(export_name = "_Z22flagcxP2pEngineGetConnP15FlagcxP2pEnginePKc")]
pub(super) unsafe extern "C" fn session(engine: Handle, address: *const c_char) -> Handle {
    // SAFETY: the header asks for a C string.
    guard("GetConn", 0, || ENGINES.get(engine)?.session(unsafe { string("session", address) }?))
}

#[unsafe(export_name = "_Z26flagcxP2pEngineGetMetadataP15FlagcxP2pEnginePPc")]
extern "C" fn metadata(engine: Handle, text: Out<*mut c_char>) -> c_int {
    status("GetMetadata", || {
        required("metadataStr", text)?.write(new_string(&ENGINES.get(engine)?.metadata()?)?);
        Ok(())
    })
}

#[unsafe(export_name = "_Z24flagcxP2pEngineGetNotifsv")]
extern "C" fn notifications() -> Vector<Message> {
    guard("GetNotifs", Vector::EMPTY, || Vector::new(&notifs::take_all()))
}

#[unsafe(export_name = "_Z24flagcxP2pEngineSendNotifP13FlagcxP2pConnP18FlagcxP2pNotifyMsg")]
extern "C" fn notify(conn: Handle, message: Option<&Message>) -> c_int {
    guard("SendNotif", -1, || {
        CONNS.get(conn)?.notify(required("notifyMsg", message)?)?;
        Ok(size_of::<Message>() as c_int)
    })
}

#[unsafe(export_name = "_Z21flagcxP2pGlobalConfigv")]
extern "C" fn global_config() -> Option<&'static GlobalConfig> {
    guard("GlobalConfig", None, || Ok(Some(&SETTINGS.global)))
}

#[unsafe(export_name = "_Z25flagcxP2pDumpGlobalConfigv")]
extern "C" fn dump_global_config() {
    guard("DumpGlobalConfig", (), || {
        let _ = std::io::stderr().write_all(SETTINGS.describe()?.as_bytes());
        Ok(())
    });
}
