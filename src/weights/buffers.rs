//! Registered buffers for messages and staging. They are reused, since registering one for RDMA is slow.

use std::ops::Deref;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::limits;
use crate::{Engine, Region, Result};

pub(super) struct Buffers {
    pub(super) engine: Engine,
    spare: Mutex<Vec<Region>>,
}

/// Goes back to the spare ones when it is dropped. Drop its transfers first.
pub(super) struct Borrowed(Region, Arc<Buffers>);

impl Buffers {
    pub(super) fn new(engine: &Engine) -> Arc<Self> {
        Arc::new(Self { engine: engine.clone(), spare: Mutex::default() })
    }

    pub(super) fn take(self: &Arc<Self>, len: u64) -> Result<Borrowed> {
        let (len, mut spare) =
            (len.max(limits::SHORT_MESSAGE_BYTES).next_power_of_two(), self.spare.lock());
        let found = spare.iter().rposition(|region| region.len() == len).map(|at| spare.remove(at));
        drop(spare);
        Ok(Borrowed(found.map_or_else(|| self.engine.alloc(len), Ok)?, Arc::clone(self)))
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
