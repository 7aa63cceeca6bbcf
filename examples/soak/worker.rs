//! One process of the soak. It writes random blocks to each peer and reads them back, and revokes
//! the slots that its peers use.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};
use towline::{Access, Batch, Config, Connection, Engine, Grant, Region, Transport};

use crate::network::in_guest;
use crate::{Counts, Result, WORKERS};

const SLOT: u64 = 512 << 10;
/// A killed worker's writes may still be on their way, so each of its lives uses another slot.
const LIVES: u64 = 8;
/// What a worker puts in its buffers after a failed transfer, and in a slot after revoking it. Neither
/// is ever part of what is written.
const AFTER_FAILURE: u8 = 0xff;
const AFTER_REVOKE: u8 = 0xfe;

static COUNTS: Counts = [const { AtomicU64::new(0) }; 4];
static ROUNDS: [AtomicU64; WORKERS + 1] = [const { AtomicU64::new(0) }; WORKERS + 1];

fn count(column: usize, more: u64) {
    COUNTS[column].fetch_add(more, Ordering::Relaxed);
}

fn address(number: usize) -> String {
    format!("127.9.0.{}:7400", number + 1)
}

/// Two workers use the same-host transport if both may. All other pairs use RDMA or TCP.
fn may_pull(number: usize) -> bool {
    !in_guest() && number.is_multiple_of(2)
}

/// A puller that is stopped in the middle of a copy may get later bytes. Its transfer then fails.
fn assert_never_left(region: &Region, later: u8, pulls: bool) {
    assert!(
        pulls || !contents(region).contains(&later),
        "a wrong byte: {later:#x} left after its fence"
    );
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; SLOT as usize];
    region.copy_out(0, &mut bytes).unwrap();
    bytes
}

fn fill(region: &Region, byte: u8) {
    region.copy_in(0, &[byte; SLOT as usize]).unwrap();
}

fn assert_filled(region: &Region, byte: u8, broken: &str) {
    assert!(contents(region) == [byte; SLOT as usize], "a wrong byte: {broken}");
}

async fn pause(most_ms: u64) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..most_ms))).await;
}

async fn round(peer: &Connection, name: &str, [source, sink]: &[Region; 2]) -> towline::Result<()> {
    let (remote, block) = (peer.lookup(name).await?, 64 << fastrand::u8(..14));
    let (mut places, mut bytes): (Vec<u64>, _) =
        ((0..SLOT).step_by(block).collect(), vec![0; SLOT as usize]);
    fastrand::shuffle(&mut places);
    places.truncate(fastrand::usize(1..=places.len()));
    fastrand::Rng::new().fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte &= 0x7f);
    source.copy_in(0, &bytes)?;
    for (start, local) in
        [(Connection::write as fn(&_, _) -> towline::Transfer, source), (Connection::read, sink)]
    {
        let mut batch = Batch::new();
        places.iter().for_each(|&at| batch.push(local, at, &remote, at, block as u64));
        let transfer = start(peer, if fastrand::bool() { batch.notify("") } else { batch });
        if fastrand::u8(..20) == 0 {
            pause(2).await;
            if fastrand::bool() {
                // This drops the transfer, as a timeout does.
                return Err(towline::Error::new(towline::ErrorKind::Cancelled, "dropped"));
            }
            transfer.cancel();
        }
        transfer.await?;
        count(0, 1);
    }
    let found = contents(sink);
    let is_right = |&at: &u64| found[at as usize..][..block] == bytes[at as usize..][..block];
    assert!(places.iter().all(is_right), "a wrong byte: what was read is not what was written");
    count(3, (places.len() * block) as u64);
    Ok(())
}

async fn transfer_with(engine: Engine, me: usize, number: usize, name: String) {
    let (address, pulls) = (address(number), may_pull(me) && may_pull(number));
    let buffers = [(); 2].map(|()| engine.alloc(SLOT).unwrap());
    loop {
        let mut outcome = engine.session(&address).await;
        if let Ok(peer) = &outcome {
            match fastrand::u16(..500) {
                0 => peer.close().await,
                1 => _ = peer.disconnect().await,
                _ => outcome = round(peer, &name, &buffers).await.and(outcome),
            }
        }
        if let Err(error) = outcome {
            assert_ne!(error.kind(), towline::ErrorKind::Protocol, "{error}");
            count(1, 1);
            fill(&buffers[0], AFTER_FAILURE);
            assert_never_left(&buffers[1], AFTER_REVOKE, pulls);
            fill(&buffers[1], AFTER_FAILURE);
            pause(50).await;
            assert_filled(&buffers[1], AFTER_FAILURE, "a failed read has landed");
        }
        ROUNDS[number].fetch_add(1, Ordering::Relaxed);
        pause(10).await;
    }
}

async fn revoke_slots(me: usize, mut slots: Vec<(String, Region, Option<Grant>)>) {
    loop {
        let pick = fastrand::usize(..slots.len());
        let (name, region, grant) = &mut slots[pick];
        match grant.take() {
            Some(grant) if fastrand::bool() => grant.revoke().await.unwrap(),
            dropped => drop(dropped),
        }
        assert_never_left(region, AFTER_FAILURE, may_pull(me) && may_pull(pick / LIVES as usize));
        fill(region, AFTER_REVOKE);
        pause(20).await;
        assert_filled(region, AFTER_REVOKE, "a write has landed after revoke");
        fill(region, 0);
        *grant = Some(region.grant(.., Access::ReadWrite).unwrap().publish(name).unwrap());
        count(2, 1);
        ROUNDS[WORKERS].fetch_add(1, Ordering::Relaxed);
    }
}

pub fn run(me: usize, life: u64) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    let mut config = Config::from_env()?;
    // Shorter than some of the stops, so that those end links too.
    (config.timeout, config.peer_timeout, config.connect_timeout) =
        (Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(2));
    config.transports.retain(|&transport| transport != Transport::Local || may_pull(me));
    if in_guest() {
        // Its processor is emulated.
        (config.rdma_devices, config.rdma_queue_pairs) = (vec![format!("rxe{}", me % 2)], Some(1));
        (config.timeout, config.peer_timeout, config.connect_timeout) =
            (4 * config.timeout, 4 * config.peer_timeout, 4 * config.connect_timeout);
    }
    config.secret = Some(towline::Secret::new("the soak test's secret"));
    let engine = Engine::new(config)?;
    let slot = |index: u64| {
        let (name, region) = (format!("{} {}", index / LIVES, index % LIVES), engine.alloc(SLOT)?);
        let grant = region.grant(.., Access::ReadWrite)?.publish(&name)?;
        Ok((name, region, Some(grant)))
    };
    let slots = (0..WORKERS as u64 * LIVES).map(slot).collect::<towline::Result<_>>()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        engine.listen(address(me)).await?;
        for peer in 0..WORKERS {
            tokio::spawn(transfer_with(engine.clone(), me, peer, format!("{me} {}", life % LIVES)));
        }
        tokio::spawn(revoke_slots(me, slots));
        let notifications = engine.notifications();
        tokio::spawn(async move { while notifications.recv().await.is_some() {} });
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let rounds =
                ROUNDS.iter().map(|rounds| rounds.load(Ordering::Relaxed)).min().unwrap_or(0);
            let [a, b, c, d] = COUNTS.each_ref().map(|count| count.swap(0, Ordering::Relaxed));
            println!("{rounds} {a} {b} {c} {d}");
        }
    })
}
