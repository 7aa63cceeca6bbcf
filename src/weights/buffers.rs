//! Registered buffers for messages and staging. They are reused, since registering one for RDMA is slow.

use std::ops::Deref;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits;
use crate::{Engine, Region, Result};

pub(super) struct Buffers {
    pub(super) engine: Engine,
    spare: Mutex<Vec<Region>>,
    staged_replies: Arc<Semaphore>,
}

/// Goes back to the spare ones when it is dropped. Drop its transfers first.
pub(super) struct Borrowed(Region, Arc<Buffers>, Option<OwnedSemaphorePermit>);

impl Buffers {
    pub(super) fn new(engine: &Engine) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            spare: Mutex::default(),
            staged_replies: Arc::new(Semaphore::new(limits::SHARED_STAGED_REPLIES)),
        })
    }

    pub(super) fn take(self: &Arc<Self>, len: u64) -> Result<Borrowed> {
        let (len, mut spare) =
            (len.max(limits::SHORT_MESSAGE_BYTES).next_power_of_two(), self.spare.lock());
        let found = spare.iter().rposition(|region| region.len() == len).map(|at| spare.remove(at));
        drop(spare);
        Ok(Borrowed(found.map_or_else(|| self.engine.alloc(len), Ok)?, Arc::clone(self), None))
    }

    /// Waits for room to stage one reply: the reader's `own`, or some that all readers share. So a reader that
    /// stalls holds up no other.
    pub(super) async fn room(&self, own: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
        tokio::select! {
            biased;
            room = Arc::clone(own).acquire_owned() => room.ok(),
            room = Arc::clone(&self.staged_replies).acquire_owned() => room.ok(),
        }
    }
}

impl Borrowed {
    pub(super) fn holding(mut self, room: Option<OwnedSemaphorePermit>) -> Self {
        self.2 = room;
        self
    }
}

impl Deref for Borrowed {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let mut spare = self.1.spare.lock();
        spare.push(self.0.clone());
        while spare.iter().map(Region::len).sum::<u64>() > limits::SPARE_BUFFER_BYTES {
            spare.remove(0);
        }
    }
}
