//! The exported functions for regions, descriptors and IPC info.

use std::ffi::c_int;

use towline_bindings::{Overlap, Place};

use super::boundary::{Out, guard, required, status};
use crate::desc::Desc;
use crate::handles::{CONNS, ENGINES, Handle};
use crate::ipc::IpcInfo;

#[unsafe(export_name = "_Z18flagcxP2pEngineRegP15FlagcxP2pEnginemmRm")]
unsafe extern "C" fn register(engine: Handle, address: u64, len: u64, id: Out<u64>) -> c_int {
    // SAFETY: the header asks the caller for what `register_in` requires.
    unsafe { register_in(Place::Anywhere, engine, address, len, id) }
}

/// # Safety
///
/// The memory must stay until `MrDestroy` or `Destroy`.
pub(super) unsafe fn register_in(
    place: Place,
    engine: Handle,
    address: u64,
    len: u64,
    id: Out<u64>,
) -> c_int {
    status("Reg", || {
        let (engine, id) = (ENGINES.get(engine)?, required("mrId", id)?);
        // SAFETY: the caller's promise is the same.
        id.write(unsafe {
            engine.node.registry.lend(address, len, place, Overlap::OneForEachStart, true)
        }?);
        Ok(())
    })
}

#[unsafe(export_name = "_Z24flagcxP2pEngineMrDestroyP15FlagcxP2pEnginem")]
extern "C" fn deregister(engine: Handle, id: u64) {
    guard("MrDestroy", (), || {
        ENGINES.find(engine).map_or(Ok(()), |engine| engine.node.registry.remove(&[id]))
    });
}

#[unsafe(export_name = "_Z26flagcxP2pEnginePrepareDescP15FlagcxP2pEnginemPKvmPc")]
unsafe extern "C" fn prepare_desc(
    engine: Handle,
    id: u64,
    address: u64,
    len: u64,
    buffer: *mut Desc,
) -> c_int {
    status("PrepareDesc", || {
        let buffer = required("descBuf", std::ptr::NonNull::new(buffer))?;
        let grant = ENGINES.get(engine)?.node.registry.table().get(id)?.descriptor;
        let desc = Desc::new(&grant, address, len)?;
        // SAFETY: the header asks for 64 bytes there, which need not be aligned.
        unsafe { buffer.write_unaligned(desc) };
        Ok(())
    })
}

#[unsafe(export_name = "_Z25flagcxP2pEngineUpdateDescR17FlagcxP2pRdmaDescmj")]
extern "C" fn update_desc(desc: &mut Desc, address: u64, size: u32) -> c_int {
    // Callers ignore the result. So a bad range is stored as it is, and fails the transfer that uses it.
    (desc.address, desc.size) = (address, size);
    0
}

#[unsafe(export_name = "_Z23flagcxP2pEngineMakeDescP13FlagcxP2pConnmjP17FlagcxP2pRdmaDesc")]
extern "C" fn make_desc(conn: Handle, address: u64, size: u32, desc: Out<Desc>) -> c_int {
    status("MakeDesc", || {
        required("desc", desc)?.write(CONNS.get(conn)?.make_desc(address, size.into())?);
        Ok(())
    })
}

#[unsafe(export_name = "_Z25flagcxP2pEngineGetIpcInfoP15FlagcxP2pEnginemPcPb")]
extern "C" fn ipc_info(
    engine: Handle,
    address: u64,
    info: Out<IpcInfo>,
    has_ipc: Out<bool>,
) -> c_int {
    status("GetIpcInfo", || {
        let has_ipc = required("hasIpc", has_ipc)?.write(false);
        let engine = ENGINES.get(engine)?;
        let found = engine
            .node
            .registry
            .table()
            .holding(address, 1)
            .map(|(entry, _)| (entry.region.clone(), entry.descriptor));
        let (region, grant) = found?;
        // Host memory has no IPC handle, and neither has memory that its driver cannot export.
        let found =
            region.ipc_handle().map_or(IpcInfo::NONE, |handle| IpcInfo::new(handle, &grant));
        *has_ipc = found.names_memory();
        info.map(|info| info.write(found));
        Ok(())
    })
}

#[unsafe(export_name = "_Z28flagcxP2pEngineUpdateIpcInfoPcmmm")]
extern "C" fn update_ipc_info(
    info: Option<&mut IpcInfo>,
    address: u64,
    base: u64,
    size: u64,
) -> c_int {
    status("UpdateIpcInfo", || required("ipcBuf", info)?.narrow(address, base, size))
}
