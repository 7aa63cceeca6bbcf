//! The exported functions, as `include/flagcx_p2p.h` declares them.
//!
//! Those with C++ linkage are exported under their mangled names. On every 64-bit Linux a reference
//! is passed as a pointer, and so is a `std::vector` by value, which the caller then destroys.
//!
//! A pointer that may be NULL arrives as an `Option` of a reference. All that is asked of the caller
//! is that any other points to what the header says.
#![allow(unsafe_code)]

mod boundary;
mod collectives;
mod connections;
mod cxx;
mod memory;
mod rpc;
mod transfers;
