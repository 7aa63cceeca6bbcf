//! A proxy that holds bytes back, as a slow network would. With a wire, what is asked of any lane
//! happens to all RDMA traffic. Local lanes end at its own rings, so nothing is lent across it. For that
//! it must change a control message, and so there it ends TLS, and proves the secret to both sides.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::fs::SealFlags;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::dial_order::DialOrder;
use super::ring::{self, Ring};
use super::{LANES, SECRET, Wire, path, tls};

/// One direction of one socket. Sockets count from 0 in the order in which they connect, so a
/// link's control stream comes before its lanes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Flow {
    Up(usize),
    Down(usize),
}

impl Flow {
    pub fn lanes(direction: fn(usize) -> Flow) -> impl Iterator<Item = Flow> {
        (1..=LANES).map(direction)
    }

    pub fn first_link() -> impl Iterator<Item = Flow> {
        (0..=LANES).flat_map(|socket| [Flow::Up(socket), Flow::Down(socket)])
    }
}

const RECORDED: u64 = 256 << 10;

#[derive(Default)]
struct State {
    /// Flows that are not listed run freely.
    allowances: HashMap<Flow, u64>,
    held: HashMap<Flow, u64>,
    sockets: usize,
    holds_new_sockets: bool,
    cut: HashSet<usize>,
    /// A socket is cut once one of its flows has carried this much.
    lifetime: Option<u64>,
    /// The first `RECORDED` bytes of each flow.
    recordings: HashMap<Flow, Vec<u8>>,
    /// A bit of each of these flows is flipped once it has carried this much more.
    flips: HashMap<Flow, usize>,
}

pub struct Proxy {
    pub address: SocketAddr,
    pub wire: Option<Wire>,
    state: Arc<watch::Sender<State>>,
}

impl Proxy {
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap(), wire: None, state: Arc::default() };
        let (state, counted) = (Arc::clone(&proxy.state), Arc::downgrade(&proxy.state));
        let next_number = move || counted.upgrade().map_or(0, |state| count_socket(&state));
        let order = DialOrder::watch(proxy.address.port(), next_number);
        tokio::spawn(async move {
            loop {
                let (near, from) = listener.accept().await.unwrap();
                let socket = order.number_of(from);
                let Ok(far) = TcpStream::connect(target).await else { continue };
                near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
                match path::CURRENT.get().unwrap().transport {
                    towline::Transport::Local => {
                        drop(tokio::spawn(relay_opened(Arc::clone(&state), socket, near, far)))
                    }
                    _ => drop(tokio::spawn(relay_both(Arc::clone(&state), socket, near, far))),
                }
            }
        });
        proxy
    }

    /// Lets only `bytes` more through each of the flows. The end of a stream is held too.
    pub fn allow(&self, flows: impl IntoIterator<Item = Flow>, bytes: u64) {
        let mut flows: Vec<Flow> = flows.into_iter().collect();
        if let Some(wire) = &self.wire {
            flows.retain(|flow| matches!(flow, Flow::Up(0) | Flow::Down(0)));
            if bytes == 0 { wire.hold() } else { wire.allow(bytes) }
        }
        self.state.send_modify(|state| {
            state.allowances.extend(flows.into_iter().map(|flow| (flow, bytes)))
        });
    }

    pub fn hold(&self, flows: impl IntoIterator<Item = Flow>) {
        self.allow(flows, 0);
    }

    /// Closes both sides of these sockets, and loses what they hold.
    pub fn cut(&self, sockets: impl IntoIterator<Item = usize>) {
        self.state.send_modify(|state| {
            for socket in sockets {
                state.cut.insert(socket);
                [Flow::Up(socket), Flow::Down(socket)]
                    .iter()
                    .for_each(|flow| _ = state.allowances.remove(flow));
            }
        });
    }

    pub fn cut_each_after(&self, bytes: u64) {
        self.state.send_modify(|state| state.lifetime = Some(bytes));
    }

    /// The flow's first bytes.
    pub fn recording(&self, flow: Flow) -> Vec<u8> {
        self.state.borrow().recordings[&flow].clone()
    }

    pub fn has_carried(&self, flow: Flow) -> bool {
        self.state.borrow().recordings.contains_key(&flow)
    }

    pub fn flip_a_bit(&self, flows: impl IntoIterator<Item = Flow>, after: usize) {
        self.state
            .send_modify(|state| state.flips.extend(flows.into_iter().map(|flow| (flow, after))));
    }

    pub fn hold_control(&self) {
        self.state
            .send_modify(|state| state.allowances.extend([(Flow::Up(0), 0), (Flow::Down(0), 0)]));
    }

    /// Holds those that would replace silent lanes.
    pub fn hold_new_sockets(&self) {
        self.state.send_modify(|state| state.holds_new_sockets = true);
    }

    pub fn let_new_links_pass(&self) {
        self.state.send_modify(|state| state.holds_new_sockets = false);
        self.wire.iter().for_each(Wire::let_new_packets_pass);
    }

    pub fn release(&self) {
        self.wire.iter().for_each(Wire::release);
        self.state.send_modify(|state| state.allowances.clear());
    }

    /// Waits until at least `bytes` are stuck in flows that have used up their allowance.
    pub async fn holding(&self, bytes: u64) {
        if let Some(wire) = &self.wire {
            return wire.holding().await;
        }
        let stuck = |state: &State| -> u64 {
            state
                .allowances
                .iter()
                .filter(|(_, left)| **left == 0)
                .filter_map(|(flow, _)| state.held.get(flow))
                .sum()
        };
        self.state.subscribe().wait_for(|state| stuck(state) >= bytes).await.unwrap();
    }

    pub async fn drained(&self) {
        self.state
            .subscribe()
            .wait_for(|state| state.held.values().all(|&held| held == 0))
            .await
            .unwrap();
    }

    pub fn sockets(&self) -> usize {
        self.state.borrow().sockets
    }
}

