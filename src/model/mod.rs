//! The engine's logic with no socket, thread or clock, for the simulation and the fuzzers.

mod end;
pub mod fuzz;
#[cfg(test)]
mod network;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod timeouts;
