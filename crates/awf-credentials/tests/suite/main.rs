//! The crate's behaviour, through its public interface. All traffic stays on loopback.

mod environment;
mod forwarding;
mod grants;
mod guards;
mod metering;
mod reach;
mod rig;
mod scrubbing;
mod sockets;
mod stalls;
