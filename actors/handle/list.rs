//! The engine's connections, for the program to list and to shut down. The accept actor keeps it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

use super::ConnectionHandle;

#[derive(Default)]
pub(crate) struct ConnectionList(Mutex<ConnectionListState>);

#[derive(Default)]
struct ConnectionListState {
    /// By serial number, each with whether it is private.
    connections: BTreeMap<u64, (Weak<ConnectionHandle>, bool)>,
    is_shutting_down: bool,
}

impl ConnectionListState {
    fn open(&self, with_private: bool) -> Vec<Arc<ConnectionHandle>> {
        let listed =
            self.connections.values().filter(|(_, is_private)| with_private || !is_private);
        let handles = listed.filter_map(|(handle, _)| handle.upgrade());
        handles.filter(|handle| handle.shared.end.get().is_none()).collect()
    }
}

impl ConnectionList {
    pub(crate) fn add(&self, handle: &Arc<ConnectionHandle>, is_private: bool) {
        self.0.lock().connections.insert(handle.serial, (Arc::downgrade(handle), is_private));
    }

    pub(crate) fn remove(&self, serial: u64) {
        self.0.lock().connections.remove(&serial);
    }

    /// Those that have not ended and are not private, oldest first.
    pub(crate) fn list(&self) -> Vec<Arc<ConnectionHandle>> {
        self.0.lock().open(false)
    }

    /// Keeps new connections out from now on, and gives all that have not ended.
    pub(crate) fn shut_down(&self) -> Vec<Arc<ConnectionHandle>> {
        let mut state = self.0.lock();
        state.is_shutting_down = true;
        state.open(true)
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.0.lock().is_shutting_down
    }
}
