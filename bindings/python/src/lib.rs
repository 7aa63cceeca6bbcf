//! `towline._native`. The Python files in `towline/` give it its public shape.
//!
//! No engine thread ever runs Python code or waits for the GIL. Wakers only signal an eventfd or unpark a
//! thread, and buffers that an engine thread drops are released later, by Python. That is why the
//! interpreter can exit with transfers in flight.

mod batch;
mod blocking;
#[path = "../../../src/cli/mod.rs"]
mod cli;
mod collector;
mod connection;
mod descriptor;
mod doorbell;
mod engine;
mod errors;
mod event;
mod fork;
mod listener;
mod mooncake;
mod numbers;
mod operation;
mod owner;
mod peer_events;
mod pools;
mod region;
mod table;
mod tensors;
mod transfer;
mod weights;

#[pyo3::pymodule(name = "_native", gil_used = true)]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::Batch,
        connection::Connection,
        descriptor::Descriptor,
        doorbell::Doorbell,
        engine::Engine,
        errors::set_error_classes,
        event::GpuEvent,
        fork::after_fork,
        listener::{ConnectRequest, Listener},
        mooncake::{Mooncake, devices},
        operation::Operation,
        owner::take_released,
        peer_events::PeerEvents,
        pools::{Pool, PoolMap, PoolServer, Pools},
        region::{Grant, Region},
        table::BlockTable,
        tensors::Tensors,
        transfer::Transfer,
        weights::{Description, Fetched, Publication, Weights},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The plugin's Rust half is linked into this library, so that the wheel holds the engine only once.
    #[pyfunction]
    fn check_nixl(library: std::path::PathBuf) -> PyResult<()> {
        crate::errors::OrRaise::or_raise(towline_nixl::check_version(&library))
    }

    /// Runs the `towline` command, and gives its exit status.
    #[pyfunction]
    fn command_line(py: Python<'_>, program: Vec<OsString>, words: Vec<OsString>) -> u8 {
        py.detach(|| crate::cli::main(&program, words))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::collector::guard_classes(module)
    }
}
