//! The CQ-poller actor: a thread that turns a device's completions into finished slices, and posts the
//! work that waited for their room. It spins while completions keep coming, and otherwise sleeps. It never
//! waits for another actor.

use std::io;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::runtime::{Threads, task};
use crate::sync::{Completions, spin_then_sleep};
use crate::transport::Poller;

/// How long it may go without a look at the device's events, or at whether to stop.
const LONGEST_TURN: Duration = Duration::from_millis(2);

/// It spins for `spin` after each completion, and ends when `threads` is stopped.
pub(super) fn start(poller: Box<dyn Poller>, spin: Duration, threads: &mut Threads) -> Result<()> {
    let (runtime, stop, name) =
        (task::runtime()?, threads.stop.clone(), format!("cq-poller {}", poller.name()));
    let (device, now) = (poller.watch_device(), Instant::now());
    let mut actor = CqPollerActor { poller, spin, found_at: now, turn_began: now, failure: None };
    let run = async move {
        let error = tokio::select! {
            () = stop.cancelled() => return,
            Err(error) = device => error,
            error = actor.run() => error,
        };
        actor.poller.fail(&error);
    };
    threads.spawn("towline-cq".into(), move || task::run(runtime, &name, run))
}

struct CqPollerActor {
    poller: Box<dyn Poller>,
    spin: Duration,
    found_at: Instant,
    turn_began: Instant,
    failure: Option<io::Error>,
}

impl CqPollerActor {
    async fn run(&mut self) -> io::Error {
        loop {
            spin_then_sleep(self).await;
            if let Some(error) = self.failure.take() {
                return error;
            }
        }
    }
}

impl Completions for CqPollerActor {
    fn poll(&mut self) -> bool {
        self.poller.poll()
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
        self.failure = self.poller.arm().err();
    }

    async fn sleep(&mut self) {
        if self.failure.is_none() {
            self.failure = self.poller.sleep().await.err();
            self.turn_began = Instant::now();
        }
    }
}
