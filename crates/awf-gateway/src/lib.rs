//! The guest's only way out: the forward proxy, its resolver and its logs.
//!
//! A [`Gateway`] is opened with the caller's rights, says which sockets it wants inside the sealed
//! network namespace, and then serves them from a confined process in the host's namespace.

#![forbid(unsafe_code)]

mod containers;
mod context;
mod egress;
mod error;
mod forward;
mod gateway;
mod guest;
mod http1;
mod intercept;
mod layout;
mod listen;
pub mod logs;
mod names;
mod net;
mod proxy;
mod refusal;
mod summary;
mod tls;
mod tunnel;

pub use containers::find_peer;
pub use error::Error;
pub use gateway::{Config, Gateway};
pub use guest::GuestSetup;
pub use layout::{Endpoint, PROXY_ADDRESS, Transport};
pub use net::parent::UpstreamProxy;
pub use summary::{DeniedHost, Summary};
pub use tls::trusted_roots;
