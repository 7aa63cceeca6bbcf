//! A reader that passes on what it has. It has a restricted listener for that alone, so its ticket reads this
//! selection of this version, and nothing else.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use super::{Answerer, answer_all, out_of_turn, send_chunks};
use crate::weights::buffers::Buffers;
use crate::weights::channel::{MessageChannel, Moving};
use crate::weights::holdings::Holdings;
use crate::weights::limits;
use crate::weights::messages::{News, ReaderRequest};
use crate::weights::payload::Placed;
use crate::weights::scope::TaskScope;
use crate::{Listener, Result};

/// A reader that asks only for news gets a reply after this long, even if there is none.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The number of readers that are connected to a fetch's sharers. It is also marked as changed by each request
/// for chunks.
pub(in crate::weights) type Uploads = watch::Sender<usize>;

#[derive(Clone)]
pub(in crate::weights) struct Sharing {
    pub(in crate::weights) placed: Arc<Placed>,
    pub(in crate::weights) holdings: watch::Receiver<Holdings>,
    pub(in crate::weights) uploads: Uploads,
    /// Ending it stops the sharing.
    pub(in crate::weights) scope: TaskScope,
}

struct StopOnDrop(Listener);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        drop(self.0.stop());
    }
}

impl Sharing {
    /// Starts to listen, and gives the request that tells the publisher, which sees us at `address`.
    pub(in crate::weights) async fn start(
        self,
        buffers: &Arc<Buffers>,
        address: IpAddr,
    ) -> Result<ReaderRequest> {
        // Behind address translation, the publisher sees an address that this host does not have.
        let address = match address {
            address if address.is_loopback() => address,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let listener =
            StopOnDrop(buffers.engine.listen_restricted(SocketAddr::new(address, 0)).await?);
        let (ticket, port) = (listener.0.ticket()?.to_string(), listener.0.local_addr().port());
        drop(self.scope.clone().spawn(self.accept_all(listener, Arc::clone(buffers))));
        Ok(ReaderRequest::Share { ticket, port })
    }

    async fn accept_all(self, listener: StopOnDrop, buffers: Arc<Buffers>) -> Result<()> {
        loop {
            let channel = MessageChannel {
                connection: listener.0.accept().await?,
                buffers: Arc::clone(&buffers),
            };
            self.uploads.send_modify(|readers| *readers += 1);
            let guest = GuestSession {
                sharing: self.clone(),
                told: None,
                room: Arc::new(Semaphore::new(1)),
            };
            drop(self.scope.spawn(async move { answer_all(&channel, guest).await }));
        }
    }
}

struct GuestSession {
    sharing: Sharing,
    /// How much of the log of holdings it has been told. `None` before its first request.
    told: Option<usize>,
    room: Arc<Semaphore>,
}

impl Answerer for GuestSession {
    const TAKES_LONG_REQUESTS: bool = false;

    async fn answer(
        &mut self,
        channel: &MessageChannel,
        request: ReaderRequest,
    ) -> Result<Vec<Moving>> {
        let ReaderRequest::Get { chunks, .. } = request else { return Err(out_of_turn()) };
        let Sharing { placed, holdings, uploads, scope } = &mut self.sharing;
        if !chunks.is_empty() {
            uploads.send_modify(|_| {});
        } else if let Some(told) = self.told {
            let _ = tokio::time::timeout(
                LONGEST_WAIT,
                holdings.wait_for(|holdings| holdings.log.len() > told),
            )
            .await;
        }
        let mut news = News::default();
        {
            let (holdings, told) = (holdings.borrow(), self.told.get_or_insert(0));
            if !chunks.iter().all(|&chunk| holdings.has(chunk)) {
                return Err(out_of_turn());
            }
            news.chunks.extend(holdings.log[*told..].iter().take(limits::NEWS));
            *told += news.chunks.len();
        }
        send_chunks((channel, scope, &self.room), placed, &chunks, news).await
    }
}

impl Drop for GuestSession {
    fn drop(&mut self) {
        self.sharing.uploads.send_modify(|readers| *readers -= 1);
    }
}
