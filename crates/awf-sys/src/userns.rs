//! User namespaces: the source of an ordinary user's privilege, and of root's lack of it.

use crate::process::{first_ready, fork};
use crate::{Context, Ids, Result};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

/// Start and length of the id range that Linux distributions leave unallocated.
const UNUSED: (u32, u32) = (0x7000_0000, 0x0ffe_0000);

/// How ids inside a namespace, or on disk under an id-mapped mount, become ids on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IdMap {
    /// Every id moves into the unused range.
    Shifted,
    /// One user and one group are mapped.
    Single { inside: Ids, host: Ids },
}

impl IdMap {
    /// Where [`IdMap::Shifted`] puts `ids`, unless they are too large for the range.
    pub fn shift(ids: Ids) -> Option<Ids> {
        let shift = |id| (id < UNUSED.1).then(|| UNUSED.0 + id);
        Some(Ids { uid: shift(ids.uid)?, gid: shift(ids.gid)? })
    }

    /// The ids of a process that root starts and that should own nothing.
    pub const NOBODY: Ids = Ids { uid: UNUSED.0 + UNUSED.1 - 1, gid: UNUSED.0 + UNUSED.1 - 1 };

    fn write(self, proc_dir: &str) -> Result<()> {
        let (uids, gids) = match self {
            Self::Shifted => {
                let line = format!("0 {} {}", UNUSED.0, UNUSED.1);
                (line.clone(), line)
            }
            Self::Single { inside, host } => {
                (format!("{} {} 1", inside.uid, host.uid), format!("{} {} 1", inside.gid, host.gid))
            }
        };
        fs::write(format!("{proc_dir}/uid_map"), &uids)
            .and_then(|()| fs::write(format!("{proc_dir}/gid_map"), gids))
            .to(format_args!("map ids ({uids}) in a user namespace"))
    }

    /// A new user namespace with this map. Needs root.
    pub(crate) fn namespace(self) -> Result<OwnedFd> {
        let (gate, _held) = std::io::pipe().to("create a pipe")?;
        let holder = fork(UnshareFlags::NEWUSER, &[gate.as_raw_fd()], || {
            first_ready(&[gate.as_fd()], None).map_or(1, |_| 0)
        })?;
        let namespace = holder.proc_dir().and_then(|dir| {
            self.write(&dir)?;
            File::open(format!("{dir}/ns/user")).to("open a user namespace")
        });
        holder.stop(Duration::ZERO)?;
        Ok(namespace?.into())
    }
}

/// Maps an ordinary user to `inside` in the user namespace that this process has just entered.
pub fn map_self(host: Ids, inside: Ids) -> Result<()> {
    fs::write("/proc/self/setgroups", "deny").to("set up a user namespace")?;
    IdMap::Single { inside, host }.write("/proc/self")
}

/// Moves this process to a new user namespace in which it is root.
pub(crate) fn nest_as_root() -> Result<()> {
    let own = Ids::current();
    // Otherwise this process's files in /proc belong to the host's root.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)
        // SAFETY: a new user namespace does not affect descriptors or memory.
        .and_then(|()| unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) })
        .to("create a user namespace")?;
    map_self(own, Ids::ROOT)
}
