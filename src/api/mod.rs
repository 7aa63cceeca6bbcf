//! The types that programs hold, with a file for each.
//!
//! They are thin handles. They check their arguments, and pass the work to the actors or to `memory`.
//! Any thread may call them, and their futures work on any executor.

mod arrival;
mod batch;
mod blocking;
mod connect;
mod connection;
mod engine;
mod gpu_event;
mod grant;
mod listener;
mod notification;
mod peer_event;
mod published_file;
mod rdma_port;
mod region;
mod service;
mod strided;
mod table;
mod transfer;

pub use self::arrival::{Arrival, Sender};
pub use self::batch::{Batch, Blocks};
pub use self::blocking::wait_for;
pub use self::connect::{ConnectOptions, ConnectRequest};
pub use self::connection::Connection;
pub use self::engine::{Engine, RegisterError, Registered};
pub use self::gpu_event::GpuEvent;
pub use self::grant::Grant;
pub(crate) use self::grant::check_name;
pub use self::listener::Listener;
pub use self::notification::{Notification, Notifications};
pub use self::peer_event::PeerEvents;
pub use self::published_file::PublishedFile;
pub use self::rdma_port::{RdmaGid, RdmaPort};
pub use self::region::{Allocation, Region};
pub use self::service::Service;
pub use self::strided::Stride;
pub use self::table::BlockTable;
pub use self::transfer::{Progress, Transfer};