fn count_socket(state: &watch::Sender<State>) -> usize {
    let mut socket = 0;
    state.send_modify(|state| {
        (socket, state.sockets) = (state.sockets, state.sockets + 1);
        if state.holds_new_sockets {
            state.allowances.extend([(Flow::Up(socket), 0), (Flow::Down(socket), 0)]);
        }
    });
    socket
}

async fn relay_opened(
    state: Arc<watch::Sender<State>>,
    socket: usize,
    near: TcpStream,
    far: TcpStream,
) -> std::io::Result<()> {
    let mut far =
        TlsConnector::from(Arc::clone(&tls::CLIENT)).connect(tls::any_name(), far).await?;
    let mut near = TlsAcceptor::from(Arc::clone(&tls::SERVER)).accept(near).await?;
    let bindings = [tls::binding(near.get_ref().1), tls::binding(far.get_ref().1)];
    let proved_anew = |mut message: Vec<u8>, role, from: usize| {
        let [old, new] =
            [from, 1 - from].map(|side| tls::proof(SECRET.as_bytes(), role, &bindings[side], &[]));
        if let Some(at) = message.windows(old.len()).position(|window| window == old) {
            message[at..][..new.len()].copy_from_slice(&new);
        }
        message
    };
    far.write_all(&proved_anew(ring::read_message(&mut near).await?, "towline dialler", 0)).await?;
    near.write_all(&proved_anew(ring::read_message(&mut far).await?, "towline listener", 1))
        .await?;
    relay_both(state, socket, TlsStream::from(near), TlsStream::from(far)).await;
    Ok(())
}

