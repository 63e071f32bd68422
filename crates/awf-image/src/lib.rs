//! Turns OCI images into root file systems for virtual machines.

#![forbid(unsafe_code)]

mod digest;
mod erofs;
mod error;
mod limits;
mod local;
mod manifest;
mod pull;
mod reference;
mod registry;
mod store;
mod tree;
mod unpack;

pub use digest::Digest;
pub use error::Error;
pub use pull::pull;
pub use registry::Access;
pub use store::{Image, Listing, list, remove, resolve};
