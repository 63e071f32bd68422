//! Sockets: finding a host, connecting to it, and moving bytes.

pub(crate) mod conn;
pub(crate) mod dial;
pub(crate) mod parent;
pub(crate) mod pool;
pub(crate) mod resolve;
mod splice;
mod stub;
