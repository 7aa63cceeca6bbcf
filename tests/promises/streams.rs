//! Transfers and grants that are ordered behind a GPU's stream.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use towline::*;

use crate::support::library::{Library, gpu_driver};
use crate::support::*;

crate::scenarios![
    a_transfer_sends_what_the_kernel_wrote on Streams,
    a_grant_waits_for_its_kernel_and_delays_no_other on Streams,
    messages_wait_in_their_order on Streams,
    waiting_delays_no_fence_and_times_out on Streams,
    a_stream_that_fails_fails_what_waits_for_it on Streams,
];

/// Launches a kernel in the simulated driver. It ends when it is told to.
struct Kernel {
    driver: Library,
    event: GpuEvent,
}

impl Kernel {
    fn launch(engine: &Engine) -> Self {
        let driver = gpu_driver();
        driver.set("launched", driver.get("launched") + 1);
        // SAFETY: it is the default stream.
        Self { event: unsafe { engine.record_gpu_event(0, null_mut()) }.unwrap(), driver }
    }

    fn finish(&self) {
        self.driver.set("finished", self.driver.get("launched"));
    }
}

async fn a_transfer_sends_what_the_kernel_wrote(path: Path) {
    for len in [64, MIB] {
        let pair = path.pair(len).await;
        let (kernel, sink) =
            (Kernel::launch(&pair.initiator), filled(&pair.initiator, &noise(4, len)));
        let other = filled(&pair.target, &noise(5, len)).grant(.., Access::Read).unwrap();
        let write = pair.connection.write(pair.all().after(&kernel.event).notify("done"));
        let read = pair.connection.read(whole(&sink, &other.descriptor()).after(&kernel.event));
        // A later transfer has come and gone, so these two would have too.
        let spare = pair.initiator.alloc(len).unwrap();
        pair.connection.read(whole(&spare, &pair.descriptor)).await.unwrap();
        assert_holds(&spare, &noise(2, len));
        assert_holds(&sink, &noise(4, len));

        pair.local.copy_in(0, &noise(3, len)).unwrap();
        kernel.finish();
        tokio::try_join!(write, read, pair.target.arrival("done"), kernel.event.reached()).unwrap();
        assert_holds(&pair.remote, &noise(3, len));
        assert_holds(&sink, &noise(5, len));
        until(|| kernel.driver.get("events") == 0).await;
    }
}

async fn a_grant_waits_for_its_kernel_and_delays_no_other(path: Path) {
    for len in [64, shrunk(64 * MIB, 64)] {
        let pair = path.pair(len).await;
        let (kernel, cache) = (Kernel::launch(&pair.target), filled(&pair.target, &noise(4, len)));
        let [readable, writable] = [Access::Read, Access::Write].map(|access| {
            let region = if access == Access::Read { &cache } else { &pair.remote };
            region.grant_after(.., access, &kernel.event).unwrap()
        });
        let _readable = readable.publish("cache").unwrap();
        let (sink, found) =
            (pair.initiator.alloc(len).unwrap(), pair.connection.lookup("cache").await.unwrap());
        let read = pair.connection.read(whole(&sink, &found));
        let write = pair.connection.write(whole(&pair.local, &writable.descriptor()));
        let spare = pair.initiator.alloc(len).unwrap();
        pair.connection.read(whole(&spare, &pair.descriptor)).await.unwrap();
        assert_holds(&spare, &noise(2, len));

        // The target checks for itself, whatever the descriptor says.
        let mut forged = found.to_bytes();
        forged[52] = 0;
        let forged = Descriptor::from_bytes(&forged).unwrap();
        fails(pair.connection.read(whole(&spare, &forged)).await, ErrorKind::Io);

        cache.copy_in(0, &noise(3, len)).unwrap();
        kernel.finish();
        tokio::try_join!(read, write).unwrap();
        assert_holds(&sink, &noise(3, len));
        assert_holds(&pair.remote, &noise(1, len));
        pair.connection.read(whole(&spare, &found)).await.unwrap();
    }
}

async fn messages_wait_in_their_order(path: Path) {
    let pair = path.pair(2).await;
    let back = pair.listener.accept().await.unwrap();
    for is_the_senders in [true, false] {
        pair.local.copy_in(0, b"..").unwrap();
        pair.remote.copy_in(0, b"--").unwrap();
        let kernel = Kernel::launch(if is_the_senders { &pair.initiator } else { &pair.target });
        let byte = |region, at, waits: bool| match waits {
            true => Blocks::single(region, at, 1).after(&kernel.event),
            false => Blocks::single(region, at, 1),
        };
        let all = [
            pair.connection.send(byte(&pair.local, 0, is_the_senders)),
            pair.connection.send(byte(&pair.local, 1, false)),
            back.recv(byte(&pair.remote, 0, !is_the_senders)),
            back.recv(byte(&pair.remote, 1, false)),
        ];
        tokio::try_join!(pair.connection.probe(), back.probe()).unwrap();
        assert_holds(&pair.remote, b"--");
        pair.local.copy_in(0, b"ab").unwrap();
        kernel.finish();
        futures::future::try_join_all(all).await.unwrap();
        assert_holds(&pair.remote, b"ab");
    }
}

async fn waiting_delays_no_fence_and_times_out(path: Path) {
    let pair = path.pair(KIB).await;
    let (ours, theirs) = (Kernel::launch(&pair.initiator), Kernel::launch(&pair.target));
    let grant = pair.remote.grant_after(.., Access::Write, &theirs.event).unwrap();
    let to_grant = || pair.connection.write(whole(&pair.local, &grant.descriptor()));
    let own = || pair.connection.write(pair.all().after(&ours.event));
    for (transfer, whose) in [(own(), ": the GPU"), (to_grant(), "the peer's GPU")] {
        let error = fails(transfer.timeout(SHORT).await, ErrorKind::TimedOut);
        assert!(error.to_string().contains(whose), "{error}");
    }
    let revoked = to_grant();
    drop(own());
    grant.revoke().await.unwrap();
    fails(revoked.await, ErrorKind::Revoked);
    let deregistered = own();
    pair.local.deregister().await.unwrap();
    ours.finish();
    fails(deregistered.await, ErrorKind::Deregistered);
    assert_holds(&pair.remote, &noise(2, KIB));
}

async fn a_stream_that_fails_fails_what_waits_for_it(path: Path) {
    let pair = path.pair(KIB).await;
    let (ours, theirs) = (Kernel::launch(&pair.initiator), Kernel::launch(&pair.target));
    let grant = pair.remote.grant_after(.., Access::Write, &theirs.event).unwrap();
    let waiting = [
        pair.connection.write(pair.all().after(&ours.event)),
        pair.connection.send(Blocks::single(&pair.local, 0, 1).after(&ours.event)),
        pair.connection.write(whole(&pair.local, &grant.descriptor())),
    ];
    ours.driver.set("is_broken", 1);
    for transfer in waiting {
        fails(transfer.await, ErrorKind::Io);
    }
    let error = fails(ours.event.reached().await, ErrorKind::Io).to_string();
    assert!(
        ["LAUNCH_FAILED", "LaunchFailure", "507015"].iter().any(|it| error.contains(it)),
        "{error}"
    );
    ours.driver.set("is_broken", 0);
    assert_holds(&pair.remote, &noise(2, KIB));
}
