//! A publisher's side of each reader's connection.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{Answerer, answer_all, out_of_turn, send_chunks, start_reply};
use crate::weights::buffers::Buffers;
use crate::weights::catalog::Catalog;
use crate::weights::channel::{MessageChannel, Moving};
use crate::weights::limits;
use crate::weights::messages::{Deltas, News, ReaderRequest};
use crate::weights::scope::TaskScope;
use crate::weights::swarm::{Member, ServedVersion, Swarm};
use crate::{Error, Result, Service, Ticket};

pub(in crate::weights) async fn accept_readers(
    service: Service,
    catalog: Arc<Catalog>,
    buffers: Arc<Buffers>,
    scope: TaskScope,
) -> Result<()> {
    loop {
        let channel =
            MessageChannel { connection: service.accept().await?, buffers: Arc::clone(&buffers) };
        drop(scope.spawn(serve_reader(channel, Arc::clone(&catalog))));
    }
}

async fn serve_reader(channel: MessageChannel, catalog: Arc<Catalog>) -> Result<()> {
    let wanted = match channel.next_request(true).await? {
        ReaderRequest::Open(wanted) => wanted,
        ReaderRequest::List(name) => return channel.reply(catalog.list(name).await).await,
        _ => return channel.reply::<()>(Err(out_of_turn())).await,
    };
    let opened = tokio::select! {
        opened = catalog.open(&wanted) => opened,
        _ = channel.connection.wait_for_state(|_| false) => return Ok(()),
    };
    let served = match opened {
        Ok(served) => served,
        Err(error) => return channel.reply::<()>(Err(error)).await,
    };
    // The session holds the version's memory, so it must be dropped within the version's scope.
    let scope = served.scope.clone();
    let serving = async move {
        match &wanted.entries {
            Some(names) => channel.reply(Ok(served.version.manifest_of(names))).await?,
            None => channel.reply(Ok(&served.version.manifest)).await?,
        }
        let room = Arc::new(Semaphore::new(1));
        answer_all(
            &channel,
            ReaderSession { name: wanted.name, served, swarm: None, member: None, room },
        )
        .await
    };
    scope.run(serving).await
}

struct ReaderSession {
    name: String,
    served: Arc<ServedVersion>,
    swarm: Option<Arc<Swarm>>,
    member: Option<Member>,
    room: Arc<Semaphore>,
}

fn address_of(channel: &MessageChannel) -> Result<SocketAddr> {
    channel
        .connection
        .peer_address()
        .parse()
        .map_err(|_| Error::protocol("a reader without an address"))
}

fn deltas_from(served: &ServedVersion, swarm: &Swarm, from: usize) -> Deltas {
    let (selection, mut bytes) = (&swarm.placed.selection, 0);
    let deltas = (from..selection.parts()).take(limits::PAGE_PARTS).map_while(|index| {
        let delta = (bytes < limits::PAGE_BYTES)
            .then(|| served.version.delta_of(&selection.part(index)))?;
        bytes += delta.as_ref().map_or(0, |delta| delta.len());
        Some(delta)
    });
    deltas.collect()
}

impl Answerer for ReaderSession {
    const TAKES_LONG_REQUESTS: bool = true;

    async fn answer(
        &mut self,
        channel: &MessageChannel,
        request: ReaderRequest,
    ) -> Result<Vec<Moving>> {
        let (served, scope) = (Arc::clone(&self.served), &self.served.scope);
        match (request, self.swarm.clone()) {
            (ReaderRequest::Select(picks), earlier) => {
                if earlier.is_none() {
                    let (reader, name) = (channel.connection.peer_address(), &self.name);
                    tracing::info!(target: "towline::access", "{reader} is pulling {name:?}");
                }
                (self.swarm, self.member) =
                    (Some(scope.blocking(move || served.swarm_of(picks)).await?), None);
                start_reply(channel, address_of(channel)?.ip())
            }
            (ReaderRequest::Checksums { page }, Some(swarm)) => {
                start_reply(channel, swarm.checksums(&served, page).await?)
            }
            (ReaderRequest::Deltas { from }, Some(swarm)) => start_reply(
                channel,
                scope.blocking(move || Ok(deltas_from(&served, &swarm, from))).await?,
            ),
            (ReaderRequest::Share { ticket, port }, Some(swarm)) => {
                // A reader chooses only the port, so it cannot send the others to a third host.
                let (ticket, address) =
                    (ticket.parse::<Ticket>()?, SocketAddr::new(address_of(channel)?.ip(), port));
                self.member = Some(
                    swarm.join(format!("{ticket}@{address}").into(), address.ip().is_loopback()),
                );
                start_reply(channel, ())
            }
            (ReaderRequest::Get { chunks, reserve }, Some(swarm)) => {
                let news =
                    self.member.as_mut().map_or_else(News::default, |member| member.news(reserve));
                send_chunks((channel, scope, &self.room), &swarm.placed, &chunks, news).await
            }
            (ReaderRequest::Confirm, _) => {
                served.confirm().await?;
                start_reply(channel, ())
            }
            _ => Err(out_of_turn()),
        }
    }
}
