//! The targets for what a stranger can send or paste: TLS, the handshake's messages, and tickets.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use futures::executor::block_on;
use tokio::io::{duplex, join, sink};

use super::{PEER, assert_printable, encoded};
use crate::config::{Allow, Config, Secret};
use crate::error::Error;
use crate::net::handshake::{Channel, read};
use crate::net::ticket::spell_ticket;
use crate::net::tls::{RECORD_DATA, Tls};
use crate::net::{AllowList, Binding, Credentials, Destination, Interface, Statement, Ticket};
use crate::transport::stream::tcp::routes::{AltAddress, TcpRoute, routes};
use crate::wire::codec::{self, PREAMBLE};
use crate::wire::{
    Answer, Authenticate, Capabilities, CredentialKind, Fault, Greeting, Hello, Join, LinkRequest,
    Proof, Share, TransportOffer,
};

static TLS: LazyLock<Tls> = LazyLock::new(|| Tls::new().expect("there are random bytes"));

/// Feeds the input to each end's TLS handshake. It cannot know that end's random bytes, so both must fail.
pub(super) fn tls(input: &[u8]) {
    let accepted = block_on(TLS.accept(join(input, sink()))).map(drop);
    let connected = block_on(TLS.connect(join(input, sink()))).map(drop);
    for result in [accepted, connected] {
        assert_printable(&result.expect_err("a handshake was replayed"));
    }
}

pub(super) fn tls_seeds() -> Vec<Vec<u8>> {
    let (mut hello, mut answer) = (Vec::new(), Vec::new());
    let _ = block_on(TLS.connect(join(&[][..], &mut hello)));
    let _ = block_on(TLS.accept(join(hello.as_slice(), &mut answer)));
    vec![[&PREAMBLE, answer.as_slice()].concat(), hello, answer]
}

/// Anyone can finish TLS. The input is what such a dialler then seals: for each record its content's type,
/// a length and that many bytes.
pub(super) fn records(mut input: &[u8]) {
    let (near, far) = duplex(1 << 20);
    let both = block_on(async { futures::try_join!(TLS.connect(near), TLS.accept(far)) });
    let ((mut dialler, _), mut listener) = both.expect("two honest ends agree");
    let mut sealed = Vec::new();
    while let Some((&[kind, len], rest)) = input.split_first_chunk()
        && sealed.len() < RECORD_DATA
    {
        let content;
        (content, input) = rest.split_at(rest.len().min(len.into()));
        dialler.records.sealer.seal_content(kind, &mut sealed, |out| out.extend(content));
    }
    block_on(tokio::io::AsyncWriteExt::write_all(&mut dialler.io, &sealed)).expect("there is room");
    drop(dialler);
    let _ = block_on(read::<Greeting>(&mut listener, true)).inspect_err(assert_printable);
    assert!(block_on(listener.receive(1 << 20)).is_err());
}

pub(super) fn record_seeds() -> Vec<Vec<u8>> {
    let greeting = [&PREAMBLE[..], &encoded(&authenticate())].concat();
    let data = [&[23, greeting.len() as u8], greeting.as_slice()].concat();
    vec![[&data[..], &[22, 5, 24, 0, 0, 1, 1], &[22, 1, 4], &[21, 2, 1, 0]].concat()]
}

fn capabilities() -> Capabilities {
    let transports = vec![TransportOffer { name: "tcp".into(), body: vec![1] }];
    Capabilities { engine: PEER, peer_timeout_ms: 1000, transports, lacks: Vec::new() }
}

fn authenticate() -> Greeting {
    let proofs = vec![Proof::new([1; 32])];
    Greeting::Authenticate(Authenticate { credential: CredentialKind::Secret, proofs })
}

