//! Notices when the host runs short of memory or disk, which may explain a failure.

use awf_protocol::message::Troubles;
use awf_sys::cgroup::memory_kills;
use std::path::{Path, PathBuf};

const COUNTERS: &str = "/proc/vmstat";
/// File systems refuse writes a little before their last block is used.
const FULL_BYTES: u64 = 4 << 20;

pub struct Shortages {
    state_dir: PathBuf,
    kills_before: u64,
}

impl Shortages {
    pub fn watch(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned(), kills_before: memory_kills(COUNTERS) }
    }

    /// Call it before the guest's files are removed.
    pub fn found(&self) -> Troubles {
        let disk = rustix::fs::statvfs(&self.state_dir);
        Troubles {
            out_of_memory: memory_kills(COUNTERS) > self.kills_before,
            out_of_disk: disk
                .is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < FULL_BYTES),
            ..Troubles::default()
        }
    }
}
