//! A mock peer that speaks version 4 of the protocol from `docs/protocol.md`, sharing no code with
//! the engine. So it also fails if the format changes.

use std::io::{Read, Write};
use std::net::SocketAddr;

use rmpv::Value;
use towline::Descriptor;

use super::SECRET;
use super::tls::{Socket, proof};

pub const PREAMBLE: &[u8] = b"TOWLINE\x04";
pub const WRITE: u8 = 1;
pub const READ: u8 = 2;
pub const DATA: u8 = 3;
pub const DONE: u8 = 4;
const MOVING: u8 = 5;

pub fn map<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

pub fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).unwrap();
    bytes
}

/// Reads the opaque `body` of an offer or of a path's message.
pub fn body_of(fields: &Value) -> Value {
    rmpv::decode::read_value(&mut fields["body"].as_slice().unwrap()).unwrap()
}

pub fn message<const N: usize>(name: &str, fields: [(&str, Value); N]) -> Vec<u8> {
    let body = encode(&map([(name, map(fields))]));
    [&(body.len() as u32).to_le_bytes(), body.as_slice()].concat()
}

pub fn header(kind: u8, keys: u16, extents: u32, bytes: u32, tag: u64) -> Vec<u8> {
    let fields: [&[u8]; 6] = [
        &[kind, 0],
        &keys.to_le_bytes(),
        &extents.to_le_bytes(),
        &bytes.to_le_bytes(),
        &[0; 4],
        &tag.to_le_bytes(),
    ];
    let mut header = fields.concat();
    header.resize(64, 0);
    header
}

pub fn request(kind: u8, key: &[u8], offset: u64, len: u32) -> Vec<u8> {
    let mut frame =
        [&header(kind, 1, 1, len, 7)[..], &offset.to_le_bytes(), &len.to_le_bytes(), &[0, 0], key]
            .concat();
    frame.resize(128, 0);
    frame
}

pub fn key(descriptor: &Descriptor) -> Vec<u8> {
    descriptor.to_bytes()[20..36].to_vec()
}

