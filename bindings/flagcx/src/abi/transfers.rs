//! The exported functions for reads, writes and messages.

use std::ffi::c_int;

use towline::Result;
use towline_bindings::{Direction, Status, in_block, invalid};

use super::boundary::{Out, guard, required, set_last_error, status};
use super::cxx::Vector;
use crate::conn::{Conn, Local, unknown_transfer};
use crate::desc::Desc;
use crate::handles::{CONNS, Handle};
use crate::ipc::IpcInfo;

/// Ids, addresses or sizes.
type Numbers<'a> = &'a Vector<u64>;

fn by_address(address: u64, len: u64) -> Local {
    Local { region: None, address, len }
}

fn locals<'a>(
    [ids, addresses, sizes]: [Numbers<'a>; 3],
    count: usize,
) -> Result<impl ExactSizeIterator<Item = Local> + 'a> {
    let (ids, addresses, sizes) = (
        ids.first("mrIds", count)?,
        addresses.first("the vector of addresses", count)?,
        sizes.first("sizeVec", count)?,
    );
    let blocks = ids.iter().zip(addresses).zip(sizes);
    Ok(blocks.map(|((&id, &address), &len)| Local { region: Some(id), address, len }))
}

fn at_least_one(count: c_int) -> Result<usize> {
    let valid = usize::try_from(count).ok().filter(|&count| count > 0);
    valid.ok_or_else(|| invalid(format!("numIovs is {count}, but must be at least 1")))
}

fn started(
    function: &str,
    conn: Handle,
    id: Out<u64>,
    start: impl FnOnce(&Conn) -> Result<u64>,
) -> c_int {
    status(function, || {
        let (conn, id) = (CONNS.get(conn)?, required("transferId", id)?);
        id.write(start(&conn)?);
        Ok(())
    })
}

fn start_vector(
    conn: &Conn,
    direction: Direction,
    lists: [Numbers; 3],
    descs: &Vector<Desc>,
    ipc: &Vector<Option<&IpcInfo>>,
    count: c_int,
) -> Result<u64> {
    let count = at_least_one(count)?;
    if ipc.len() == 0 {
        return conn.start(direction, locals(lists, count)?.zip(descs.first("descs", count)?));
    }
    let (given, infos) = (descs.first("descs", descs.len())?, ipc.first("ipcBufs", ipc.len())?);
    let find = |(index, (local, info)): (usize, (Local, &Option<&IpcInfo>))| match info {
        Some(info) if info.names_memory() => {
            conn.desc_of(info, local.len, given.get(index)).map_err(|error| in_block(index, &error))
        }
        _ => descs.first("descs", index + 1).map(|descs| descs[index]),
    };
    let descs: Vec<Desc> = locals(lists, count)?
        .zip(infos.iter().chain(std::iter::repeat(&None)))
        .enumerate()
        .map(find)
        .collect::<Result<_>>()?;
    conn.start(direction, locals(lists, count)?.zip(&descs))
}

#[unsafe(export_name = "_Z19flagcxP2pEngineReadP13FlagcxP2pConnmPKvm17FlagcxP2pRdmaDescPm")]
extern "C" fn read(
    conn: Handle,
    _region: u64,
    address: u64,
    len: u64,
    desc: Desc,
    id: Out<u64>,
) -> c_int {
    started("Read", conn, id, |conn| {
        conn.start(Direction::Read, [(by_address(address, len), &desc)].into_iter())
    })
}

#[unsafe(export_name = "_Z20flagcxP2pEngineWriteP13FlagcxP2pConnmPKvm17FlagcxP2pRdmaDescPm")]
extern "C" fn write(
    conn: Handle,
    _region: u64,
    address: u64,
    len: u64,
    desc: Desc,
    id: Out<u64>,
) -> c_int {
    started("Write", conn, id, |conn| {
        conn.start(Direction::Write, [(by_address(address, len), &desc)].into_iter())
    })
}

