//! A caller's thread writes one short request to an idle lane, and reads its answer.
//!
//! It borrows the half that it needs, and uses that half's own buffer. So whatever it cannot finish is
//! where the lane expects it: the rest of a frame that did not fit, or any frame but the plain answer. It
//! then wakes the lane, which goes on from there.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{BUFFERED_PAYLOAD, Half, LaneShared};
use crate::protocol::{Job, JobId, Slice, Work};
use crate::transport::InlinePath;
use crate::transport::stream::buffer::Buffer;
use crate::wire::{HEADER, Header};

const MOST_BLOCKS: usize = 256;

impl InlinePath for LaneShared {
    /// Behind other requests it is left to the writer, which sends many in one call.
    fn suits(&self, job: &Job) -> bool {
        matches!(job.work, Work::Write | Work::Read)
            && job.notification.is_none()
            && (1..=BUFFERED_PAYLOAD as u64).contains(&job.plan.bytes())
            && job.plan.pushed() <= MOST_BLOCKS
            && job.plan.is_at_hand()
            && self.sent.lock().is_empty()
    }

    fn try_post(&self, slice: Slice) -> Option<Slice> {
        let is_plain = slice.shard == 0 && slice.phase.is_none() && self.suits(&slice.job);
        let Some(mut half) = is_plain.then(|| self.writing.try_lock()).flatten() else {
            return Some(slice);
        };
        if matches!(slice.job.work, Work::Write) {
            slice.place(&mut half.scatter);
        }
        if !half.scatter.enter() {
            half.scatter.clear();
            return Some(slice);
        }
        tracing::trace!(id = slice.job.id, "posted inline");
        self.add_request(&mut half, slice, 0);
        let Half { buffer, scatter, .. } = &mut *half;
        let payload = scatter.remaining();
        scatter.copy_out(&mut buffer.bytes, payload);
        scatter.clear();
        self.connection.meter.bytes_sent.fetch_add(payload as u64, Ordering::Relaxed);
        // If the stream has broken, the writer will find that out again.
        if self.stream.try_send(buffer, scatter).is_err() || self.has_unsent(buffer) {
            self.wake_writer.notify_one();
        }
        None
    }

    fn poll_answer(&self, job: JobId, again: &mut dyn FnMut() -> bool) -> bool {
        let Some(mut half) = self.reading.try_lock() else { return false };
        let Some(answer) = self.plain_answer(job) else { return false };
        let len = HEADER + answer.bytes as usize;
        self.stream.set_wakeups(false);
        let Half { buffer, scatter, .. } = &mut *half;
        buffer.bytes.reserve(len);
        let may_be_it =
            |buffer: &Buffer| buffer.filled().first_chunk().is_none_or(|it| *it == answer.encode());
        // `is_borrowed` turns false once the reader wants its half back.
        while buffer.len() < len && may_be_it(buffer) && self.reading.is_borrowed() {
            let received = self.stream.try_recv(scatter, buffer, len - buffer.len());
            if received.is_err() || (buffer.len() < len && may_be_it(buffer) && !again()) {
                break;
            }
        }
        let is_taken =
            buffer.len() >= len && may_be_it(buffer) && self.take_answer(&mut half, answer);
        self.stream.set_wakeups(true);
        let is_left = half.buffer.len() > 0;
        drop(half);
        // Bytes that came while wake-ups were off have woken nobody.
        if is_left || self.stream.is_readable() {
            self.wake_reader.notify_one();
        }
        is_taken
    }
}

impl LaneShared {
    /// The header that says that the job's slice has succeeded, if that slice is in flight.
    fn plain_answer(&self, job: JobId) -> Option<Header> {
        let sent = self.sent.lock();
        let (&tag, slice) =
            sent.iter().find(|(_, slice)| slice.job.id == job && slice.phase.is_none())?;
        Some(match slice.job.work {
            Work::Write => Header::done(tag, 0),
            _ => Header::data(tag, slice.cut.bytes() as u32),
        })
    }

    /// Finishes the slice whose whole answer is in the buffer. False if its memory has been fenced.
    fn take_answer(&self, Half { buffer, scatter, .. }: &mut Half, answer: Header) -> bool {
        let (mut sent, payload) = (self.sent.lock(), answer.bytes as usize);
        if payload > 0 {
            sent[&answer.tag].place(scatter);
        }
        let slice = scatter.enter().then(|| sent.remove(&answer.tag)).flatten();
        drop(sent);
        if slice.is_some() {
            scatter.copy_in(&buffer.filled()[HEADER..][..payload]);
            buffer.consume(HEADER + payload);
            self.connection.meter.bytes_received.fetch_add(payload as u64, Ordering::Relaxed);
        }
        scatter.clear();
        slice.map(|slice| slice.finish_quietly(Ok(()), Instant::now())).is_some()
    }
}
