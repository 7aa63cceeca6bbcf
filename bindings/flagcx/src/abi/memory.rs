//! Regions, descriptors and IPC info.

use std::ffi::c_int;

use towline_bindings::{Overlap, invalid};

use super::boundary::{Out, guard, required, status};
use crate::desc::Desc;
use crate::handles::{CONNS, ENGINES, Handle};

type IpcInfo = [u8; 128];
const IPC_OFFSET: usize = 72;
const IPC_SIZE: usize = 80;

#[unsafe(export_name = "_Z18flagcxP2pEngineRegP15FlagcxP2pEnginemmRm")]
pub(super) unsafe extern "C" fn register(
    engine: Handle,
    address: u64,
    len: u64,
    id: Out<u64>,
) -> c_int {
    status("Reg", || {
        let (engine, id) = (ENGINES.get(engine)?, required("mrId", id)?);
        // SAFETY: the header asks that the memory stay until `MrDestroy` or `Destroy`.
        id.write(unsafe { engine.node.registry.lend(address, len, Overlap::OneForEachStart) }?);
        Ok(())
    })
}

#[unsafe(export_name = "_Z24flagcxP2pEngineMrDestroyP15FlagcxP2pEnginem")]
extern "C" fn deregister(engine: Handle, id: u64) {
    guard("MrDestroy", (), || {
        ENGINES.find(engine).inspect(|engine| engine.node.registry.remove(&[id]));
        Ok(())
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
    // Callers ignore the result, so a bad range must stay in it, and fail the transfer.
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
        // Only device memory has any.
        required("hasIpc", has_ipc)?.write(false);
        ENGINES.get(engine)?.node.registry.table().holding(address, 1)?;
        info.map(|info| info.write([0; _]));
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
    status("UpdateIpcInfo", || {
        let info = required("ipcBuf", info)?;
        let stored = u64::from_ne_bytes(std::array::from_fn(|index| info[IPC_OFFSET + index]));
        let offset = address.checked_sub(base).and_then(|distance| stored.checked_add(distance));
        let offset = offset
            .ok_or_else(|| invalid(format!("{address:#x} is not in the region at {base:#x}")))?;
        info[IPC_OFFSET..][..8].copy_from_slice(&offset.to_ne_bytes());
        info[IPC_SIZE..][..8].copy_from_slice(&size.to_ne_bytes());
        Ok(())
    })
}
