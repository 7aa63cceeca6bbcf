//! A connection actor's sockets while it has a peer: the control stream, the lanes, and verbs.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use serde::Serialize;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use super::answers::Answers;
use super::handshake::Established;
use super::lanes::Lanes;
use super::registry::Registration;
use super::{Context, Handle};
use crate::config::Transport;
use crate::error::{Error, ErrorKind, Result};
use crate::id::EngineId;
use crate::limits;
use crate::protocol::{Protocol, Shape, Slice};
use crate::transport::lane::Stream;
use crate::transport::verbs;
use crate::wire::codec;
use crate::wire::control::Control;
use crate::wire::handshake::Answer;

/// The least that one read asks for, and about what an idle connection keeps for each direction.
const CHUNK: usize = 4096;
/// How long closing waits for a peer that is not reading.
const FAREWELL: Duration = Duration::from_millis(100);

pub(super) struct Link {
    pub(super) peer: EngineId,
    lanes: Lanes,
    verbs: Option<verbs::Link>,
    answers: Answers,
    /// How the lanes want their slices.
    lane_shape: Shape,
    /// What the lanes run over.
    under_lanes: Transport,
    control: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// How much of `outgoing` is written.
    written: usize,
    /// Writing has failed. The peer's last words may still be there to read, so reading decides.
    mute: bool,
    registration: Registration,
}

impl Link {
    pub(super) fn open(
        context: &Arc<Context>,
        handle: &Handle,
        worker: usize,
        established: Established,
    ) -> Result<Self> {
        let dialled = established.is_dialled();
        let Established { card, transport, control, lanes, renewal, registration, .. } =
            established;
        registration.check_current()?;
        let control = TcpStream::from_std(control).map_err(broken)?;
        let within_process = lanes.iter().any(Stream::is_within_process);
        let lanes = Lanes::new(context, handle, worker, renewal, lanes);
        let fabric = context.transports.fabric.as_ref().filter(|_| transport == Transport::Verbs);
        let mut verbs = fabric.map(|fabric| {
            verbs::Link::new(
                fabric,
                &handle.ledger,
                &context.accept_runtime,
                card.nics,
                !lanes.is_empty(),
            )
        });
        if let Some(verbs) = verbs.as_mut().filter(|_| dialled) {
            verbs.begin(Instant::now());
        }
        let lane_shape = Shape {
            shards: lanes.len(),
            width: lanes.len().saturating_sub(1),
            slice_bytes: context.config.tcp_slice_size,
            window: context.config.tcp_window,
            within_process,
        };
        let (incoming, outgoing, written, mute) = Default::default();
        let mut link = Self {
            peer: card.engine,
            lanes,
            verbs,
            answers: Answers::new(Arc::clone(&context.grants), context.accept_runtime.clone()),
            lane_shape,
            under_lanes: if transport == Transport::Local { transport } else { Transport::Tcp },
            control,
            incoming,
            outgoing,
            written,
            mute,
            registration,
        };
        if !dialled {
            link.queue(&Answer::Ready {});
        }
        Ok(link)
    }

    /// Only a peer that breaks the protocol loses its link with its lane.
    pub(super) fn lane_lost(
        &mut self,
        lane: usize,
        generation: u32,
        error: Error,
        now: Instant,
    ) -> Result<()> {
        if error.kind() == ErrorKind::Protocol {
            return Err(error);
        }
        tracing::debug!(lane, %error, "lane lost");
        self.lanes.replace(lane, Some(generation), now);
        Ok(())
    }

    /// That of the transport which carries our own slices now.
    pub(super) fn shape(&self) -> Shape {
        match &self.verbs {
            Some(verbs) if self.lanes.is_empty() || verbs.has_rail() => {
                verbs.shape(self.lanes.len())
            }
            _ => self.lane_shape,
        }
    }

    /// Verbs must see every slice.
    pub(super) fn has_shortcut(&self) -> bool {
        self.verbs.is_none()
    }

    /// The one that carries the bytes now.
    pub(super) fn transport(&self) -> Transport {
        match &self.verbs {
            Some(verbs) if self.lanes.is_empty() || verbs.is_in_use() => Transport::Verbs,
            _ => self.under_lanes,
        }
    }

