//! Towline as a backend of NIXL, on Towline's public API. `docs/nixl.md` is its manual.
//!
//! ```text
//! NIXL ─▶ plugin/plugin.cc ─▶ abi ─▶ Agent      one engine and its listener
//!                                     ├─ Peers       a connection to each remote agent
//!                                     ├─ Memories    what is registered here, and what peers have described
//!                                     ├─ Request     one prepared transfer
//!                                     └─ Inbox       notifications, put together from their parts
//! ```

mod abi;
mod agent;
mod memories;
mod notifications;
mod peers;
mod request;
mod status;
mod version;

pub use version::check_version;