/// Takes the input for each message of the handshake in turn. None may pass for a proof.
pub(super) fn handshake(input: &[u8]) {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| Config {
        secret: Some(Secret::new("unknown to the fuzzer")),
        ..Config::default()
    });
    let credentials = Credentials::load(&CONFIG).expect("the secret is long enough");
    let (binding, ours) = (Binding([1; 32]), SocketAddr::from(([10, 0, 0, 1], 7)));
    match codec::decode(&mut &*input) {
        Ok(Some(Greeting::Authenticate(dialler))) => {
            assert_printable(
                &credentials.admit(&binding, &dialler).expect_err("a stranger got in"),
            );
        }
        Ok(Some(Greeting::Join(Join { lane, generation, proof, .. }))) => {
            assert!(!Statement::of_join(&binding, lane, generation)[0].is_proved(b"token", &proof));
        }
        Ok(None) => {}
        Err(error) => assert_printable(&error),
    }
    match codec::decode(&mut &*input) {
        Ok(Some(Answer::Refused { fault })) => assert_printable(&fault.into_error("")),
        Ok(Some(Answer::Authenticated { proof, .. })) => {
            assert!(credentials.offer(&binding).1.finish(proof).is_err());
        }
        _ => {}
    }
    if let Ok(Some(LinkRequest::Hello(hello))) = codec::decode(&mut &*input) {
        let list = Arc::<AllowList>::default();
        list.set(Some(vec![Allow::from(ours.ip()).tag("a")])).expect("it is short");
        let admitted = list.admit(ours.ip(), &hello.tag).inspect_err(assert_printable);
        assert_eq!(admitted.is_ok(), hello.tag == "a");
    }
    if let Ok(Some::<Vec<AltAddress>>(offered)) = codec::decode(&mut &*input) {
        let own = Interface {
            name: "eth0".into(),
            addresses: vec![(ours.ip(), 24)],
            up: true,
            ..Interface::default()
        };
        let peer = SocketAddr::from(([10, 0, 0, 2], 7));
        // A peer must be able to send our lanes only to its own port, on our own subnets.
        for TcpRoute { to, .. } in routes(vec![own.clone()], &CONFIG, (ours.ip(), peer), &offered) {
            assert!(
                to.port() == 7 && to != ours && own.networks().any(|net| net.contains(&to.ip()))
            );
        }
    }
}

pub(super) fn handshake_seeds() -> Vec<Vec<u8>> {
    let proof = Proof::new([1; 32]);
    let hello = Hello {
        capabilities: capabilities(),
        session: 2,
        after: Some(3),
        share: Share::Link(4),
        service: Some("b".into()),
        tag: "a".into(),
        data: vec![5],
    };
    vec![
        encoded(&[AltAddress::new([10, 0, 0, 3].into(), 0)]),
        encoded(&authenticate()),
        encoded(&LinkRequest::Hello(hello)),
        encoded(&Greeting::Join(Join { link: 1, lane: 2, generation: 3, proof })),
        encoded(&Answer::Authenticated {
            proof: Some(proof),
            engine: PEER,
            link: 1,
            screened: false,
        }),
        encoded(&Answer::Welcome { capabilities: capabilities(), token: 1, data: vec![2] }),
        encoded(&Answer::Refused { fault: Fault::new(&Error::invalid("no")) }),
    ]
}

/// Takes the input as pasted text, and as a ticket's bytes behind a checksum that is right.
pub(super) fn tickets(input: &[u8]) {
    let word = spell_ticket(input);
    match word.parse::<Ticket>() {
        Ok(ticket) => assert_eq!(ticket.to_string(), word),
        Err(error) => assert_printable(&error),
    }
    match Destination::parse(&String::from_utf8_lossy(input)) {
        Ok(destination) => assert!(destination.to_string().len() < 300),
        Err(error) => assert_printable(&error),
    }
}

pub(super) fn ticket_seeds() -> Vec<Vec<u8>> {
    let bytes = [&[1][..], &[7; 16 + 32 + 2], &[4, 10, 0, 0, 1], &[6; 17]].concat();
    vec![format!("{}@[::1]:7400", spell_ticket(&bytes)).into(), bytes]
}
