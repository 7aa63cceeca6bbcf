//! A TLS socket while it shakes hands. It reads one record at a time and never beyond, so that its next
//! owner finds every later byte still in the socket.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustls::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::failed;
use super::records::{RECORD_HEADER, Records, record_len};
use crate::error::{Error, Result};
use crate::net::handshake::{AsyncSocket, Channel, cut_short, read_array};
use crate::net::proof::Binding;
use crate::wire::codec::{self, PREAMBLE};
use crate::wire::field;

pub(crate) struct TlsSocket<S = TcpStream> {
    pub(crate) io: S,
    pub(crate) records: Records,
    pub(crate) binding: Binding,
    /// Data that is opened, and that nobody has received yet.
    pub(crate) unread: Vec<u8>,
}

impl<S> TlsSocket<S> {
    pub(super) fn new(io: S, records: Records, binding: Binding) -> Self {
        Self { io, records, binding, unread: Vec::new() }
    }
}

impl TlsSocket {
    /// Takes a lane's socket out of its runtime. Its last message must have ended a record.
    pub(crate) fn into_lane(self) -> Result<(Arc<OwnedFd>, Records)> {
        if !self.unread.is_empty() {
            return Err(Error::protocol("a frame in a record of the handshake"));
        }
        Ok((Arc::new(self.io.into_std().map_err(cut_short)?.into()), self.records))
    }

    /// Takes a control stream out of its runtime.
    pub(crate) fn into_std(self) -> Result<TlsSocket<std::net::TcpStream>> {
        let Self { io, records, binding, unread } = self;
        Ok(TlsSocket { io: io.into_std().map_err(cut_short)?, records, binding, unread })
    }
}

impl<S: AsyncSocket> Channel for TlsSocket<S> {
    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut sealed = Vec::new();
        self.records.sealer.seal(bytes, &mut sealed);
        self.io.write_all(&sealed).await
    }

    async fn receive(&mut self, len: usize) -> io::Result<Vec<u8>> {
        while self.unread.len() < len {
            let header = read_array(&mut self.io).await?;
            let mut record = read_record(&mut self.io, header).await?;
            let data = self.records.opener.open(&mut record)?;
            self.unread.extend_from_slice(&record[data]);
        }
        let rest = self.unread.split_off(len);
        Ok(std::mem::replace(&mut self.unread, rest))
    }
}

async fn read_record(
    io: &mut impl AsyncSocket,
    header: [u8; RECORD_HEADER],
) -> io::Result<Vec<u8>> {
    let mut record = header.to_vec();
    record.resize(record_len(header)?, 0);
    io.read_exact(&mut record[RECORD_HEADER..]).await.map(|_| record)
}

/// Runs rustls's handshake to its end.
pub(super) async fn shake_hands(io: &mut impl AsyncSocket, tls: &mut Connection) -> Result<()> {
    let mut processed = Ok(());
    loop {
        // After an error, this is the alert that tells the peer.
        let mut flight = Vec::new();
        while tls.wants_write() {
            tls.write_tls(&mut flight).map_err(cut_short)?;
        }
        let written = io.write_all(&flight).await;
        processed.map_err(failed)?;
        written.map_err(cut_short)?;
        if !tls.is_handshaking() {
            return Ok(());
        }
        let header = read_header(io).await?;
        let record = read_record(io, header).await.map_err(cut_short)?;
        let mut rest = record.as_slice();
        processed = Ok(());
        while !rest.is_empty() && processed.is_ok() {
            if tls.read_tls(&mut rest).map_err(cut_short)? == 0 {
                return Err(cut_short(io::ErrorKind::UnexpectedEof.into()));
            }
            processed = tls.process_new_packets().map(drop);
        }
    }
}

/// A preamble may come in clear before the header: from a listener of version 1, which speaks first, or
/// from one of ours that has waited long for us.
async fn read_header(io: &mut impl AsyncSocket) -> Result<[u8; RECORD_HEADER]> {
    let mut header = read_array(io).await.map_err(cut_short)?;
    if header == PREAMBLE[..RECORD_HEADER] {
        let rest: [u8; PREAMBLE.len() - RECORD_HEADER] = read_array(io).await.map_err(cut_short)?;
        codec::check_preamble(field(&[&header[..], &rest].concat(), 0))?;
        header = read_array(io).await.map_err(cut_short)?;
    }
    record_len(header).map(|_| header).map_err(|_| codec::not_towline())
}
