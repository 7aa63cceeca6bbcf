//! `Ticket`, and its spelling as one word. `docs/protocol.md` gives the format.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use data_encoding::BASE32_NOPAD;

use super::crypto::sha256;
use super::tls::KeyHash;
use crate::config::Secret;
use crate::error::{Error, ErrorKind, Result, TICKET_PREFIX};
use crate::limits;

const VERSION: u8 = 1;
const TOKEN: usize = 16;
const CHECKSUM: usize = 4;

/// One word that finds a listener, identifies it, and admits whoever holds it. It works wherever an
/// address does, and needs no shared secret.
///
/// ```
/// # use towline::{Config, Engine};
/// # futures::executor::block_on(async {
/// # let (decode, prefill) = (Engine::new(Config::default())?, Engine::new(Config::default())?);
/// let word = decode.listen("127.0.0.1:0").await?.ticket()?.to_string();
/// let peer = prefill.session(word).await?; // in any process that is given the word
/// # towline::Result::<()>::Ok(()) }).unwrap();
/// ```
///
/// Keep it as private as a password. `Display` gives the word, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) token: Secret,
    pub(crate) key: KeyHash,
    /// Best first, and at least one. All have the same port.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Ticket {
    pub(crate) fn new_token() -> Result<Secret> {
        crate::id::random().map(|token| Secret::new(token.to_le_bytes()))
    }

    /// Whether the text is meant as a ticket, even as a damaged one.
    pub(super) fn is_meant(text: &str) -> bool {
        after_prefix(text).is_some()
    }

    fn to_bytes(&self) -> Vec<u8> {
        let port = self.addresses[0].port().to_be_bytes();
        let mut bytes = [&[VERSION], self.token.bytes(), &self.key, &port].concat();
        for address in &self.addresses {
            match address.ip() {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
        }
        bytes
    }

    /// Reads what follows the version.
    fn from_fields(mut bytes: &[u8]) -> Option<Self> {
        let (token, key) = (Secret::new(take::<TOKEN>(&mut bytes)?), take(&mut bytes)?);
        let (port, mut addresses) = (u16::from_be_bytes(take(&mut bytes)?), Vec::new());
        while let Some([family]) = take(&mut bytes) {
            let ip = match family {
                4 => IpAddr::from(take::<4>(&mut bytes)?),
                6 => IpAddr::from(take::<16>(&mut bytes)?),
                _ => return None,
            };
            addresses.push(SocketAddr::new(ip, port));
        }
        let is_sound = (1..=limits::TICKET_ADDRESSES).contains(&addresses.len());
        is_sound.then_some(Self { token, key, addresses })
    }
}

/// People paste quotes too, and the label that the command line prints.
fn after_prefix(text: &str) -> Option<&str> {
    let wraps = |letter: char| !letter.is_alphanumeric();
    let word = text.trim_matches(wraps).trim_start_matches("ticket:").trim_start_matches(wraps);
    let (start, rest) = word.split_at_checked(TICKET_PREFIX.len())?;
    start.eq_ignore_ascii_case(TICKET_PREFIX).then_some(rest)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// The word for these bytes, with their checksum.
pub(crate) fn spell_ticket(bytes: &[u8]) -> String {
    let checked = [bytes, &sha256(bytes)[..CHECKSUM]].concat();
    format!("{TICKET_PREFIX}{}", BASE32_NOPAD.encode(&checked).to_ascii_lowercase())
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spell_ticket(&self.to_bytes()))
    }
}

/// Case does not matter, and nor does white space, such as the line breaks of a terminal.
impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let no_ticket = || Error::invalid("the text does not begin as a ticket does");
        let letters: String =
            after_prefix(text).ok_or_else(no_ticket)?.split_whitespace().collect();
        if letters.contains(':') {
            return Err(Error::invalid(
                "a ticket takes no port; write TICKET, or TICKET@HOST:PORT",
            ));
        }
        let damaged =
            || Error::invalid("the ticket is cut short or mistyped; copy all of it again");

        let checked = BASE32_NOPAD.decode(letters.to_ascii_uppercase().as_bytes());
        match checked.map_err(|_| damaged())?.split_last_chunk::<CHECKSUM>() {
            Some((bytes, checksum)) if !sha256(bytes).starts_with(checksum) => Err(damaged()),
            Some(([VERSION, fields @ ..], _)) => Self::from_fields(fields).ok_or_else(damaged),
            Some(([version, ..], _)) => Err(Error::new(
                ErrorKind::WrongVersion,
                format!(
                    "the ticket has version {version}, and this engine reads version {VERSION}"
                ),
            )),
            _ => Err(damaged()),
        }
    }
}

impl Hash for Ticket {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_bytes().hash(state);
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Destination;

    fn ticket() -> Ticket {
        let addresses = ["10.0.0.7:7400", "[fd00::7]:7400"].map(|it| it.parse().unwrap()).into();
        Ticket { token: Secret::new([7; TOKEN]), key: [9; 32], addresses }
    }

    #[test]
    fn it_is_one_word_that_reads_back_however_it_is_pasted() {
        let word = ticket().to_string();
        assert!(word.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        let wrapped = format!(" {}\r\n{}\n", &word[..80], &word[80..]);
        for typed in [word.clone(), word.to_uppercase(), wrapped, format!("“ticket: {word}”")] {
            assert_eq!(typed.parse::<Ticket>().unwrap(), ticket());
        }
    }

    #[test]
    fn every_cut_and_every_wrong_letter_is_noticed_and_not_repeated() {
        let word = ticket().to_string();
        let token = &word[TICKET_PREFIX.len() + 2..][..24];
        for at in 1..word.len() {
            let letter = if &word[at..=at] == "a" { "b" } else { "a" };
            let changed = [&word[..at], letter, &word[at + 1..]].concat();
            for typed in [&word[..at], &word[at..], &changed, &format!("\"{}\"", &word[..at])] {
                let error = Destination::parse(typed).unwrap_err();
                assert!(!error.to_string().contains(token), "{error}");
            }
        }
    }

    #[test]
    fn a_later_version_is_named() {
        let error = spell_ticket(&[2, 0]).parse::<Ticket>().unwrap_err();
        assert!(error.to_string().contains("version 2, and this engine reads version 1"));
    }
}
