//! Connections that wait for the program to take them, and the engine's table of named services.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use super::ConnectionHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;
use crate::wire::fault::printable;

/// The live connections of a listener or a service that have not been given out, oldest first.
#[derive(Default)]
pub(crate) struct Backlog {
    waiting: Mutex<BTreeMap<u64, Weak<ConnectionHandle>>>,
    /// It wakes every waiter, since some may never be polled again.
    pub(super) arrived: Notify,
}

impl Backlog {
    pub(crate) fn add(&self, connection: &Arc<ConnectionHandle>) {
        let mut waiting = self.waiting.lock();
        // Nobody calls `remove` for a connection that we dialled and the peer shares.
        if waiting.len().is_power_of_two() {
            waiting.retain(|_, connection| connection.strong_count() > 0);
        }
        waiting.insert(connection.serial, Arc::downgrade(connection));
        drop(waiting);
        self.arrived.notify_waiters();
    }

    pub(crate) fn remove(&self, serial: u64) {
        self.waiting.lock().remove(&serial);
    }

    pub(crate) fn take(&self) -> Option<Arc<ConnectionHandle>> {
        std::iter::from_fn(|| self.waiting.lock().pop_first()).find_map(|(_, it)| it.upgrade())
    }

    /// Calls `take` after each arrival, until it finds something.
    pub(crate) async fn wait_for<T>(&self, mut take: impl FnMut() -> Option<T>) -> T {
        loop {
            let arrived = self.arrived.notified();
            if let Some(found) = take() {
                return found;
            }
            arrived.await;
        }
    }
}

#[derive(Default)]
pub(crate) struct Services(Mutex<HashMap<String, Weak<Backlog>>>);

impl Services {
    /// The service lasts as long as its backlog.
    pub(crate) fn add(&self, name: &str) -> Result<Arc<Backlog>> {
        let mut services = self.0.lock();
        services.retain(|_, backlog| backlog.strong_count() > 0);
        if services.contains_key(name) {
            let message = format!("the engine has a service named {name:?} already");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        } else if services.len() == limits::SERVICES {
            let message = format!("an engine has at most {} services", limits::SERVICES);
            return Err(Error::over_limit(message));
        }
        let backlog = Arc::default();
        services.insert(name.into(), Arc::downgrade(&backlog));
        Ok(backlog)
    }

    pub(crate) fn find(&self, name: &str) -> Result<Weak<Backlog>> {
        let found = self.0.lock().get(name).filter(|backlog| backlog.strong_count() > 0).cloned();
        let missing = || format!("it offers no service named \"{}\"", printable(name));
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, missing()))
    }
}
