//! The passive end of a benchmark, and the requests that it takes as notifications.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use towline::{Access, Config, Descriptor, Engine, EngineId, Grant, Notification, Region};

use super::workload::{Layout, Memory};
use crate::cli::terminal::{say, say_ticket};

/// Published so that a client can tell a benchmark target from any other engine.
pub const MARKER: &str = "towline bench 2";

/// The most clients at once. Each has a pool of its own, so that they cannot spoil each other's bytes.
const CLIENTS: usize = 8;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Fill {
        layout: Layout,
        seed: u64,
    },
    Verify {
        layout: Layout,
        seed: u64,
    },
    /// Asks the target to allocate the client's pool. It is a client's first request.
    Pool {
        memory: Memory,
    },
}

/// The client's pool, or what went wrong.
pub type Reply = Result<Descriptor, String>;

pub async fn run(config: Config, address: &str, gives_ticket: bool) -> Result<()> {
    // The pools are dropped after the engine, so that a peer hears that we have stopped, and not that a
    // grant was revoked.
    let mut pools = HashMap::new();
    let engine = Engine::new(config)?;
    let _marker = engine.alloc(0)?.grant(.., Access::Read)?.publish(MARKER)?;
    let listener = engine.listen(address).await?;
    say(format_args!("waiting for `towline bench` on {}", listener.local_addr()))?;
    if gives_ticket {
        say_ticket(&listener)?;
    }
    let notifications = engine.notifications();
    while let Some(notification) = notifications.recv().await {
        match notification {
            Notification::Arrived { peer, connection, payload, .. } => {
                let reply: Reply = carry_out(&engine, &mut pools, peer, &payload)
                    .map_err(|error| format!("{error:#}"));
                connection.notify(rmp_serde::to_vec_named(&reply)?).detach().await;
            }
            Notification::PeerLost { peer, .. } => drop(pools.remove(&peer)),
            _ => {}
        }
    }
    bail!("the engine has stopped")
}

fn carry_out(
    engine: &Engine,
    pools: &mut HashMap<EngineId, (Region, Grant)>,
    peer: EngineId,
    request: &[u8],
) -> Result<Descriptor> {
    let request = rmp_serde::from_slice(request).context("the request is from another version")?;
    if let Request::Pool { memory } = request {
        ensure!(pools.len() < CLIENTS, "it is serving {CLIENTS} benchmarks already");
        let pool = memory.pool(engine)?;
        let grant = pool.grant(.., Access::ReadWrite)?;
        pools.insert(peer, (pool, grant));
    }
    let (pool, grant) = pools.get(&peer).context("it has no pool for this client")?;
    if let Request::Fill { layout, .. } | Request::Verify { layout, .. } = &request {
        layout.shape.check()?;
    }
    match request {
        Request::Fill { layout, seed } => layout.fill(pool, seed)?,
        Request::Verify { layout, seed } => layout.verify(pool, seed)?,
        Request::Pool { .. } => {}
    }
    Ok(grant.descriptor())
}
