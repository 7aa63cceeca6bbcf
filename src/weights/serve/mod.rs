//! Answers readers. A publisher and a sharer send chunks in the same way, and differ in what else they say.

mod publisher;
mod sharer;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::{Semaphore, mpsc};

pub(super) use self::publisher::accept_readers;
pub(super) use self::sharer::{Sharing, Uploads};
use super::channel::{MessageChannel, Moving, finish};
use super::limits;
use super::messages::{News, ReaderRequest};
use super::payload::{Payload, Placed};
use super::scope::TaskScope;
use crate::wire::Fault;
use crate::{Error, Result};

trait Answerer {
    const TAKES_LONG_REQUESTS: bool;

    /// Starts sending the reply.
    fn answer(
        &mut self,
        channel: &MessageChannel,
        request: ReaderRequest,
    ) -> impl Future<Output = Result<Vec<Moving>>> + Send;
}

fn start_reply(channel: &MessageChannel, reply: impl Serialize) -> Result<Vec<Moving>> {
    channel.start_sending(&Ok::<_, Fault>(reply))
}

/// Runs until the first error. A send that fails must end the connection at once, or the reader would take the
/// next message for it.
async fn answer_all<A: Answerer>(channel: &MessageChannel, mut answerer: A) -> Result<()> {
    let (started, mut sending) = mpsc::channel(limits::OPEN_REQUESTS);
    let answering = async move {
        while let Ok(place) = started.reserve().await {
            match answerer
                .answer(channel, channel.next_request(A::TAKES_LONG_REQUESTS).await?)
                .await
            {
                Ok(transfers) => place.send(transfers),
                Err(error) => {
                    tracing::debug!(%error, "a reader's request has failed");
                    place.send(channel.start_sending(&Err::<(), _>(Fault::new(&error)))?);
                    break;
                }
            }
        }
        Ok(())
    };
    let finishing = async move {
        while let Some(transfers) = sending.recv().await {
            finish(transfers).await?;
        }
        Ok(())
    };
    tokio::try_join!(answering, finishing).map(drop)
}

/// Answers `Get`.
async fn send_chunks(
    (channel, scope, own_room): (&MessageChannel, &TaskScope, &Arc<Semaphore>),
    placed: &Arc<Placed>,
    chunks: &[u32],
    news: News,
) -> Result<Vec<Moving>> {
    if chunks.len() > limits::DIRECT_CHUNKS
        || chunks.iter().any(|&chunk| chunk >= placed.selection.chunks())
    {
        return Err(Error::protocol("a request for chunks that cannot be sent"));
    }
    let room =
        if placed.stages_any_of(chunks) { channel.buffers.room(own_room).await } else { None };
    let Payload { blocks, staging, parts } = placed.lay_out(chunks, &channel.buffers)?;
    let buffer = match staging {
        Some(staging) => {
            let placed = Arc::clone(placed);
            let stage = move || {
                let mut scratch = Default::default();
                for (part, at) in parts
                    .into_iter()
                    .filter_map(|(index, at)| Some((placed.selection.part(index), at?)))
                {
                    placed.storages[part.pick].stage(&part.extent, (&staging, at), &mut scratch)?;
                }
                Ok(staging.holding(room))
            };
            Some(scope.blocking(stage).await?)
        }
        None => None,
    };
    let mut transfers = start_reply(channel, news)?;
    if !chunks.is_empty() {
        transfers.push(Moving {
            transfer: channel.connection.send(blocks).timeout(Duration::MAX),
            buffer,
        });
    }
    Ok(transfers)
}

fn out_of_turn() -> Error {
    Error::protocol("a request that is out of turn")
}
