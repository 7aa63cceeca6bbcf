//! Serves engines' statistics to Prometheus.
//!
//! A scraper wants one address for a pod or a host, where there may be a process for each GPU. So every engine
//! with the same `TOWLINE_METRICS` listens at that one port, and the kernel gives each scrape to any of them.
//! That engine asks the others for their numbers, through `group`, and answers for all. None is in charge, so any
//! may die.

mod group;
mod series;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use self::group::MetricsGroup;
pub use self::series::MetricsCollector;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::limits;
use crate::net::{Acceptor, Address, socket};
use crate::protocol::EngineMeter;
use crate::runtime::task;

/// A scraper that takes longer than this is cut off, so that it cannot keep the others out.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);
/// hyper's least buffer, which bounds a request's headers.
const HEADER_BYTES: usize = 8192;
const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
const NO_DESCRIPTOR: &[u8] = b"HTTP/1.1 503 Too many open files\r\ncontent-length: 0\r\n\r\n";

/// Starts serving, if the settings ask for that. It lasts as long as the runtime.
pub(crate) fn serve(config: &Config, runtime: &Handle, meter: &Arc<EngineMeter>) -> Result<()> {
    let Some(typed) = &config.metrics else { return Ok(()) };
    let in_setting = |error: Error| error.with_message(format!("TOWLINE_METRICS: {error}"));
    let address = Address::parse(typed).and_then(|address| address.resolve_blocking(config));
    let (address, _entered) = (address.map_err(in_setting)?, runtime.enter());
    let bind = || {
        let socket = socket::configured(config, address)?;
        socket.set_reuseport(true)?;
        let acceptor = Acceptor::bind(socket, address, NO_DESCRIPTOR)?;
        acceptor.address().map(|bound| (acceptor, bound))
    };
    let cannot_listen = |error| Error::io(format_args!("cannot listen on {address}"), &error);
    let (acceptor, address) = bind().map_err(cannot_listen).map_err(in_setting)?;
    let group = MetricsGroup::join(address, Arc::clone(meter)).map_err(in_setting)?;
    tracing::info!(%address, engine = group.number, "serving metrics");
    let group = Arc::new(group);
    let own = Arc::clone(&group);
    task::spawn(runtime, "metrics group", async move { own.answer_members().await });
    task::spawn(runtime, &format!("metrics {address}"), accept_all(acceptor, group));
    Ok(())
}

async fn accept_all(mut acceptor: Acceptor, group: Arc<MetricsGroup>) {
    let room = Arc::new(Semaphore::new(limits::SCRAPERS));
    while let Ok(place) = Arc::clone(&room).acquire_owned().await {
        let Ok((scraper, from)) = acceptor.accept().await else { continue };
        let group = Arc::clone(&group);
        task::spawn(&Handle::current(), &format!("scrape {from}"), async move {
            answer(scraper, &group).await;
            drop(place);
        });
    }
}

async fn answer(scraper: TcpStream, group: &MetricsGroup) {
    let respond = |request: Request<_>| async move {
        let response = match request.uri().path() {
            "/" | "/metrics" => {
                let text = series::text_of(group.gather().await);
                Response::builder().header(CONTENT_TYPE, FORMAT).body(text)
            }
            _ => Response::builder().status(StatusCode::NOT_FOUND).body("See /metrics.\n".into()),
        };
        Ok::<_, Infallible>(response.expect("the header and the status are valid"))
    };
    let mut http = hyper::server::conn::http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(HEADER_BYTES);
    let served = http.serve_connection(TokioIo::new(scraper), hyper::service::service_fn(respond));
    let _ = tokio::time::timeout(SCRAPE_TIMEOUT, served).await;
}
