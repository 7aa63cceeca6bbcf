//! Sockets and addresses, and how two engines prove themselves to each other.
//!
//! The actors use this for control streams, and transports use it for their own sockets. It keeps no
//! state but the allow-list and the table of links that a socket may join.

mod address;
mod allow_list;
pub(crate) mod handshake;
pub(crate) mod interface;
mod join;
mod proof;
pub(crate) mod socket;

pub(crate) use self::address::{Address, unmapped};
pub(crate) use self::allow_list::{AllowList, AllowPermit};
pub(crate) use self::interface::Interface;
pub(crate) use self::join::{JoinToken, Joining, Joins};
pub(crate) use self::proof::Statement;
