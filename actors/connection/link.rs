//! All the I/O of a connection while it has a peer: the control stream, and the data paths.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use super::answers::Answers;
use super::control::ControlStream;
use crate::actors::context::EngineContext;
use crate::actors::messages::Established;
use crate::actors::registry::LinkEntry;
use crate::config::Transport;
use crate::error::Result;
use crate::id::EngineId;
use crate::net::{AllowPermit, JoinToken};
use crate::protocol::{ConnectionShared, Protocol};
use crate::transport::Paths;
use crate::wire::{Answer, Control};

pub(super) struct Link {
    pub(super) peer: EngineId,
    pub(super) control: ControlStream,
    pub(super) paths: Paths,
    pub(super) left_out: Vec<(Transport, String)>,
    answers: Answers,
    _admission: Option<(AllowPermit, JoinToken)>,
    /// Last, since a link that supersedes this one goes on as soon as it is dropped.
    entry: LinkEntry,
}

impl Link {
    pub(super) fn open(
        context: &Arc<EngineContext>,
        shared: &Arc<ConnectionShared>,
        worker: usize,
        link: Established,
    ) -> Result<Self> {
        link.entry.check_current()?;
        let mut control = ControlStream::new(link.control)?;
        control.write(link.admission.is_some().then_some(Answer::Ready {}))?;
        // Doing without a transport that this end lacks is ordinary, and so is a peer on another host.
        let better = context.transports.iter().take_while(|(it, _)| *it != link.paths[0].0);
        for (transport, _) in better.filter(|(transport, _)| transport.is_rdma()) {
            let reason = link.left_out.iter().find(|it| it.0 == transport).map(|it| &it.1);
            tracing::info!(peer = %shared.peer, reason, "a connection does without {transport}");
        }
        let (paths, answers) =
            (Paths::open(link.paths, shared, worker), Answers::new(context, &shared.peer));
        Ok(Self {
            peer: link.peer,
            control,
            paths,
            answers,
            left_out: link.left_out,
            _admission: link.admission,
            entry: link.entry,
        })
    }

    /// Tells the protocol all that has come from the peer. An error ends the link.
    pub(super) fn report(&mut self, protocol: &mut Protocol, now: Instant) -> Result<()> {
        self.entry.check_current()?;
        self.control.read(|message| {
            protocol.heard(now);
            match message {
                Control::Path { transport, body } => self.paths.receive(&transport, &body, now),
                message => protocol.receive(message, now),
            }
        })?;
        self.paths.report(|activity| protocol.observe(activity, now));
        protocol.reshape(self.paths.limits(), now);
        if !self.paths.is_starting() {
            protocol.link_ready(now);
        }
        Ok(())
    }

    /// Starts the work in the protocol's outbox. An error ends the link.
    pub(super) fn dispatch(&mut self, protocol: &mut Protocol, now: Instant) -> Result<()> {
        let out = &mut protocol.out;
        out.control.extend(self.answers.take());
        out.questions.drain(..).try_for_each(|question| self.answers.begin(question))?;
        self.paths.advance(protocol, now)
    }

    /// Ends when it is time for another turn. Cancel-safe.
    pub(super) async fn ready(&mut self) {
        tokio::select! {
            biased;
            () = poll_fn(|cx| self.paths.poll(cx)) => {}
            () = poll_fn(|cx| self.answers.tasks.poll(cx)) => {}
            () = self.control.ready() => {}
        }
    }

    /// Sends what is queued, and shuts the paths down. Afterwards no byte of this link can land.
    pub(super) async fn close(mut self) {
        // Our last messages go first, but a peer that does not read them must delay no fence.
        futures::join!(self.control.flush(), self.paths.shutdown());
        drop((self.control, self._admission, self.entry));
    }
}
