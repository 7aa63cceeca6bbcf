//! The CQ-poller actor: a thread that turns a device's completions into ended slices, and posts
//! the work that waited for their credit. It never waits for another actor.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use super::{Threads, task};
use crate::config::Config;
use crate::error::Result;
use crate::sync::{Completions, spin_then_sleep};
use crate::threads::POLLER_THREAD;
use crate::transport::verbs::{Device, Fabric, Readiness, Station, Sweeper};

/// How long it may go without a look at the device's events, or at whether to stop.
const LONGEST_TURN: Duration = Duration::from_millis(2);

/// Starts every device's pollers. They end when `threads` is stopped.
pub(super) fn start(fabric: &Fabric, config: &Config, threads: &mut Threads) -> Result<()> {
    for device in fabric.devices() {
        for (index, station) in device.stations().iter().enumerate() {
            let (runtime, stop) = (task::runtime()?, threads.stop.clone());
            let name = format!("cq-poller {} {index}", device.name());
            let (device, station) = (Arc::clone(device), Arc::clone(station));
            let (batch, spin) = (config.rdma_poll_batch, config.rdma_spin);
            let actor = async move {
                let failure = async {
                    tokio::select! {
                        Err(error) = poll(&station, batch, spin) => error,
                        Err(error) = take_events(&device), if index == 0 => error,
                    }
                };
                if let Some(error) = stop.run_until_cancelled(failure).await {
                    device.give_up(&error);
                }
            };
            threads.spawn(POLLER_THREAD.into(), move || task::run(runtime, &name, actor))?;
        }
    }
    Ok(())
}

async fn take_events(device: &Device) -> io::Result<Infallible> {
    let events = device.watch_events()?;
    loop {
        events.async_io(Interest::READABLE, |_| device.take_event()).await?;
    }
}

async fn poll(station: &Arc<Station>, batch: usize, spin: Duration) -> io::Result<Infallible> {
    let (sweeper, bell, now) =
        (Sweeper::new(Arc::clone(station), batch), station.bell()?, Instant::now());
    let mut poller =
        Poller { sweeper, station, bell, spin, found_at: now, turn_began: now, failure: None };
    loop {
        spin_then_sleep(&mut poller).await;
        poller.failure.take().map_or(Ok(()), Err)?;
    }
}

struct Poller<'a> {
    sweeper: Sweeper,
    station: &'a Station,
    bell: Readiness,
    spin: Duration,
    found_at: Instant,
    turn_began: Instant,
    failure: Option<io::Error>,
}

impl Completions for Poller<'_> {
    fn poll(&mut self) -> bool {
        self.sweeper.poll()
    }

    async fn keep_spinning(&mut self, found: bool) -> bool {
        let now = Instant::now();
        if now - self.turn_began > LONGEST_TURN {
            self.turn_began = now;
            tokio::task::yield_now().await;
        }
        if found {
            self.found_at = now;
        }
        found || now - self.found_at < self.spin
    }

    fn arm(&mut self) {
        self.failure = self.sweeper.arm().err();
    }

    async fn sleep(&mut self) {
        if self.failure.is_none() {
            tokio::select! {
                rung = self.bell.async_io(Interest::READABLE, |_| self.sweeper.take_ring()) => self.failure = rung.err(),
                () = self.station.called() => {}
            }
            self.turn_began = Instant::now();
        }
    }
}
