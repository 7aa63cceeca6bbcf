//! TLS 1.3, which every TCP socket begins with.
//!
//! rustls does the handshake, and then hands its traffic secrets to `records`. The listener shows a raw
//! public key (RFC 7250), and the dialler shows none. So TLS alone proves little. Each end then proves
//! its credential over the socket's `Binding`, which no other socket shares.

mod cipher;
mod identity;
mod provider;
mod records;
mod socket;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use rustls::client::Resumption;
use rustls::crypto::tls13::OkmBlock;
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, ClientConnection, Connection, KeyLog, ServerConfig, ServerConnection};

pub(crate) use self::identity::KeyHash;
use self::identity::{AnyRawKey, EngineKey};
pub(crate) use self::records::{Opener, RECORD_BYTES, RECORD_DATA, Records, Sealer, whole_record};
pub(crate) use self::socket::TlsSocket;
use super::crypto::sha256;
use super::handshake::AsyncSocket;
use super::proof::Binding;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::printable;

/// The alert `access_denied` as a whole record. It turns a dialler away without a handshake.
pub(crate) const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// The alert `internal_error`, which does the same for a listener that has no free descriptor.
pub(crate) const NO_DESCRIPTOR: [u8; 7] = [21, 3, 3, 0, 2, 2, 80];

/// An engine's TLS settings, and its key.
pub(crate) struct Tls {
    client: ClientConfig,
    server: ServerConfig,
    pub(crate) key: KeyHash,
}

fn failed(error: rustls::Error) -> Error {
    match error {
        rustls::Error::AlertReceived(rustls::AlertDescription::AccessDenied) => {
            Error::unauthorized(
                "this host's address is not on the peer's allow-list (TOWLINE_ALLOW)",
            )
        }
        rustls::Error::AlertReceived(rustls::AlertDescription::InternalError) => Error::new(
            ErrorKind::Refused,
            "the peer refused the connection: it is at its limit of open files (ulimit -n)",
        ),
        _ => {
            let why = printable(&error.to_string());
            let message = format!("it does not speak Towline's protocol: TLS failed: {why}");
            Error::new(ErrorKind::Protocol, message)
        }
    }
}

impl Tls {
    pub(crate) fn new() -> Result<Self> {
        let (provider, identity) = (Arc::new(provider::provider()), EngineKey::generate()?);
        let mut client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()
            .map_err(failed)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyRawKey))
            .with_no_client_auth();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(failed)?
            .with_no_client_auth()
            .with_cert_resolver(identity.resolver());
        // Without resumption, rustls sends nothing under the traffic secrets, so our records count from 0.
        client.resumption = Resumption::disabled();
        (server.send_tls13_tickets, server.session_storage) =
            (0, Arc::new(NoServerSessionStorage {}));
        Ok(Self { client, server, key: identity.hash() })
    }

    /// Also gives the hash of the listener's key, which the listener has proved that it holds.
    pub(crate) async fn connect<S: AsyncSocket>(&self, io: S) -> Result<(TlsSocket<S>, KeyHash)> {
        let (mut config, secrets) = (self.client.clone(), Arc::<TrafficSecrets>::default());
        config.key_log = Arc::clone(&secrets) as _;
        // With an address in place of a name, no name is sent.
        let nameless = ServerName::from(Ipv4Addr::UNSPECIFIED);
        let mut tls = ClientConnection::new(Arc::new(config), nameless).map_err(failed)?.into();
        let socket = take_over(io, &mut tls, [&secrets.client, &secrets.server]).await?;
        match tls.peer_certificates() {
            Some([key]) => Ok((socket, sha256(key))),
            _ => Err(failed(rustls::Error::NoCertificatesPresented)),
        }
    }

    pub(crate) async fn accept<S: AsyncSocket>(&self, io: S) -> Result<TlsSocket<S>> {
        let (mut config, secrets) = (self.server.clone(), Arc::<TrafficSecrets>::default());
        config.key_log = Arc::clone(&secrets) as _;
        let mut tls = ServerConnection::new(Arc::new(config)).map_err(failed)?.into();
        take_over(io, &mut tls, [&secrets.server, &secrets.client]).await
    }
}

/// Runs the handshake. `ours` and `theirs` are filled meanwhile.
async fn take_over<S: AsyncSocket>(
    mut io: S,
    tls: &mut Connection,
    [ours, theirs]: [&OnceLock<OkmBlock>; 2],
) -> Result<TlsSocket<S>> {
    socket::shake_hands(&mut io, tls).await?;
    // The label is that of RFC 9266.
    let binding = tls.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
    let secrets = ours.get().zip(theirs.get()).ok_or(rustls::Error::HandshakeNotComplete);
    let records = secrets.map(|(ours, theirs)| Records::new(ours, theirs)).map_err(failed)?;
    Ok(TlsSocket::new(io, records, Binding(binding.map_err(failed)?)))
}

/// Catches one handshake's traffic secrets. Unlike the keys that rustls would give, they allow re-keying.
#[derive(Default)]
struct TrafficSecrets {
    client: OnceLock<OkmBlock>,
    server: OnceLock<OkmBlock>,
}

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        match label {
            "CLIENT_TRAFFIC_SECRET_0" => drop(self.client.set(OkmBlock::new(secret))),
            "SERVER_TRAFFIC_SECRET_0" => drop(self.server.set(OkmBlock::new(secret))),
            _ => {}
        }
    }
}

impl fmt::Debug for TrafficSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TrafficSecrets(..)")
    }
}
