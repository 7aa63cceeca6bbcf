//! Sockets and addresses, TLS, and how two engines prove themselves to each other.
//!
//! The actors use this for control streams, and transports use it for their own sockets.

mod acceptor;
mod address;
mod allow_list;
mod credentials;
mod crypto;
mod destination;
pub(crate) mod fork;
pub(crate) mod handshake;
pub(crate) mod interface;
mod join;
mod key_file;
mod proof;
mod same_user;
pub(crate) mod socket;
pub(crate) mod ticket;
pub(crate) mod tls;
mod warnings;

pub(crate) use self::acceptor::{Acceptor, NotAccepted};
pub(crate) use self::address::{Address, unmapped};
pub(crate) use self::allow_list::{AllowList, AllowPermit};
pub(crate) use self::credentials::Credentials;
pub(crate) use self::destination::Destination;
pub(crate) use self::interface::Interface;
pub(crate) use self::join::{JoinSocket, JoinToken, Joining, Joins};
pub(crate) use self::proof::{Binding, Statement};
pub(crate) use self::same_user::peer_of;
pub(crate) use self::ticket::Ticket;
pub(crate) use self::warnings::Warnings;
