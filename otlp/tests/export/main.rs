//! The export, from a real store to a receiver on loopback.
#![cfg(test)]

mod delivery;
mod exposition;
mod node;
mod receiver;
mod refusals;
mod series;
mod transport;
