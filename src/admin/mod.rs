//! The gateway's HTTP side: probes, metrics and the board. All of it is read-only.

mod latest;
mod server;

pub use server::serve;
