//! What a search saw, kept for the next one.

use std::path::{Path, PathBuf};

use awf_changes::Time;
use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::path;

/// Workspaces share this many files of memory. One that finds another's there merely searches.
const SLOTS: u8 = 64;

/// What a search saw in one directory.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Listing {
    /// The device, inode and ctime for which the rest holds.
    pub stamp: Option<(u64, u64, Time)>,
    /// It has an entry named `.git` or `HEAD`.
    pub is_suspect: bool,
    pub below: Vec<(ByteBuf, Listing)>,
}

pub(super) struct Memo(PathBuf);

impl Memo {
    pub fn of(root: &Path, memory: &Path) -> Self {
        let slot = digest(&SHA256, path::bytes(root)).as_ref()[0] % SLOTS;
        Self(memory.join(slot.to_string()))
    }

    /// The digest refuses what a crash, or another run, has half written.
    pub fn recall(&self) -> Option<Listing> {
        let file = std::fs::read(&self.0).ok()?;
        let (sum, bytes) = file.split_at_checked(SHA256_OUTPUT_LEN)?;
        (digest(&SHA256, bytes).as_ref() == sum).then(|| postcard::from_bytes(bytes).ok())?
    }

    pub fn keep(&self, listing: &Listing) {
        if let Ok(bytes) = postcard::to_stdvec(listing) {
            // Without the memo, the next run only takes longer.
            let _ = std::fs::write(&self.0, [digest(&SHA256, &bytes).as_ref(), &bytes].concat());
        }
    }
}
