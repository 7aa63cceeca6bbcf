//! rpmem's commands: 48 bytes, big-endian, with the opcode at 0, a number at 4 and an address at 8.
//! The other bytes hold stale data.

use crate::wire::field;

pub(crate) const BYTES: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RpmemRequest {
    Open,
    Close,
    Map { len: i32 },
    Unmap { len: i32, address: u64 },
    Commit { len: i32, address: u64 },
}

/// The server's answer to a request. Each `bool` says whether the request succeeded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Response {
    Open { size: i32 },
    Close(bool),
    Map { key: u32, address: u64 },
    Unmap(bool),
    Commit(bool),
}

impl RpmemRequest {
    /// Decodes a request. The error is the opcode, if no request has it.
    pub(super) fn decode(bytes: &[u8; BYTES]) -> Result<Self, u32> {
        let len = i32::from_be_bytes(field(bytes, 4));
        let address = u64::from_be_bytes(field(bytes, 8));
        Ok(match u32::from_be_bytes(field(bytes, 0)) {
            0 => Self::Open,
            2 => Self::Close,
            4 => Self::Map { len },
            6 => Self::Unmap { len, address },
            8 => Self::Commit { len, address },
            opcode => return Err(opcode),
        })
    }
}

impl Response {
    pub(super) fn encode(self) -> [u8; BYTES] {
        let status = |succeeded| if succeeded { 0 } else { u32::MAX };
        let (opcode, number, address): (u32, _, _) = match self {
            Self::Open { size } => (1, size.cast_unsigned(), 0),
            Self::Close(succeeded) => (3, status(succeeded), 0),
            Self::Map { key, address } => (5, key, address),
            Self::Unmap(succeeded) => (7, status(succeeded), 0),
            Self::Commit(succeeded) => (9, status(succeeded), 0),
        };
        let mut bytes = [0; BYTES];
        bytes[..16].copy_from_slice(
            &[&opcode.to_be_bytes()[..], &number.to_be_bytes(), &address.to_be_bytes()].concat(),
        );
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: u64 = 0x7f12_3456_789a;

    fn command(hex: &str, filler: u8) -> [u8; BYTES] {
        let (digits, mut bytes) = (hex.replace(' ', ""), [filler; BYTES]);
        for (byte, pair) in bytes.iter_mut().zip(digits.as_bytes().chunks(2)) {
            *byte = u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
        }
        bytes
    }

    #[test]
    fn requests_decode_whatever_their_reserved_bytes_hold() {
        for (hex, request) in [
            ("00000000", Ok(RpmemRequest::Open)),
            ("00000002", Ok(RpmemRequest::Close)),
            ("00000004 00100001", Ok(RpmemRequest::Map { len: (1 << 20) + 1 })),
            (
                "00000006 00001000 00007f123456789a",
                Ok(RpmemRequest::Unmap { len: 4096, address: ADDRESS }),
            ),
            (
                "00000008 fffffffe 00007f123456789a",
                Ok(RpmemRequest::Commit { len: -2, address: ADDRESS }),
            ),
            ("00000001", Err(1)),
            ("0000000a", Err(10)),
            ("02000000", Err(2 << 24)),
        ] {
            assert_eq!(
                [0, 0xa5].map(|stale| RpmemRequest::decode(&command(hex, stale))),
                [request; 2]
            );
        }
    }

    #[test]
    fn responses_encode() {
        for (hex, response) in [
            ("00000001 7fffffff", Response::Open { size: i32::MAX }),
            ("00000003 00000000", Response::Close(true)),
            (
                "00000005 80010203 00007f123456789a",
                Response::Map { key: 0x8001_0203, address: ADDRESS },
            ),
            ("00000007 00000000", Response::Unmap(true)),
            ("00000007 ffffffff", Response::Unmap(false)),
            ("00000009 00000000", Response::Commit(true)),
            ("00000009 ffffffff", Response::Commit(false)),
        ] {
            assert_eq!(response.encode(), command(hex, 0));
        }
    }
}
