//! The frames that only a lane on this host has.

use std::sync::atomic::Ordering;

use super::{Landing, Reader};
use crate::error::{Error, Result};
use crate::memory::Scatter;
use crate::protocol::Slice;
use crate::transport::local::{Borrower, Source};
use crate::wire::frame::{Header, Kind, Table};

pub(super) fn not_local() -> Error {
    Error::protocol("a frame of the local transport, which was not agreed")
}

impl Reader<'_> {
    pub(super) async fn take_origin(&mut self, header: Header) -> Result<()> {
        let len = header.bytes as usize;
        self.fill(len).await?;
        self.borrower
            .as_mut()
            .ok_or_else(not_local)?
            .learn(header.tag, &self.buffer.filled()[..len])?;
        self.buffer.consume(len);
        Ok(())
    }

    pub(super) async fn take_forget(&mut self, number: u64) -> Result<()> {
        self.borrower.as_mut().ok_or_else(not_local)?.forget(number).await;
        self.lane.owe(|owed| owed.receipts.push(Header::forgotten(number)))
    }

    /// For a slice whose loan was declined.
    pub(super) fn go_again(&self, mut slice: Slice) -> Result<()> {
        if std::mem::replace(&mut slice.declined, true) || self.borrower.is_none() {
            return Err(Error::protocol("a loan, or its refusal, where none may be"));
        }
        self.lane.owe(|owed| owed.again.push_back(slice))
    }

    /// Takes the loan that stands for a payload of `len` bytes.
    pub(super) async fn pull(&mut self, len: usize) -> Result<Landing> {
        self.borrower.as_ref().ok_or_else(not_local)?;
        let loan = self.next_header().await?;
        if loan.kind != Kind::Loan || loan.bytes as usize != len {
            return Err(Error::protocol("a loan that does not match its frame"));
        }
        let (table, destination) =
            (Table::decode(&loan, self.buffer.filled())?, std::mem::take(&mut self.scatter));
        let borrower = self.borrower.as_mut().ok_or_else(not_local)?;
        if !borrower.begin(loan.tag)? {
            self.buffer.consume(loan.table_len());
            return Ok(Landing::Withdrawn);
        }
        let refused = destination.remaining() == 0;
        let source =
            if refused { Ok(None) } else { borrower.find(table, destination.accelerator()).await };
        self.buffer.consume(loan.table_len());
        let borrower = self.borrower.as_ref().ok_or_else(not_local)?;
        let landing = match source {
            Ok(Some(Source::Mapped(source))) => Ok(self.fill_from(source, destination).await),
            Ok(Some(Source::Addresses(spans))) => {
                Ok(self.attach(borrower, &spans, destination).await)
            }
            other => other.map(|_| Landing::Declined),
        };
        let counts = borrower.end();
        let landing = match (landing?, counts?) {
            (_, false) => Landing::Withdrawn,
            // It may have been the source that could not be read.
            (Landing::Failed(_), true) => Landing::Declined,
            (landing, true) => landing,
        };
        if let Landing::Whole = landing {
            self.lane.ledger.bytes_pulled.fetch_add(len as u64, Ordering::Relaxed);
        }
        Ok(landing)
    }

    async fn attach(
        &self,
        borrower: &Borrower<'_>,
        spans: &[libc::iovec],
        mut destination: Scatter,
    ) -> Landing {
        let len = destination.remaining();
        self.lane.turn.set(self.lane.turn.get() + len);
        // The kernel's copy fails cleanly on a page that faults, but must not wait for a disk here.
        if !destination.may_block() {
            return match destination.enter() {
                false => Landing::Fenced,
                true if borrower.attach(&destination, spans) => Landing::Whole,
                true => Landing::Declined,
            };
        }
        match self.lane.staging(&destination).await.map(|buffer| Scatter::of_buffer(&buffer, len)) {
            Ok(staged) if borrower.attach(&staged, spans) => {
                self.fill_from(staged, destination).await
            }
            _ => Landing::Declined,
        }
    }
}
