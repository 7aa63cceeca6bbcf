//! TLS for mock peers, by rustls as it comes, and the proofs of `docs/protocol.md`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};

use ring::hmac;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::*;

#[allow(deprecated, reason = "it lacks only a key exchange that the engine lacks too")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(crypto::ring::default_provider()));

pub static CLIENT: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let builder = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER));
    let builder = builder.with_safe_default_protocol_versions().unwrap().dangerous();
    Arc::new(builder.with_custom_certificate_verifier(Arc::new(AnyKey)).with_no_client_auth())
});

pub static SERVER: LazyLock<Arc<ServerConfig>> = LazyLock::new(|| {
    let made = ring::signature::Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new());
    let private = PrivateKeyDer::Pkcs8(made.unwrap().as_ref().to_vec().into());
    let key = PROVIDER.key_provider.load_private_key(private).unwrap();
    let shown = CertifiedKey::new(vec![key.public_key().unwrap().to_vec().into()], key);
    let builder = ServerConfig::builder_with_provider(Arc::clone(&PROVIDER));
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(
        builder.with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown.into()))),
    )
});

pub fn any_name() -> ServerName<'static> {
    "towline".try_into().unwrap()
}

pub fn binding<Data>(tls: &ConnectionCommon<Data>) -> [u8; 32] {
    tls.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).unwrap()
}

pub fn proof(key: &[u8], role: &str, binding: &[u8; 32], facts: &[u8]) -> Vec<u8> {
    let statement = [role.as_bytes(), &[0], binding, facts].concat();
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &statement).as_ref().into()
}

/// A blocking socket.
pub struct Socket {
    pub tcp: TcpStream,
    pub binding: [u8; 32],
    /// `None` once a lane has left TLS behind.
    pub tls: Option<Connection>,
}

impl Socket {
    pub fn connect(address: SocketAddr) -> Self {
        Self::dial_on(TcpStream::connect(address).unwrap())
    }

    pub fn dial_on(tcp: TcpStream) -> Self {
        Self::shake_hands(
            tcp,
            ClientConnection::new(Arc::clone(&CLIENT), any_name()).unwrap().into(),
        )
    }

    pub fn accept(listener: &TcpListener) -> Self {
        let tls = ServerConnection::new(Arc::clone(&SERVER)).unwrap();
        Self::shake_hands(listener.accept().unwrap().0, tls.into())
    }

    fn shake_hands(mut tcp: TcpStream, mut tls: Connection) -> Self {
        tcp.set_nodelay(true).unwrap();
        tls.complete_io(&mut tcp).unwrap();
        let binding = match &tls {
            Connection::Client(tls) => binding(tls),
            Connection::Server(tls) => binding(tls),
        };
        Self { tcp, binding, tls: Some(tls) }
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.read(bytes) };
        while tls.wants_read() && tls.read_tls(&mut self.tcp)? > 0 {
            tls.process_new_packets().unwrap();
        }
        tls.reader().read(bytes)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.write(bytes) };
        let taken = tls.writer().write(bytes)?;
        while tls.wants_write() {
            tls.write_tls(&mut self.tcp)?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        unreachable!()
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        crypto::verify_tls13_signature_with_raw_key(message, &key[..].into(), signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
