//! What only the verbs transport has, and its counterparts of the scenarios about TCP lanes.

pub mod devices;
pub mod direct;
pub mod fences;
pub mod gpu;
pub mod libfabric;
pub mod mock_peer;
pub mod rails;
pub mod stuck;
pub mod topology;
