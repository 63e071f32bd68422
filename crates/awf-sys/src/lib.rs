//! Kernel interfaces: the launcher, namespaces, mounts and cgroups.
//!
//! This is the only crate that holds `unsafe` code.
#![allow(unsafe_code)]

pub mod caller;
pub mod cgroup;
pub mod channel;
pub mod confine;
mod error;
pub mod fs;
pub mod kvm;
pub mod launch;
pub mod mount;
pub mod net;
pub mod notify;
pub mod process;
pub mod seccomp;
pub mod signal;
pub mod userns;
pub mod view;
pub mod writers;

pub use error::{Context, Error, Result, chain};

/// A user and a group, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub const ROOT: Ids = Ids { uid: 0, gid: 0 };

    /// The ids that this process acts with.
    pub fn current() -> Ids {
        Ids { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    pub fn owner_of(metadata: &std::fs::Metadata) -> Ids {
        use std::os::unix::fs::MetadataExt;
        Ids { uid: metadata.uid(), gid: metadata.gid() }
    }

    fn raw(self) -> (rustix::fs::Uid, rustix::fs::Gid) {
        (rustix::fs::Uid::from_raw(self.uid), rustix::fs::Gid::from_raw(self.gid))
    }
}

/// Turns a C-style status into a `Result`.
fn checked<T: Copy + Into<i64>>(status: T) -> std::io::Result<T> {
    if status.into() < 0 { Err(std::io::Error::last_os_error()) } else { Ok(status) }
}
