//! A reader's connection to one publisher, up to the point where chunks begin to move.

use std::net::IpAddr;

use super::context::FetchContext;
use crate::weights::channel::MessageChannel;
use crate::weights::limits;
use crate::weights::manifest::{Manifest, check_entries};
use crate::weights::messages::{Checksum, ReaderRequest};
use crate::weights::selection::Selection;
use crate::{Error, ErrorKind, Result};

pub(super) struct OpenSource {
    pub(super) address: String,
    pub(super) channel: MessageChannel,
    pub(super) manifest: Manifest,
}

/// The sources that have the newest version among them, and why any others are left out.
pub(super) struct Answered {
    /// At least one.
    pub(super) sources: Vec<OpenSource>,
    pub(super) missing: Option<Error>,
}

impl OpenSource {
    pub(super) async fn open(context: &FetchContext, address: &str) -> Result<Self> {
        let wanted = &context.wanted;
        let channel = MessageChannel::connect(&context.buffers, address).await.map_err(
            |error| match error.kind() {
                ErrorKind::NotFound => {
                    error.with_message(format!("nothing is published as {:?}", wanted.name))
                }
                _ => error,
            },
        )?;
        let manifest: Manifest = channel.ask(&ReaderRequest::Open(wanted.clone())).await?;
        check_entries(&manifest.entries).map_err(|error| channel.blame(Error::protocol(error)))?;
        if !(wanted.versions.0..=wanted.versions.1).contains(&manifest.version) {
            return Err(channel.blame(Error::protocol("a version that was not asked for")));
        }
        if context
            .options
            .identities
            .as_ref()
            .is_some_and(|known| !known.contains(&manifest.identity))
        {
            let message = format!(
                "{:?} has been published anew, or has changed, since it was described",
                wanted.name
            );
            return Err(channel.blame(Error::new(ErrorKind::ChecksumMismatch, message)));
        }
        context.tally.lock().was_answered = true;
        Ok(Self { address: address.into(), channel, manifest })
    }

    /// Notes it if a step with this source fails, so that the next attempt does without it where it can.
    pub(super) async fn noting_failure<T>(
        &self,
        context: &FetchContext,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        step.await.map_err(|error| {
            let mut tally = context.tally.lock();
            tally.has_lost_source = true;
            tally.failed.push(self.address.clone());
            // Other errors have their peer already, or are this end's own.
            let is_theirs =
                matches!(error.kind(), ErrorKind::Protocol | ErrorKind::ChecksumMismatch);
            if is_theirs { self.channel.blame(error) } else { error }
        })
    }

    /// Tells the publisher what we want, and gives our address as it sees it.
    pub(super) async fn select(&self, selection: &Selection) -> Result<IpAddr> {
        self.channel.ask(&ReaderRequest::Select(selection.picks().cloned().collect())).await
    }

    /// One for each part of the selection that it was last told of.
    pub(super) async fn checksums(&self, selection: &Selection) -> Result<Vec<Checksum>> {
        let mut all = Vec::new();
        for page in 0..selection.parts().div_ceil(limits::PAGE_PARTS) {
            let checksums: Vec<Checksum> =
                self.channel.ask(&ReaderRequest::Checksums { page }).await?;
            if checksums.len() != limits::PAGE_PARTS.min(selection.parts() - all.len()) {
                return Err(self.channel.blame(Error::protocol("a page of the wrong length")));
            }
            all.extend(checksums);
        }
        Ok(all)
    }
}

pub(super) async fn open_all(context: &FetchContext) -> Result<Answered> {
    let opening = context.addresses.iter().map(|address| OpenSource::open(context, address));
    let opened = futures::future::join_all(opening).await;
    let newest = opened.iter().flatten().map(|source| source.manifest.version).max().unwrap_or(0);
    let (mut sources, mut errors, mut tally) = (Vec::new(), Vec::new(), context.tally.lock());
    for source in opened {
        match source {
            Ok(source) if source.manifest.version == newest => sources.push(source),
            Ok(OpenSource { channel, manifest, .. }) => {
                let message =
                    format!("it has version {}, and another source has {newest}", manifest.version);
                errors.push(channel.blame(Error::new(ErrorKind::NotFound, message)));
                tally.versions_differ = true;
            }
            Err(error) => errors.push(error),
        }
    }
    tally.report.version = newest;
    let mut paths = sources.iter().filter(|source| source.manifest.is_path);
    if let Some(first) = paths.next()
        && let Some(other) = paths.find(|other| other.manifest.identity != first.manifest.identity)
    {
        let message =
            format!("its files differ from those at {}", first.channel.connection.peer_address());
        return Err(other.channel.blame(Error::invalid(message)));
    }
    // Another attempt cannot cure an error such as a wrong secret, so that is the one to report.
    match errors
        .into_iter()
        .min_by_key(|error| error.is_retryable() || error.kind() == ErrorKind::NotFound)
    {
        Some(error) if sources.is_empty() => Err(error),
        missing => Ok(Answered { sources, missing }),
    }
}
