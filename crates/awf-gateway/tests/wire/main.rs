//! The gateway byte by byte: each test plays both the guest and the server.

mod forwarding;
mod interception;
mod logging;
mod rig;
mod routing;
mod tunnels;
