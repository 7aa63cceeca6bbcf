//! A data path made of byte streams, such as TCP sockets or rings in shared memory.
//!
//! A *lane* is one byte stream that carries frames in both directions. A link has several, each on an
//! I/O thread, and the scheduler's shards are its lanes.
//!
//! ```text
//! Lanes          the data path: starts lanes, adds more while they are busy, and replaces those that are lost
//!  └─ Lane         a reader and a writer, which check grants and take leases
//!      └─ ByteStream   `tcp` or `shm`, which only moves bytes
//! ```
//!
//! A new kind of stream implements `ByteStream`, and a `Backend` whose steps end in `establish`.

mod buffer;
mod byte_stream;
mod copier;
mod establish;
mod lane;
mod path;
pub(crate) mod shm;
pub(crate) mod tcp;
