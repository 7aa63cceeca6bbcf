//! NIXL's status codes, which its Python API turns into exceptions.

use std::ffi::c_int;

use towline::{Error, ErrorKind};

pub(crate) type Status = c_int;

pub(crate) const IN_PROGRESS: Status = 1;
pub(crate) const SUCCESS: Status = 0;
const INVALID_PARAMETER: Status = -2;
const BACKEND: Status = -3;
const NOT_FOUND: Status = -4;
const NOT_ALLOWED: Status = -6;
pub(crate) const UNKNOWN: Status = -8;
const REMOTE_DISCONNECT: Status = -10;

pub(crate) fn status_of(error: &Error) -> Status {
    use ErrorKind::*;
    match error.kind() {
        // A ticket that is refused is that of an agent which has gone.
        ConnectionLost | Refused | Unreachable | Unauthorized | PeerRestarted => REMOTE_DISCONNECT,
        NotFound | Revoked | Deregistered => NOT_FOUND,
        InvalidInput | OutOfBounds | LimitExceeded => INVALID_PARAMETER,
        AccessDenied => NOT_ALLOWED,
        _ => BACKEND,
    }
}