#[unsafe(export_name = "_Z25flagcxP2pEngineReadVectorP13FlagcxP2pConnSt6vectorImSaImEES1_IPvSaIS4_EES3_S1_I17FlagcxP2pRdmaDescSaIS7_EEiPmS1_IPcSaISB_EE")]
extern "C" fn read_vector(
    conn: Handle,
    regions: Numbers,
    addresses: Numbers,
    sizes: Numbers,
    descs: &Vector<Desc>,
    count: c_int,
    id: Out<u64>,
    ipc: &Vector<Option<&IpcInfo>>,
) -> c_int {
    started("ReadVector", conn, id, |conn| {
        start_vector(conn, Direction::Read, [regions, addresses, sizes], descs, ipc, count)
    })
}

#[unsafe(export_name = "_Z26flagcxP2pEngineWriteVectorP13FlagcxP2pConnRKSt6vectorImSaImEERKS1_IPvSaIS6_EES5_RKS1_I17FlagcxP2pRdmaDescSaISB_EEiPmRKS1_IPcSaISH_EE")]
extern "C" fn write_vector(
    conn: Handle,
    regions: Numbers,
    addresses: Numbers,
    sizes: Numbers,
    descs: &Vector<Desc>,
    count: c_int,
    id: Out<u64>,
    ipc: &Vector<Option<&IpcInfo>>,
) -> c_int {
    started("WriteVector", conn, id, |conn| {
        start_vector(conn, Direction::Write, [regions, addresses, sizes], descs, ipc, count)
    })
}

#[unsafe(export_name = "_Z30flagcxP2pEngineWriteVectorSyncP13FlagcxP2pConnRKSt6vectorImSaImEERKS1_IPvSaIS6_EES5_RKS1_I17FlagcxP2pRdmaDescSaISB_EE")]
extern "C" fn write_vector_sync(
    conn: Handle,
    regions: Numbers,
    addresses: Numbers,
    sizes: Numbers,
    descs: &Vector<Desc>,
) -> c_int {
    status("WriteVectorSync", || {
        let conn = CONNS.get(conn)?;
        match regions.len().max(addresses.len()).max(sizes.len()).max(descs.len()) {
            0 => Ok(()),
            count => conn.write_and_wait(
                locals([regions, addresses, sizes], count)?.zip(descs.first("descs", count)?),
            ),
        }
    })
}

#[unsafe(export_name = "_Z19flagcxP2pEngineSendP13FlagcxP2pConnmPKvmPm")]
extern "C" fn send(conn: Handle, _region: u64, address: u64, len: u64, id: Out<u64>) -> c_int {
    started("Send", conn, id, |conn| conn.send([by_address(address, len)].into_iter()))
}

#[unsafe(export_name = "_Z25flagcxP2pEngineSendVectorP13FlagcxP2pConnSt6vectorImSaImEES1_IPKvSaIS5_EES3_iPm")]
extern "C" fn send_vector(
    conn: Handle,
    regions: Numbers,
    addresses: Numbers,
    sizes: Numbers,
    count: c_int,
    id: Out<u64>,
) -> c_int {
    started("SendVector", conn, id, |conn| {
        conn.send(locals([regions, addresses, sizes], at_least_one(count)?)?)
    })
}

#[unsafe(export_name = "_Z19flagcxP2pEngineRecvP13FlagcxP2pConnmPvm")]
extern "C" fn receive(conn: Handle, _region: u64, address: u64, room: u64) -> c_int {
    status("Recv", || CONNS.get(conn)?.receive(by_address(address, room)))
}

#[unsafe(export_name = "_Z25flagcxP2pEngineXferStatusP13FlagcxP2pConnm")]
extern "C" fn has_ended(conn: Handle, id: u64) -> bool {
    guard("XferStatus", true, || Ok(CONNS.find(conn).is_none_or(|conn| conn.has_ended(id))))
}

#[unsafe(export_name = "towlineXferOutcome")]
extern "C" fn outcome(conn: Handle, id: u64) -> c_int {
    guard("towlineXferOutcome", -2, || match CONNS.get(conn)?.outcome(id) {
        Status::Running => Ok(1),
        Status::Ended(Ok(())) => Ok(0),
        Status::Ended(Err(error)) => {
            // The failure was logged when it happened, so it is not logged again.
            set_last_error(&format!("transfer {id} failed: {error}"));
            Ok(-1)
        }
        Status::Unknown => Err(unknown_transfer(id)),
    })
}
