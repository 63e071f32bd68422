//! What each VMM's module has to supply, and the terms that they all use.

use super::api::Api;
use super::disks::Disk;
use crate::Result;
use crate::artifact::Verified;
use awf_sys::launch::Launch;
use std::time::Duration;

/// Paths as the VMM sees them.
pub const KERNEL: &str = "/kernel";
pub const INITRAMFS: &str = "/initramfs";
pub const RUN_DIR: &str = "/run";
pub const API_SOCKET: &str = "api.sock";
/// A guest's connection to port N arrives at this name followed by `_N`.
pub const VSOCK: &str = "vsock";
pub const GUEST_CID: u32 = 3;

/// The machine that a VMM is asked for.
pub struct Shape {
    pub id: String,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disks: Vec<Disk>,
    pub has_file_server: bool,
    pub start: Start,
}

pub enum Start {
    Boot,
    /// Boot, so that [`Vmm::save`] can follow.
    ForSnapshot,
    Restore(Box<[Verified; 2]>),
}

/// Where a VMM serves its API.
#[derive(PartialEq, Eq)]
pub enum Control {
    /// On a socket that it creates.
    OwnSocket,
    /// On the listening socket that is its descriptor 3.
    InheritedSocket,
}

/// The files in which a VMM's output is kept.
pub struct Outputs {
    pub stdout: &'static str,
    pub stderr: &'static str,
    /// Made as FIFOs in the run directory.
    pub files: &'static [&'static str],
    /// Which of them is the guest's console.
    pub console: &'static str,
}

pub trait Vmm {
    fn name(&self) -> &'static str;
    fn control(&self) -> Control;
    fn outputs(&self) -> Outputs;

    /// Completes a launch whose view holds the guest's files.
    fn complete(&self, shape: &Shape, launch: &mut Launch);

    /// Configures and boots the VMM. When this returns, it has opened the disks.
    fn boot(&self, shape: &Shape, api: &Api<'_>) -> Result<()>;

    /// What a snapshot depends on in the VMM, if it takes any.
    fn snapshot_identity(&self) -> Option<&str> {
        None
    }

    /// Pauses the guest, and writes [`super::snapshot::FILES`] to the run directory.
    fn save(&self, _api: &Api<'_>) -> Result<()> {
        Err(format!("{} takes no snapshots", self.name()).into())
    }

    /// Asks the live VMM about itself, for diagnostics.
    fn inspect(&self, _api: &Api<'_>) -> Vec<(&'static str, Vec<u8>)> {
        Vec::new()
    }

    /// Asks the VMM to exit, and returns how long to wait for that.
    fn shut_down(&self, _api: &Api<'_>) -> Duration {
        Duration::ZERO
    }
}

/// The kernel's command line. `link` is the supervisor's argument.
pub fn kernel_arguments(own: &str, link: &str) -> String {
    format!("console=ttyS0 quiet panic=0 8250.nr_uarts=1 no_timer_check {own} -- {link}")
}
