//! Where a dialler is sent: to an address, or to a ticket. `TICKET@HOST:PORT` is a ticket whose listener
//! is reached at another address, such as a forwarded port.

use std::fmt;
use std::net::SocketAddr;

use super::address::Address;
use super::ticket::Ticket;
use crate::config::Config;
use crate::error::Result;
use crate::runtime::BlockingPool;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    Address(Address),
    Ticket(Ticket, Option<Address>),
}

impl Destination {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        match text.split_once('@') {
            _ if !Ticket::is_meant(text) => Address::parse(text).map(Self::Address),
            Some((ticket, at)) => Ok(Self::Ticket(ticket.parse()?, Some(Address::parse(at)?))),
            None => Ok(Self::Ticket(text.parse()?, None)),
        }
    }

    pub(crate) fn ticket(&self) -> Option<&Ticket> {
        let Self::Ticket(ticket, _) = self else { return None };
        Some(ticket)
    }

    /// Best first, and at least one.
    pub(crate) async fn resolve(
        &self,
        config: &Config,
        pool: &BlockingPool,
    ) -> Result<Vec<SocketAddr>> {
        match self {
            Self::Address(address) | Self::Ticket(_, Some(address)) => {
                address.resolve(config, pool).await
            }
            Self::Ticket(ticket, None) => {
                let first = Address::from(ticket.addresses[0]);
                first.usable(Ok(ticket.addresses.iter().copied()), config)
            }
        }
    }
}

/// A ticket shows as its first address, so that this is safe to log.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) | Self::Ticket(_, Some(address)) => address.fmt(f),
            Self::Ticket(ticket, None) => ticket.addresses[0].fmt(f),
        }
    }
}
