//! Ways for a process to limit itself for good.

use crate::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::io;
use std::path::PathBuf;

/// Empties every capability set. `change_user` runs while the process can still do that.
pub fn drop_capabilities(change_user: impl FnOnce() -> Result<()>) -> Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last capability that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed.to("drop capabilities")?,
        }
    }
    change_user()?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
    .to("drop capabilities")
}

/// Lets programs that this process executes manage its network namespace. Root's can anyway.
pub fn pass_on_network_control() -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let mut sets = thread::capabilities(None).to("read capabilities")?;
    sets.inheritable |= CapabilitySet::NET_ADMIN;
    thread::set_capabilities(None, sets)
        .and_then(|()| thread::configure_capability_in_ambient_set(CapabilitySet::NET_ADMIN, true))
        .to("pass on CAP_NET_ADMIN")
}

/// Limits this thread, and those it starts, to the given trees, as far as the kernel has Landlock.
/// Paths that do not exist are skipped.
pub fn restrict_files(readable: &[PathBuf], writable: &[PathBuf]) -> Result<()> {
    let abi = ABI::V3;
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))
        .and_then(Ruleset::create)
        .and_then(|rules| rules.add_rules(path_beneath_rules(readable, AccessFs::from_read(abi))))
        .and_then(|rules| rules.add_rules(path_beneath_rules(writable, AccessFs::from_all(abi))))
        .and_then(|rules| rules.restrict_self())
        .map(drop)
        .map_err(io::Error::other)
        .to("apply Landlock rules")
}

/// The kernel's Landlock version, if it has Landlock enabled.
pub fn landlock_version() -> Option<i64> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no attributes.
    crate::checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, VERSION) }).ok()
}
