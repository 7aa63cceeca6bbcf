//! TLS 1.3 records after the handshake (RFC 8446, 5), sealed and opened in the caller's buffer. It does no
//! I/O.
//!
//! rustls could do this too, but it copies each record more often on its way in, and its two directions
//! cannot be used by two threads at once.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustls::crypto::cipher::{NONCE_LEN, make_tls13_aad};
use rustls::crypto::tls13::OkmBlock;

use super::cipher::{KEY, RecordCipher, TAG};
use super::provider::SUITE;
use crate::wire::field;
use crate::wire::frame::ALIGNMENT;

pub(super) const RECORD_HEADER: usize = 5;
/// The header, the content's type and the tag.
const OVERHEAD: usize = RECORD_HEADER + 1 + TAG;
/// The length of our longest record.
pub(crate) const RECORD_BYTES: usize = 16 << 10;
/// The data that it holds.
pub(crate) const RECORD_DATA: usize = RECORD_BYTES - OVERHEAD;
/// The most that a peer may put in a record, and the longest body that it may make of that.
const LONGEST_DATA: usize = 16 << 10;
const LONGEST_BODY: usize = LONGEST_DATA + 256;

/// This is 1 GiB of full records. The cipher allows 256 times as many, but a new key costs next to nothing.
pub(super) const RECORDS_PER_KEY: u64 = 1 << 16;

const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

/// The two directions of one socket.
pub(crate) struct Records {
    pub(crate) sealer: Sealer,
    pub(crate) opener: Opener,
}

impl Records {
    pub(super) fn new(ours: &OkmBlock, theirs: &OkmBlock) -> Self {
        let asked = Arc::<AtomicBool>::default();
        Self {
            sealer: Sealer { key: TrafficKey::new(ours.clone()), asked: Arc::clone(&asked) },
            opener: Opener { key: TrafficKey::new(theirs.clone()), asked, has_failed: false },
        }
    }
}

struct TrafficKey {
    secret: OkmBlock,
    cipher: RecordCipher,
    /// The number of the next record under this key.
    sequence: u64,
}

/// HKDF-Expand-Label, with an empty context (RFC 8446, 7.1).
fn expand<const N: usize>(secret: &OkmBlock, label: &str) -> [u8; N] {
    let lengths = [0, N as u8, ("tls13 ".len() + label.len()) as u8];
    let info: [&[u8]; 4] = [&lengths, b"tls13 ", label.as_bytes(), &[0]];
    rustls::crypto::tls13::expand(&*SUITE.hkdf_provider.expander_for_okm(secret), &info)
}

impl TrafficKey {
    fn new(secret: OkmBlock) -> Self {
        let (key, iv) = (expand::<KEY>(&secret, "key"), expand::<NONCE_LEN>(&secret, "iv"));
        Self { secret, cipher: RecordCipher::new(&key, iv.into()), sequence: 0 }
    }

    fn update(&mut self) {
        *self = Self::new(OkmBlock::new(&expand::<32>(&self.secret, "traffic upd")));
    }
}

pub(crate) struct Sealer {
    key: TrafficKey,
    /// The peer has asked us to update our key.
    asked: Arc<AtomicBool>,
}

impl Sealer {
    pub(crate) fn seal(&mut self, data: &[u8], out: &mut Vec<u8>) {
        for part in data.chunks(RECORD_DATA) {
            self.seal_with(out, |out| out.extend_from_slice(part));
        }
    }

    /// Appends one record to `out`. `fill` appends its data, up to `RECORD_DATA` bytes.
    pub(crate) fn seal_with(&mut self, out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
        if self.key.sequence >= RECORDS_PER_KEY || self.asked.load(Ordering::Relaxed) {
            self.asked.store(false, Ordering::Relaxed);
            self.seal_content(HANDSHAKE, out, |out| out.extend([KEY_UPDATE, 0, 0, 1, 0]));
            self.key.update();
        }
        self.seal_content(APPLICATION_DATA, out, fill);
    }

    pub(crate) fn seal_content(
        &mut self,
        kind: u8,
        out: &mut Vec<u8>,
        fill: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = out.len();
        out.extend_from_slice(&[0; RECORD_HEADER]);
        fill(out);
        out.push(kind);
        // TLS allows padding, and the kernel copies aligned bytes faster.
        let len = (out.len() - start + TAG).next_multiple_of(ALIGNMENT);
        assert!(len <= RECORD_BYTES);
        out.resize(start + len - TAG, 0);
        let (header, body) = out[start..].split_at_mut(RECORD_HEADER);
        header.copy_from_slice(&make_tls13_aad(len - RECORD_HEADER));
        let tag = self.key.cipher.seal(self.key.sequence, body);
        self.key.sequence += 1;
        out.extend_from_slice(&tag);
    }
}

pub(crate) struct Opener {
    key: TrafficKey,
    asked: Arc<AtomicBool>,
    has_failed: bool,
}

fn altered() -> io::Error {
    io::Error::other("a TLS record failed its check, so bytes were changed on their way")
}

/// The length of the record that has this header.
pub(super) fn record_len(header: [u8; RECORD_HEADER]) -> io::Result<usize> {
    match (header, usize::from(u16::from_be_bytes(field(&header, 3)))) {
        ([CHANGE_CIPHER_SPEC..=APPLICATION_DATA, 3, ..], len @ ..=LONGEST_BODY) => {
            Ok(RECORD_HEADER + len)
        }
        _ => Err(altered()),
    }
}

/// The length of the record at the front of `bytes`, if all of it is there.
pub(crate) fn whole_record(bytes: &[u8]) -> io::Result<Option<usize>> {
    let len = bytes.first_chunk().map(|&header| record_len(header)).transpose()?;
    Ok(len.filter(|&len| len <= bytes.len()))
}

impl Opener {
    /// Opens one whole record in place, and gives where in it the data is. There may be none. After an
    /// error, every call fails.
    pub(crate) fn open(&mut self, record: &mut [u8]) -> io::Result<Range<usize>> {
        let opened = if self.has_failed { Err(altered()) } else { self.open_content(record) };
        self.has_failed = opened.is_err();
        opened.map(|len| RECORD_HEADER..RECORD_HEADER + len)
    }

    fn open_content(&mut self, record: &mut [u8]) -> io::Result<usize> {
        let (header, body) = record.split_at_mut(RECORD_HEADER);
        if *header != make_tls13_aad(body.len()) {
            return Err(altered());
        }
        let content = self.key.cipher.open(self.key.sequence, body).ok_or_else(altered)?;
        self.key.sequence += 1;
        let unexpected = || io::Error::new(io::ErrorKind::InvalidData, "an unexpected TLS record");
        let len = content.iter().rposition(|&byte| byte != 0).ok_or_else(unexpected)?;
        match (content[len], &content[..len]) {
            (APPLICATION_DATA, _) if len <= LONGEST_DATA => Ok(len),
            (HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, asks @ (0 | 1)]) => {
                self.asked.fetch_or(asks == 1, Ordering::Relaxed);
                self.key.update();
                Ok(0)
            }
            (HANDSHAKE, [NEW_SESSION_TICKET, ..]) => Ok(0),
            (ALERT, _) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer")),
            _ => Err(unexpected()),
        }
    }
}
