//! Turns OCI images into root file systems for virtual machines.

#![forbid(unsafe_code)]

mod digest;
mod error;
mod reference;
mod store;

pub use digest::Digest;
pub use error::Error;
pub use store::{Image, Listing, list, remove, resolve};