    /// When `dispatch` must next be called.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.verbs
            .as_ref()
            .and_then(verbs::Link::wake_at)
            .into_iter()
            .chain(self.lanes.wake_at())
            .min()
    }

    /// Tells the protocol all that has come from the peer. An error ends the link.
    pub(super) fn report(&mut self, protocol: &mut Protocol, now: Instant) -> Result<()> {
        self.registration.check_current()?;
        for message in self.read()? {
            let message = message?;
            protocol.heard(now);
            let unhandled = match &mut self.verbs {
                Some(verbs) => verbs.receive(message, now)?,
                None => Some(message),
            };
            match unhandled {
                Some(Control::LaneLost { lane, generation }) => {
                    self.lanes.replace(lane.into(), Some(generation), now)
                }
                Some(message) => protocol.receive(message, now)?,
                None => {}
            }
        }
        for (index, heard_at) in self.lanes.heard_at().enumerate() {
            heard_at.inspect(|&at| protocol.observe(index, at));
        }
        protocol.reshape(self.shape());
        match &mut self.verbs {
            Some(verbs) => verbs.report(protocol, now),
            None => protocol.link_ready(now),
        }
        Ok(())
    }

    /// Starts the outbox's slices, and adds what verbs has to say. An error ends the link.
    pub(super) fn dispatch(&mut self, protocol: &mut Protocol, now: Instant) -> Result<()> {
        let (drained, out) = (protocol.has_drained(), &mut protocol.out);
        out.control.append(&mut self.answers.ready);
        out.questions.drain(..).try_for_each(|question| self.answers.begin(question))?;
        out.stuck_lanes.drain(..).for_each(|lane| self.lanes.replace(lane, None, now));
        self.lanes.advance(&mut out.control, drained, now)?;
        let post = |slice: Slice| self.lanes.post(slice);
        match &mut self.verbs {
            Some(verbs) => {
                if std::mem::take(&mut out.has_abandoned) {
                    verbs.abandon_ended(now);
                }
                out.slices.drain(..).for_each(|slice| verbs.post(slice));
                verbs.advance(&mut out.control, now)?.for_each(post);
            }
            None => out.slices.drain(..).for_each(post),
        }
        Ok(())
    }

    /// Cancel-safe.
    pub(super) async fn ready(&mut self) {
        let writing = !self.outgoing.is_empty();
        let interest =
            if writing { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.verbs.as_mut().map_or(Poll::Pending, |verbs| verbs.poll(cx))) => {}
            () = poll_fn(|cx| self.lanes.poll(cx)) => {}
            () = poll_fn(|cx| self.answers.poll(cx)) => {}
            // An error shows again in `read`.
            _ = self.control.ready(interest) => {}
        }
    }

    /// Reads once, without waiting, and gives each whole message, up to the first that is malformed.
    fn read(&mut self) -> Result<Vec<Result<Control>>> {
        self.incoming.reserve(CHUNK);
        let full = match self.control.try_read_buf(&mut self.incoming) {
            Ok(0) => {
                return Err(Error::new(
                    ErrorKind::ConnectionLost,
                    "the peer has gone: its connection closed",
                ));
            }
            Ok(_) => self.incoming.len() == self.incoming.capacity(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(Vec::new()),
            Err(error) => return Err(broken(error)),
        };
        let mut rest = self.incoming.as_slice();
        let mut messages: Vec<Result<Control>> = Vec::new();
        while messages.last().is_none_or(Result::is_ok)
            && let Some(message) = codec::decode(&mut rest).transpose()
        {
            messages.push(message);
        }
        self.incoming.drain(..self.incoming.len() - rest.len());
        if self.incoming.is_empty() && !full {
            self.incoming.shrink_to(CHUNK);
        }
        Ok(messages)
    }

    pub(super) fn queue(&mut self, message: &impl Serialize) {
        if !self.mute {
            codec::encode(message, &mut self.outgoing);
        }
    }

    /// Writes what it can without waiting.
    pub(super) fn write(&mut self) -> Result<()> {
        while self.written < self.outgoing.len() {
            match self.control.try_write(&self.outgoing[self.written..]) {
                Ok(len) => self.written += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => (self.mute, self.written) = (true, self.outgoing.len()),
            }
        }
        let backlog = self.outgoing.len() - self.written;
        if backlog <= self.written {
            self.outgoing.drain(..std::mem::take(&mut self.written));
        }
        if backlog == 0 {
            self.outgoing.shrink_to(CHUNK);
        } else if backlog > limits::CONTROL_BACKLOG {
            return Err(Error::protocol("the peer keeps asking and reads no answers"));
        }
        Ok(())
    }

    /// Sends what is queued, and stops the transports. Afterwards no byte of this link can land.
    pub(super) async fn close(mut self) {
        // The farewell goes first, but a peer that does not read it must delay no fence.
        let farewell = self.control.write_all(&self.outgoing[self.written..]);
        let _ = futures::join!(
            tokio::time::timeout(FAREWELL, farewell),
            self.lanes.stop(),
            OptionFuture::from(self.verbs.map(verbs::Link::stop)),
        );
        drop(self.registration);
    }
}

fn broken(error: io::Error) -> Error {
    Error::new(ErrorKind::ConnectionLost, format!("the connection broke: {error}"))
}
