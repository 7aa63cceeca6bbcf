//! A decode service takes KV blocks from a prefill service, under a grant for each request.
//!
//! ```sh
//! cargo run --release --example kv_handoff
//! ```
//!
//! Both run in one process here, each with its own engine, and talk only over the network. The
//! request and the descriptor travel as notifications; any RPC system would do as well.

use std::error::Error;
use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use towline::{Access, Batch, Config, Connection, Descriptor, Engine, Notification, Region};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK: u64 = 32 << 10;
const BLOCKS_PER_REQUEST: u64 = 256;
const SLOT: u64 = BLOCK * BLOCKS_PER_REQUEST;
const REQUESTS: u64 = 8;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Decode to prefill: compute this prompt, and put its blocks there.
#[derive(Serialize, Deserialize)]
struct Order {
    request: u64,
    destination: Descriptor,
}

/// Stands in for the model.
fn block_of(request: u64, index: u64) -> Vec<u8> {
    (request << 32 | index).to_le_bytes().repeat(BLOCK as usize / 8)
}

async fn prefill(engine: Engine) -> Result<()> {
    let mut notifications = engine.notifications();
    while let Some(notification) = notifications.next().await {
        if let Notification::Arrived { connection, payload, .. } = notification {
            let (engine, order) = (engine.clone(), rmp_serde::from_slice(&payload)?);
            tokio::spawn(async move {
                if let Err(error) = fulfil(&engine, &connection, order).await {
                    eprintln!("prefill: {error}");
                }
            });
        }
    }
    Ok(())
}

async fn fulfil(engine: &Engine, decode: &Connection, order: Order) -> Result<()> {
    let (pages, mut batch) = (engine.alloc(SLOT)?, Batch::new());
    for index in 0..BLOCKS_PER_REQUEST {
        // A paged cache keeps a request's blocks wherever there was room.
        let page = index * 37 % BLOCKS_PER_REQUEST * BLOCK;
        pages.copy_in(page, &block_of(order.request, index))?;
        batch.push(&pages, page, &order.destination, index * BLOCK, BLOCK);
    }
    decode.write(batch.notify(order.request.to_le_bytes())).await?;
    Ok(())
}

async fn decode(cache: &Region, prefill: &Connection, request: u64) -> Result<()> {
    let slot = request * SLOT;
    let grant = cache.grant(slot..slot + SLOT, Access::Write)?;
    let handoff = async {
        prefill
            .notify(rmp_serde::to_vec(&Order { request, destination: grant.descriptor() })?)
            .await?;
        // It fails if this request's transfer does, or if this peer is lost.
        let arrival = prefill.arrival(request.to_le_bytes());
        Result::Ok(tokio::time::timeout(TIMEOUT, arrival).await??)
    };
    let outcome = handoff.await;
    // However that ended, the slot is ours alone after this, even if prefill was only frozen.
    grant.revoke().await?;
    outcome?;

    let mut block = vec![0; BLOCK as usize];
    for index in 0..BLOCKS_PER_REQUEST {
        cache.copy_out(slot + index * BLOCK, &mut block)?;
        if block != block_of(request, index) {
            return Err(format!("request {request}: block {index} is wrong").into());
        }
    }
    println!("request {request}: {BLOCKS_PER_REQUEST} blocks in place");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let prefill_engine = Engine::new(Config::from_env()?)?;
    let address = prefill_engine.listen("127.0.0.1:0").await?.local_addr();
    tokio::spawn(prefill(prefill_engine));

    let engine = Engine::new(Config::from_env()?)?;
    let (cache, peer) = (engine.alloc(REQUESTS * SLOT)?, engine.session(address).await?);
    let requests = (0..REQUESTS).map(|request| decode(&cache, &peer, request));
    futures::future::try_join_all(requests).await?;
    println!("{} MiB received", peer.stats().bytes_received >> 20);
    Ok(())
}