/// Makes a `Welcome` name a Unix socket of ours.
fn divert_local_socket(state: &Arc<watch::Sender<State>>, bytes: &mut [u8]) {
    const KEY: &[u8] = b"\xa6socket\xc4\x10";
    let Some(at) = bytes.windows(KEY.len()).position(|window| window == KEY) else { return };
    let name = &mut bytes[at + KEY.len()..][..16];
    let (real, state) = (ring::local_socket_path(name), Arc::clone(state));
    name[0] ^= 1;
    let listener = UnixListener::bind(ring::local_socket_path(name)).unwrap();
    tokio::spawn(async move {
        // The dialler's trial comes first, and is not counted.
        for is_lane in (0..).map(|knock| knock > 0) {
            let (near, _) = listener.accept().await.unwrap();
            let socket = if is_lane { count_socket(&state) } else { 0 };
            tokio::spawn(relay_lane(Arc::clone(&state), socket, near, real.clone()));
        }
    });
}

async fn relay_lane(
    state: Arc<watch::Sender<State>>,
    socket: usize,
    mut near: UnixStream,
    real: String,
) -> std::io::Result<()> {
    let join = ring::read_message(&mut near).await?;
    let mut far = UnixStream::connect(real).await?;
    far.write_all(&join).await?;
    let theirs = ring::receive_file(&near).await?;
    let ours = ring::memory_file(ring::FILE_BYTES, SealFlags::SHRINK);
    ring::send_file(&far, &ours)?;
    near.write_all(&ring::read_message(&mut far).await?).await?;
    relay_both(state, socket, Ring::start(near, &theirs, 1).1, Ring::start(far, &ours, 0).1).await;
    Ok(())
}

async fn relay_both<S: AsyncRead + AsyncWrite>(
    state: Arc<watch::Sender<State>>,
    socket: usize,
    near: S,
    far: S,
) {
    let ((near_in, near_out), (far_in, far_out)) = (tokio::io::split(near), tokio::io::split(far));
    let up = relay(Arc::clone(&state), Flow::Up(socket), near_in, far_out);
    let down = relay(Arc::clone(&state), Flow::Down(socket), far_in, near_out);
    let mut state = state.subscribe();
    tokio::select! {
        _ = async { tokio::join!(up, down) } => {}
        _ = async { state.wait_for(|state| state.cut.contains(&socket)).await.is_ok() } => {}
    }
}

async fn relay(
    state: Arc<watch::Sender<State>>,
    flow: Flow,
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) {
    let (queue, mut queued) = mpsc::unbounded_channel();
    let take = async {
        let (queue, mut chunk, mut carried) = (queue, vec![0; 64 << 10], 0);
        while let Ok(len @ 1..) = from.read(&mut chunk).await {
            if carried < 1024 {
                divert_local_socket(&state, &mut chunk[..len]);
            }
            state.send_modify(|state| {
                *state.held.entry(flow).or_default() += len as u64;
                if carried < RECORDED {
                    state.recordings.entry(flow).or_default().extend(&chunk[..len]);
                }
                match state.flips.remove(&flow) {
                    Some(at) if at < len => chunk[at] ^= 1,
                    later => state.flips.extend(later.map(|at| (flow, at - len))),
                }
                let (Flow::Up(socket) | Flow::Down(socket)) = flow;
                state
                    .cut
                    .extend(state.lifetime.is_some_and(|bytes| carried > bytes).then_some(socket));
            });
            carried += len as u64;
            if state.borrow().lifetime.is_some() {
                tokio::task::yield_now().await;
            }
            queue.send(chunk[..len].to_vec()).unwrap();
        }
    };
    let give = async {
        let open = async || {
            drop(state.subscribe().wait_for(|state| state.allowances.get(&flow) != Some(&0)).await)
        };
        while let Some(chunk) = queued.recv().await {
            let mut rest = chunk.as_slice();
            while !rest.is_empty() {
                open().await;
                let mut len = rest.len() as u64;
                state.send_modify(|state| {
                    if let Some(left) = state.allowances.get_mut(&flow) {
                        len = len.min(*left);
                        *left -= len;
                    }
                });
                let _ = to.write_all(rest.split_off(..len as usize).unwrap()).await;
                let _ = to.flush().await;
                state.send_modify(|state| *state.held.get_mut(&flow).unwrap() -= len);
            }
        }
        open().await;
        let _ = to.shutdown().await;
    };
    tokio::join!(take, give);
}
