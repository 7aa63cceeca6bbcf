//! A mock peer that speaks version 3 of the protocol from `docs/protocol.md`, sharing no code with
//! the engine. So it also fails if the format changes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rmpv::Value;
use towline::Descriptor;

pub const PREAMBLE: &[u8] = b"TOWLINE\x03";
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

pub fn read_bytes(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Skips messages until one of this name comes, and gives its fields.
pub fn expect(stream: &mut TcpStream, name: &str) -> Value {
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
pub fn read_until_closed(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    bytes
}

pub struct Mock {
    pub control: TcpStream,
    pub lane: TcpStream,
}

pub const MOCK_ID: [u8; 16] = [9; 16];

/// Connects, and gives the fields of the `Challenge`.
pub fn knock(address: SocketAddr) -> (TcpStream, Value) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_nodelay(true).unwrap();
    assert_eq!(read_bytes(&mut stream, 8), PREAMBLE);
    let challenge = expect(&mut stream, "Challenge");
    (stream, challenge)
}

fn open(address: SocketAddr, greeting: Vec<u8>) -> TcpStream {
    let (mut stream, _) = knock(address);
    stream.write_all(&[PREAMBLE, &greeting].concat()).unwrap();
    stream
}

pub fn hello(capabilities: Value, session: u64, nonce: &[u8], proof: Value) -> Vec<u8> {
    message(
        "Hello",
        [
            ("capabilities", capabilities),
            ("session", session.into()),
            ("nonce", nonce.into()),
            ("proof", proof),
            ("share", "Never".into()),
            ("tag", "".into()),
            ("data", Vec::<u8>::new().into()),
        ],
    )
}

pub fn chosen(transport: &str) -> Vec<u8> {
    message("Chosen", [("transports", Value::Array(vec![transport.into()]))])
}

/// Opens a control stream for one transport, and gives the fields of its `Welcome`.
pub fn greet(address: SocketAddr, transport: &str, offer: &Value) -> (TcpStream, Value) {
    let mut control = open(
        address,
        hello(capabilities(transport, offer), fastrand::u64(..), &[0; 16], Value::Nil),
    );
    let welcome = expect(&mut control, "Welcome");
    control.write_all(&chosen(transport)).unwrap();
    (control, welcome)
}

pub fn one_lane() -> Value {
    map([("lanes", 1.into())])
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

pub fn join(token: Value) -> Vec<u8> {
    message(
        "Join",
        [
            ("token", token),
            ("lane", 0.into()),
            ("generation", 0.into()),
            ("nonce", [0u8; 16][..].into()),
        ],
    )
}

impl Mock {
    pub fn connect(address: SocketAddr) -> Self {
        let (mut control, welcome) = greet(address, "tcp", &one_lane());
        let mut lane = open(address, join(welcome["token"].clone()));
        expect(&mut lane, "Joined");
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
