//! A simulated link. Every message and frame waits in a queue until the simulation delivers it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::end::{End, LANES};
use crate::error::{ErrorKind, Result};
use crate::memory::{Memory, Scatter};
use crate::protocol::{Activity, Slice};
use crate::wire::{Access, Control, codec, fault};

enum Frame {
    Request(u64, Vec<u8>),
    Answer(u64, Result<Vec<u8>, ErrorKind>),
}

/// Each array is indexed by the side that sends.
#[derive(Default)]
struct SimulatedLane {
    unsent: [VecDeque<Slice>; 2],
    unanswered: [BTreeMap<u64, Slice>; 2],
    frames: [VecDeque<Frame>; 2],
}

#[derive(Default)]
pub(super) struct Network {
    control: [VecDeque<Vec<u8>>; 2],
    lanes: [SimulatedLane; LANES],
    next_tag: u64,
}

impl Network {
    pub(super) fn is_idle(&self) -> bool {
        let is_quiet = |lane: &SimulatedLane, side: usize| {
            lane.unsent[side].is_empty() && lane.frames[side].is_empty()
        };
        (0..2).all(|side| {
            self.control[side].is_empty() && self.lanes.iter().all(|lane| is_quiet(lane, side))
        })
    }

    /// Takes what an end has in its outbox.
    pub(super) fn take(&mut self, side: usize, end: &mut End) {
        let out = &mut end.protocol.out;
        out.slices
            .drain(..)
            .for_each(|slice| self.lanes[slice.shard].unsent[side].push_back(slice));
        for message in out.control.drain(..) {
            let mut bytes = Vec::new();
            codec::encode(&message, &mut bytes);
            self.control[side].push_back(bytes);
        }
    }

    /// Delivers the next control message from the side `from`. An error ends the link.
    pub(super) fn deliver_control(
        &mut self,
        from: usize,
        to: &mut End,
        now: Instant,
    ) -> Result<()> {
        let Some(bytes) = self.control[from].pop_front() else { return Ok(()) };
        to.protocol.heard(now);
        to.protocol
            .receive(codec::decode::<Control>(&mut bytes.as_slice())?.expect("it is whole"), now)
    }

    pub(super) fn send_slice(&mut self, side: usize, lane: usize, now: Instant) {
        let (lane, mut scatter, mut frame) =
            (&mut self.lanes[lane], Scatter::default(), Vec::new());
        let Some(slice) = lane.unsent[side].pop_front() else { return };
        slice.place(&mut scatter);
        if !scatter.enter() {
            return slice.finish(Err(Memory::deregistered()), now);
        }
        self.next_tag += 1;
        slice.encode_request(self.next_tag, &mut frame);
        if slice.job.remote_access() == Access::Write {
            scatter.copy_out(&mut frame, slice.cut.bytes() as usize);
        }
        lane.frames[side].push_back(Frame::Request(self.next_tag, frame));
        lane.unanswered[side].insert(self.next_tag, slice);
    }

    pub(super) fn deliver_frame(&mut self, from: usize, number: usize, to: &mut End, now: Instant) {
        let lane = &mut self.lanes[number];
        let Some(frame) = lane.frames[from].pop_front() else { return };
        to.protocol.observe(Activity::Heard { shard: number, at: now }, now);
        match frame {
            Frame::Request(tag, frame) => {
                lane.frames[1 - from].push_back(Frame::Answer(tag, to.serve(&frame)))
            }
            Frame::Answer(tag, answer) => {
                let slice = lane.unanswered[1 - from].remove(&tag).expect("it was sent");
                let mut scatter = Scatter::default();
                slice.place(&mut scatter);
                let landed = answer.map_err(fault::refused).and_then(|bytes| {
                    scatter
                        .enter()
                        .then(|| scatter.copy_in(&bytes))
                        .ok_or_else(Memory::deregistered)
                });
                drop(scatter);
                slice.finish(landed, now);
            }
        }
    }

    /// Replaces a lane. Its frames are lost, though the first may land in part, and its slices go again.
    pub(super) fn replace_lane(&mut self, lane: usize, ends: &[End; 2]) {
        let lane = &mut self.lanes[lane];
        for side in 0..2 {
            if let Some(Frame::Request(_, frame)) = lane.frames[side].front() {
                let _ = ends[1 - side].serve(&frame[..frame.len() - 1]);
            }
            lane.frames[side].clear();
            lane.unsent[side].extend(std::mem::take(&mut lane.unanswered[side]).into_values());
        }
    }
}
