//! Towline moves bytes between the memory of two processes.
//!
//! One side registers a [`Region`] and makes a [`Grant`] on it. The other side starts a
//! [`Transfer`] of a [`Batch`] of blocks over a [`Connection`], and awaits it. The side that owns
//! the memory runs no code of its own while the bytes move.
//!
//! ```
//! use towline::{Access, Batch, Config, Engine};
//!
//! # futures::executor::block_on(async {
//! // The owner of the destination.
//! let decode = Engine::new(Config::from_env()?)?;
//! let cache = decode.alloc(1 << 20)?;
//! let grant = cache.grant(.., Access::Write)?.publish("kv")?;
//! let address = decode.listen("127.0.0.1:0").await?.local_addr();
//!
//! // The writer, usually in another process.
//! let prefill = Engine::new(Config::from_env()?)?;
//! let source = prefill.alloc(1 << 20)?;
//! source.copy_in(0, b"keys and values")?;
//! let peer = prefill.session(address).await?;
//! let remote = peer.lookup("kv").await?;
//! let mut batch = Batch::new();
//! batch.push(&source, 0, &remote, 4096, 4); // from, to, length
//! batch.push(&source, 9, &remote, 8192, 6);
//! peer.write(batch.notify("request 1")).await?;
//!
//! // The owner again.
//! decode.arrival("request 1").await?; // or the error of that transfer
//! grant.revoke().await?; // from here on no peer's byte can land
//! let mut values = [0; 6];
//! cache.copy_out(8192, &mut values)?;
//! assert_eq!(&values, b"values");
//! # towline::Result::<()>::Ok(()) }).unwrap();
//! ```
//!
//! The engine has its own threads, so its futures work on any executor.
//!
#![doc = include_str!("../docs/promises.md")]
#![warn(missing_docs, missing_debug_implementations)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Towline runs on 64-bit Linux only");

// `docs/architecture.md` gives the order of these layers, and `tests/layers.rs` enforces it.
#[path = "../actors/mod.rs"]
mod actors;
mod api;
mod config;
mod device;
mod error;
mod id;
mod interner;
mod library;
mod limits;
mod memory;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod model;
mod net;
mod pool;
mod protocol;
mod rpmem;
mod runtime;
mod sync;
mod transport;
pub mod weights;
mod wire;

pub use actors::{ConnectionState, PeerEvent};
pub use api::*;
pub use config::{
    AddressFamily, Allow, Config, Encryption, IoDriver, Secret, Transport, Trust, parse_size,
};
pub use device::{Gpu, GpuVendor, IpcHandle};
pub use error::{Error, ErrorKind, Result};
pub use id::EngineId;
#[cfg(feature = "metrics")]
pub use metrics::MetricsCollector;
pub use net::interface::Interface;
pub use net::ticket::Ticket;
pub use pool::{Pool, PoolInfo, PoolMap, PoolServer, Pools};
pub use protocol::{EngineStats, Fallbacks, Latency, LatencyHistogram, RailStats, Stats};
pub use rpmem::RpmemServer;
pub use wire::descriptor::{Access, Descriptor, Published};

/// Runs the Rust examples of the manual as documentation tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/connections.md")]
    struct Connections;
    #[doc = include_str!("../docs/rust-guide.md")]
    struct RustGuide;
    #[doc = include_str!("../docs/gpu.md")]
    struct Gpu;
    #[doc = include_str!("../docs/pools.md")]
    struct Pools;
    #[doc = include_str!("../docs/services.md")]
    struct Services;
    #[cfg(feature = "metrics")]
    #[doc = include_str!("../docs/monitoring.md")]
    struct Monitoring;
    #[doc = include_str!("../docs/security.md")]
    struct Security;
}
