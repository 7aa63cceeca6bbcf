//! Sockets and addresses, and how two engines prove themselves to each other.
//!
//! The actors use this for control streams, and transports use it for their own sockets. It keeps no
//! state but the allow-list and the table of links that a socket may join.

pub(crate) mod address;
pub(crate) mod allow_list;
pub(crate) mod handshake;
pub(crate) mod interface;
pub(crate) mod join;
pub(crate) mod proof;
pub(crate) mod socket;
