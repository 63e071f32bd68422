//! Opens the files that a run logs to.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use rustix::fs::{Mode, OFlags};

/// Opens a log for appending. Its directory may have been writable by an earlier guest, so a link
/// or a special file in its place is an error.
pub fn open_log(directory: impl AsFd, path: &Path) -> io::Result<File> {
    let append = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC;
    let wary = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::openat(directory, path, append | wary, Mode::from(0o644))?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.nlink() > 1 {
        return Err(io::Error::other("it is a link or a special file; remove it"));
    }
    Ok(file)
}
