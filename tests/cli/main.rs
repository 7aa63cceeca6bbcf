//! The `towline` command, as a user runs it.

mod bench;
mod devices;
mod folders;
mod operating;
mod pull;
mod push;
mod rdma;
mod support;
mod usage;
