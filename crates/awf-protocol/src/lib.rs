//! The frames and messages between a run and its supervisor.
//!
//! One byte stream carries everything. The supervisor opens it with a [greeting](greet). After
//! that, both sides send length-prefixed frames: control [messages](message), and the data of a
//! few flow-controlled [streams](Stream), so that a slow reader of one never stalls another.
#![forbid(unsafe_code)]

mod frame;
mod link;
pub mod message;

pub use frame::{Error, Stream, expect_greeting, greet};
pub use link::{Inbound, Incoming, Link, Outgoing};

/// The vsock port on which the host waits for the supervisor.
pub const VSOCK_PORT: u32 = 52;
/// The port on which the file server waits. Without vsock, these two are serial ports 1 and 2.
pub const FILES_PORT: u32 = 53;
