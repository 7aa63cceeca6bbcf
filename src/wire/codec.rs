//! Puts control messages on a byte stream: a preamble once, then MessagePack behind a length.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fault::printable;
use crate::error::{Error, ErrorKind, Result};
use crate::limits;

pub(crate) const VERSION: u8 = 4;
pub(crate) const PREAMBLE: [u8; 8] = [b'T', b'O', b'W', b'L', b'I', b'N', b'E', VERSION];
pub(crate) const PREFIX: usize = 4;
/// Keeps nested unknown fields from exhausting the stack.
const MAX_DEPTH: usize = 16;

pub(crate) fn not_towline() -> Error {
    Error::new(ErrorKind::Protocol, "it does not speak Towline's protocol")
}

pub(crate) fn check_preamble(preamble: [u8; 8]) -> Result<()> {
    let [magic @ .., version] = preamble;
    if magic != PREAMBLE[..7] {
        return Err(not_towline());
    }
    if version != VERSION {
        let message = format!("it speaks protocol version {version}, and this engine {VERSION}");
        return Err(Error::new(ErrorKind::WrongVersion, message));
    }
    Ok(())
}

pub(crate) fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX]);
    rmp_serde::encode::write_named(out, message).expect("writing to a Vec cannot fail");
    let len = (out.len() - start - PREFIX) as u32;
    out[start..start + PREFIX].copy_from_slice(&len.to_le_bytes());
}

/// A message without its length, to travel inside another. `decode_body` reads it.
pub(crate) fn encode_body(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(message).expect("writing to a Vec cannot fail")
}

pub(crate) fn body_len(prefix: [u8; PREFIX]) -> Result<usize> {
    match u32::from_le_bytes(prefix) as usize {
        len @ ..=limits::CONTROL_BYTES => Ok(len),
        len => Err(Error::protocol(format_args!("a control message of {len} bytes"))),
    }
}

pub(crate) fn decode_body<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(body);
    deserializer.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut deserializer).map_err(|error| {
        Error::protocol(format_args!("a malformed message: {}", printable(&error.to_string())))
    })
}

/// Takes one message off the front of `input`, if all of it is there.
pub(crate) fn decode<T: DeserializeOwned>(input: &mut &[u8]) -> Result<Option<T>> {
    let Some((prefix, rest)) = input.split_first_chunk() else { return Ok(None) };
    let Some((body, rest)) = rest.split_at_checked(body_len(*prefix)?) else { return Ok(None) };
    *input = rest;
    decode_body(body).map(Some)
}
