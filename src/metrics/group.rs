//! The engines that share one metrics port.
//!
//! Each takes the lowest free number, by listening at a Unix socket named after the port and that number. The
//! name is in no file system, so it is free again as soon as its engine dies. The numbers label the metrics,
//! and so restarts add no new series.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::error::{Error, Result};
use crate::limits;
use crate::net::{fork, peer_of};
use crate::protocol::{EngineMeter, EngineStats};
use crate::wire::codec;

/// A member that takes longer than this, as a frozen one does, is left out of the scrape.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct MemberReport {
    pub(super) process: u32,
    pub(super) stats: EngineStats,
}

pub(super) struct MetricsGroup {
    port: SocketAddr,
    pub(super) number: usize,
    listener: UnixListener,
    meter: Arc<EngineMeter>,
}

fn socket_name(port: SocketAddr, number: usize) -> String {
    format!("\0towline-metrics-{port}-{number}")
}

/// Anyone on the host can reach such a socket, or take its name.
fn is_our_user(socket: &UnixStream) -> bool {
    peer_of(socket).is_ok_and(|(_, is_ours)| is_ours)
}

impl MetricsGroup {
    /// Call it inside a runtime.
    pub(super) fn join(port: SocketAddr, meter: Arc<EngineMeter>) -> Result<Self> {
        for number in 0..limits::METRICS_ENGINES {
            let name = socket_name(port, number);
            match fork::uninherited(|mark| UnixListener::bind(name).inspect(|it| mark(it))) {
                Ok(listener) => return Ok(Self { port, number, listener, meter }),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(Error::io("cannot make a Unix socket", &error)),
            }
        }
        let limit = limits::METRICS_ENGINES;
        Err(Error::over_limit(format!("at most {limit} engines can share {port}")))
    }

    fn report(&self) -> MemberReport {
        MemberReport { process: std::process::id(), stats: self.meter.snapshot() }
    }

    pub(super) async fn answer_members(&self) {
        loop {
            match self.listener.accept().await {
                Ok((mut member, _)) if is_our_user(&member) => {
                    // The report fits in the socket's buffer, so this waits for nobody.
                    let _ = member.write_all(&codec::encode_body(&self.report())).await;
                    let _ = member.shutdown().await;
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(limits::ACCEPT_PAUSE).await,
            }
        }
    }

    async fn ask(&self, number: usize) -> Option<MemberReport> {
        if number == self.number {
            return Some(self.report());
        }
        let member = UnixStream::connect(socket_name(self.port, number)).await.ok();
        let (mut member, mut bytes) =
            (member.filter(is_our_user)?.take(limits::CONTROL_BYTES as u64), Vec::new());
        tokio::time::timeout(PATIENCE, member.read_to_end(&mut bytes)).await.ok()?.ok()?;
        codec::decode_body(&bytes).ok()
    }

    /// Each member's number and report.
    pub(super) async fn gather(&self) -> Vec<(Option<usize>, MemberReport)> {
        let ask = |number| async move { Some((Some(number), self.ask(number).await?)) };
        let reports = futures::future::join_all((0..limits::METRICS_ENGINES).map(ask)).await;
        reports.into_iter().flatten().collect()
    }
}
