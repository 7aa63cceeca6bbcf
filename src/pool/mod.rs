//! Durable pools: files on another machine, which a client maps, writes and commits.
//!
//! ```text
//! Pools ── requests and replies, as messages ──▶ PoolServer
//!  └─ Pool                                        └─ Session, one for each client
//!      └─ PoolMap ── READ and WRITE ──▶               ├─ a region for each map
//!                                                     └─ Backing: pwrite, then a shared fdatasync
//! ```
//!
//! Both ends use only the engine's public API, and the wire's encoding.

mod backing;
mod calls;
mod client;
mod folder;
mod messages;
mod names;
pub(crate) mod permissions;
mod server;
mod session;

pub(crate) use backing::Backing;
pub use client::{Pool, PoolInfo, PoolMap, Pools};
pub use names::PUSH_STATE;
pub(crate) use names::{PUSHED_FOLDER_MARK, check_name};
pub use server::PoolServer;
