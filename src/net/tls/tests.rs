//! Our records against those of rustls, with its own provider, in each role.

use std::io::{Read, Write};

use futures::FutureExt;
use futures::executor::block_on;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::records::RECORDS_PER_KEY;
use super::*;
use crate::net::handshake::Channel;

/// Our end, and a plain rustls at the other.
struct Ends {
    ours: TlsSocket<DuplexStream>,
    theirs: Connection,
    wire: DuplexStream,
}

fn both_roles() -> [Ends; 2] {
    #[allow(deprecated, reason = "it lacks only a key exchange that ours lacks too")]
    let (tls, plain) = (Tls::new().unwrap(), Arc::new(rustls::crypto::ring::default_provider()));
    let client = ClientConfig::builder_with_provider(Arc::clone(&plain))
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyRawKey))
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(plain)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(EngineKey::generate().unwrap().resolver());
    let client = ClientConnection::new(Arc::new(client), "peer".try_into().unwrap()).unwrap();
    let server = ServerConnection::new(Arc::new(server)).unwrap();
    [Connection::from(client), server.into()].map(|mut theirs| {
        let ((near, mut wire), we_dial) =
            (duplex(1 << 24), matches!(theirs, Connection::Server(_)));
        let ours = async {
            if we_dial { tls.connect(near).await.map(|it| it.0) } else { tls.accept(near).await }
        };
        let shaken = block_on(async {
            futures::try_join!(ours, socket::shake_hands(&mut wire, &mut theirs))
        });
        theirs.set_buffer_limit(None);
        Ends { ours: shaken.unwrap().0, theirs, wire }
    })
}

impl Ends {
    /// What rustls makes of the data.
    fn send(&mut self, data: &[u8]) -> Vec<u8> {
        block_on(self.ours.send(data)).unwrap();
        let (mut sealed, mut opened) = (Vec::new(), Vec::new());
        while self.wire.read_buf(&mut sealed).now_or_never().is_some() {}
        let mut rest = sealed.as_slice();
        while !rest.is_empty() {
            self.theirs.read_tls(&mut rest).unwrap();
            self.theirs.process_new_packets().unwrap();
            let _ = self.theirs.reader().read_to_end(&mut opened);
        }
        opened
    }

    fn sealed_by_rustls(&mut self, data: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        self.theirs.writer().write_all(data).unwrap();
        while self.theirs.write_tls(&mut sealed).unwrap() > 0 {}
        sealed
    }

    fn deliver(&mut self, sealed: &[u8], len: usize) -> std::io::Result<Vec<u8>> {
        block_on(self.wire.write_all(sealed)).unwrap();
        self.ours
            .receive(len)
            .now_or_never()
            .unwrap_or_else(|| Err(std::io::Error::other("it waits")))
    }

    fn receive(&mut self, data: &[u8]) -> Vec<u8> {
        let sealed = self.sealed_by_rustls(data);
        self.deliver(&sealed, data.len()).unwrap()
    }
}

#[test]
fn every_length_passes_in_both_directions() {
    let mut random = fastrand::Rng::with_seed(1);
    for mut ends in both_roles() {
        let binding =
            ends.theirs.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
        assert_eq!(ends.ours.binding.0, binding.unwrap());
        for len in (1..130).chain(RECORD_DATA - 2..RECORD_BYTES + 2).chain([1 << 20]) {
            // Zeros at the end must not be taken for padding.
            let data: Vec<u8> = (0..len).map(|_| random.u8(..2)).collect();
            assert!(ends.send(&data) == data && ends.receive(&data) == data, "{len} bytes");
        }
    }
}

#[test]
fn a_key_is_replaced_once_it_is_used_up() {
    for mut ends in both_roles() {
        let mut one_byte = || {
            let mut sealed = Vec::new();
            ends.ours.records.sealer.seal(b"x", &mut sealed);
            ends.theirs.read_tls(&mut sealed.as_slice()).unwrap();
            ends.theirs.process_new_packets().unwrap();
            ends.theirs.reader().read_exact(&mut [0]).unwrap();
            whole_record(&sealed).unwrap() != Some(sealed.len())
        };
        let updates: Vec<u64> = (0..2 * RECORDS_PER_KEY + 2).filter(|_| one_byte()).collect();
        assert_eq!(updates, [RECORDS_PER_KEY, 2 * RECORDS_PER_KEY]);
    }
}

#[test]
fn the_peers_new_key_is_followed_and_answered() {
    for mut ends in both_roles() {
        for _ in 0..3 {
            ends.theirs.refresh_traffic_keys().unwrap();
            assert_eq!(ends.receive(b"there"), b"there");
            assert_eq!(ends.send(b"back"), b"back");
        }
        ends.theirs.refresh_traffic_keys().unwrap();
        ends.receive(b"x");
        let mut sealed = Vec::new();
        ends.ours.records.sealer.seal(b"x", &mut sealed);
        assert!(whole_record(&sealed).unwrap() < Some(sealed.len()), "no KeyUpdate came first");
    }
}

#[test]
fn a_changed_repeated_or_missing_record_is_never_opened() {
    for at in 0..4 + 22 {
        let [mut ends, _] = both_roles();
        let mut sealed = ends.sealed_by_rustls(b"data");
        sealed[at] ^= 1;
        assert!(ends.deliver(&sealed, 1).is_err(), "byte {at}");
    }
    let [mut ends, _] = both_roles();
    let [first, second, third] = [b"1", b"2", b"3"].map(|data| ends.sealed_by_rustls(data));
    assert_eq!(ends.deliver(&first, 1).unwrap(), b"1");
    // After the repeated one, even the record whose turn it is must fail.
    assert!([first, second].iter().all(|record| ends.deliver(record, 1).is_err()));
    let [mut ends, _] = both_roles();
    let skipped = [b"1", b"2"].map(|data| ends.sealed_by_rustls(data));
    assert!([&skipped[1], &third].iter().all(|record| ends.deliver(record, 1).is_err()));
}

#[test]
fn a_listener_cannot_show_a_key_that_it_does_not_hold() {
    let (mut tls, [shown, held]) =
        (Tls::new().unwrap(), [(); 2].map(|()| EngineKey::generate().unwrap()));
    let key = rustls::sign::CertifiedKey::new(vec![shown.encoded().into()], Arc::new(held));
    tls.server.cert_resolver =
        Arc::new(rustls::server::AlwaysResolvesServerRawPublicKeys::new(key.into()));
    let (near, far) = duplex(1 << 16);
    let (connected, _) = block_on(async { futures::join!(tls.connect(near), tls.accept(far)) });
    assert!(connected.map(drop).unwrap_err().to_string().contains("BadSignature"));
}
