//! `libflagcx.so`: FlagCX's point-to-point interface, on Towline. `docs/flagcx.md` is its manual.
//!
//! `abi` turns the caller's pointers into Rust values, and holds all the `unsafe`. The rest is the
//! behaviour.

mod abi;
mod accept_queue;
mod conn;
mod desc;
mod engine;
mod failures;
mod handles;
mod ipc;
mod network;
mod notifs;
mod settings;
