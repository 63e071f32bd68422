//! The test world, its mock hosts and the lab host.
//!
//! Each [`Case`] runs once for each of its runtimes and callers, in a process of its own with
//! private network, mount and pid namespaces and no uplink. The `awf` binary runs there unchanged.
//! On a machine without KVM, the cases for the real VMMs run inside an emulated lab host.
#![forbid(unsafe_code)]

mod case;
mod lab;
pub mod mock;
mod output;
mod stage;
mod suite;
mod world;

pub use case::{Caller, Case, Runtime};
pub use output::{Live, Output, Run, eventually};
pub use stage::repository;
pub use suite::main;
pub use world::World;
