//! Small steps on the disk that several parts take.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use awf_changes::Time;
use aws_lc_rs::digest::{Context, SHA256};
use rustix::fs::{Timespec, Timestamps, UTIME_OMIT};

use crate::error::{During, Result};

/// Removes a file or a whole directory of our own, if it is there.
pub(crate) fn remove_any(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => match fs::remove_dir_all(path)
        {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                open_up(path).and_then(|()| fs::remove_dir_all(path))
            }
            removed => removed,
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
    .during("remove", path)
}

fn open_up(directory: &Path) -> io::Result<()> {
    fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_up(&entry.path())?;
        }
    }
    Ok(())
}

/// The names in one of the store's directories. One that is missing has none.
pub(crate) fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

pub(crate) fn free_bytes(path: &Path) -> u64 {
    match rustix::fs::statvfs(path) {
        // Some file systems report no size at all.
        Ok(disk) if disk.f_blocks > 0 => disk.f_bavail.saturating_mul(disk.f_frsize),
        _ => u64::MAX,
    }
}

/// A name that stands for these parts.
pub(crate) fn short_digest(parts: &[&[u8]]) -> String {
    let mut digest = Context::new(&SHA256);
    for part in parts {
        digest.update(part);
        digest.update(&[0]);
    }
    hex::encode(&digest.finish().as_ref()[..16])
}

/// Sets the mtime and leaves the atime.
pub(crate) fn times(mtime: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: mtime.seconds, tv_nsec: mtime.nanos.into() },
    }
}