pub fn read_bytes(stream: &mut impl Read, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Skips messages until one of this name comes, and gives its fields.
pub fn expect(stream: &mut impl Read, name: &str) -> Value {
    loop {
        let len = u32::from_le_bytes(read_bytes(stream, 4).try_into().unwrap());
        let value =
            rmpv::decode::read_value(&mut read_bytes(stream, len as usize).as_slice()).unwrap();
        if !value[name].is_nil() {
            return value[name].clone();
        }
    }
}

/// Returns what came before the other end closed.
pub fn read_until_closed(stream: &mut impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    bytes
}

pub struct Mock {
    pub control: Socket,
    pub lane: Socket,
}

pub const MOCK_ID: [u8; 16] = [9; 16];

/// Sends a socket's first message, and gives the fields of the first answer that has this name.
pub fn open(socket: &mut Socket, greeting: &[u8], answer: &str) -> Value {
    socket.write_all(&[PREAMBLE, greeting].concat()).unwrap();
    assert_eq!(read_bytes(socket, 8), PREAMBLE);
    expect(socket, answer)
}

pub fn authenticate(secret: &str, binding: &[u8; 32]) -> Vec<u8> {
    let proofs = vec![proof(secret.as_bytes(), "towline dialler", binding, &[]).into()];
    message("Authenticate", [("credential", "Secret".into()), ("proofs", Value::Array(proofs))])
}

pub fn authenticated(proof: Value) -> Vec<u8> {
    let (engine, link) = (MOCK_ID[..].into(), [1u8; 16][..].into());
    message(
        "Authenticated",
        [("proof", proof), ("engine", engine), ("link", link), ("screened", false.into())],
    )
}

/// Gives a control stream on which both ends have proved the secret, and its link's id.
pub fn admitted(address: SocketAddr) -> (Socket, Value) {
    let mut control = Socket::connect(address);
    let binding = control.binding;
    let answer = open(&mut control, &authenticate(SECRET, &binding), "Authenticated");
    assert_eq!(answer["proof"], proof(SECRET.as_bytes(), "towline listener", &binding, &[]).into());
    (control, answer["link"].clone())
}

pub fn hello(capabilities: Value, share: &str) -> Vec<u8> {
    message(
        "Hello",
        [
            ("capabilities", capabilities),
            ("session", fastrand::u64(..).into()),
            ("share", share.into()),
            ("tag", "".into()),
            ("data", Vec::<u8>::new().into()),
        ],
    )
}

pub fn chosen(transport: &str) -> Vec<u8> {
    message("Chosen", [("transports", Value::Array(vec![transport.into()]))])
}

/// A link that has been welcomed.
pub struct Welcomed {
    pub link: Value,
    pub token: Vec<u8>,
    /// What the listener says of the transport.
    pub reply: Value,
}

/// Opens a control stream for one transport.
pub fn greet(address: SocketAddr, transport: &str, offer: &Value) -> (Socket, Welcomed) {
    let (mut control, link) = admitted(address);
    control.write_all(&hello(capabilities(transport, offer), "Never")).unwrap();
    let welcome = expect(&mut control, "Welcome");
    control.write_all(&chosen(transport)).unwrap();
    let reply = body_of(&welcome["capabilities"]["transports"][0]);
    (control, Welcomed { link, token: welcome["token"].as_slice().unwrap().into(), reply })
}

pub fn one_lane() -> Value {
    map([("lanes", 1.into()), ("clear", true.into())])
}

pub fn capabilities(transport: &str, offer: &Value) -> Value {
    let offers = ["carrier pigeon", transport]
        .map(|name| map([("name", name.into()), ("body", encode(offer).into())]));
    map([
        ("engine", MOCK_ID[..].into()),
        ("transports", Value::Array(offers.into())),
        ("peer_timeout_ms", 60_000.into()),
        ("from_a_later_release", true.into()),
    ])
}

impl Welcomed {
    /// Of generation 0 of lane 0.
    pub fn proof(&self, role: &str, binding: &[u8; 32]) -> Value {
        proof(&self.token, role, binding, &[0; 6]).into()
    }

    pub fn join(&self, proof: Value) -> Vec<u8> {
        let link = self.link.clone();
        message(
            "Join",
            [("link", link), ("lane", 0.into()), ("generation", 0.into()), ("proof", proof)],
        )
    }
}

impl Mock {
    pub fn connect(address: SocketAddr) -> Self {
        let (mut control, link) = greet(address, "tcp", &one_lane());
        let mut lane = Socket::connect(address);
        let [ours, theirs] =
            ["towline join", "towline joined"].map(|role| link.proof(role, &lane.binding));
        assert_eq!(open(&mut lane, &link.join(ours), "Joined")["proof"], theirs);
        lane.tls.take_if(|_| link.reply["clear"] == true.into());
        expect(&mut control, "Ready");
        Self { control, lane }
    }

    /// The kind, status and tag of the next frame that says anything.
    pub fn next_header(&mut self) -> (u8, u8, u64) {
        loop {
            let header = read_bytes(&mut self.lane, 64);
            if header[0] != MOVING {
                return (
                    header[0],
                    header[1],
                    u64::from_le_bytes(header[16..24].try_into().unwrap()),
                );
            }
        }
    }

    /// Gives the status.
    pub fn write(&mut self, key: &[u8], offset: u64, bytes: &[u8]) -> u8 {
        self.lane
            .write_all(&[&request(WRITE, key, offset, bytes.len() as u32), bytes].concat())
            .unwrap();
        let (kind, status, tag) = self.next_header();
        assert_eq!((kind, tag), (DONE, 7));
        status
    }

    pub fn read(&mut self, key: &[u8], offset: u64, len: u32) -> Result<Vec<u8>, u8> {
        self.lane.write_all(&request(READ, key, offset, len)).unwrap();
        match self.next_header() {
            (DATA, 0, 7) => Ok(read_bytes(&mut self.lane, len as usize)),
            (DONE, status, 7) => Err(status),
            other => panic!("{other:?}"),
        }
    }
}
