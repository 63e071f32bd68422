//! Writes the files that replace nothing. Each is built without a name and then linked, which
//! costs a third less than a rename and lets many be written at once.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use awf_changes::{Attributes, Time};
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::Step;
use crate::content::Files;
use crate::error::{During, Error, Result};
use crate::node::{Blob, FILE_BITS, Node, Stamp};
use crate::threads;

/// Fewer files are not worth starting threads for.
const SHARED_FROM: usize = 256;
/// One thread takes at most this many files of a directory at a time.
const BATCH: usize = 128;

/// A step's `after`, on its way to `path`.
pub(super) struct Placement<'a> {
    pub path: &'a Path,
    pub step: &'a Step,
    /// The entry that it replaces.
    pub replaced: Option<Stamp>,
    pub is_written: bool,
}

/// Writes those of the `placements` that are new files. It leaves hard links, files that need
/// git's lock, and those on a filesystem that refuses to make or link a file without a name.
pub(super) fn create(files: &Files, placements: &mut [Placement<'_>], is_root: bool) -> Result<()> {
    let is_new = |it: &Placement<'_>| {
        it.replaced.is_none() && matches!(it.step.after, Some(Node::File { .. }))
    };
    let mut new: Vec<_> = placements.iter_mut().filter(|it| is_new(it)).collect();
    let (failure, is_many) = (OnceLock::new(), new.len() >= SHARED_FROM);
    let siblings = new.chunk_by_mut(|one, other| one.path.parent() == other.path.parent());
    let mut batches = siblings.flat_map(|siblings| siblings.chunks_mut(BATCH));
    let write = |batch: &mut [&mut Placement<'_>]| {
        if failure.get().is_none()
            && let Err(error) = create_siblings(files, batch, is_root)
        {
            failure.get_or_init(|| error);
        }
    };
    if is_many {
        threads::share(|scope| batches.by_ref().for_each(|batch| scope.spawn(|_| write(batch))));
    }
    batches.for_each(write);
    failure.into_inner().map_or(Ok(()), Err)
}

fn create_siblings(
    files: &Files,
    siblings: &mut [&mut Placement<'_>],
    is_root: bool,
) -> Result<()> {
    let first = siblings[0].path;
    let (parent, _) = files.trees.parent(first).during("open the directory of", first)?;
    for Placement { path, step, is_written, .. } in siblings {
        let path = *path;
        let Some(Node::File {
            attributes,
            size,
            blob: blob @ Blob::Packed { link_group: None, .. },
        }) = step.after.as_ref().filter(|_| !step.role.is_locked())
        else {
            continue;
        };
        let flags = OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC;
        let Ok(file) = fs::openat(&parent, ".", flags, Mode::RUSR | Mode::WUSR).map(File::from)
        else {
            break;
        };
        fill(files, &file, path, *size, blob, *attributes).during("write", path)?;
        if is_root {
            let (user, group) = files.trees.owner(path).during("write", path)?;
            fs::fchown(&file, Some(user), Some(group)).during("write", path)?;
        }
        match give_name(&file, &parent, path.file_name().unwrap_or_default()) {
            Ok(()) => *is_written = true,
            Err(Errno::EXIST) => return Err(Error::EditedMeanwhile(path.to_owned())),
            Err(_) => break,
        }
    }
    Ok(())
}

fn give_name(file: &File, parent: &OwnedFd, name: &OsStr) -> Result<(), Errno> {
    match fs::linkat(file, "", parent, name, AtFlags::EMPTY_PATH) {
        // Before Linux 6.10, only root may link a descriptor itself.
        Err(Errno::NOENT) => {
            let link = format!("/proc/self/fd/{}", file.as_raw_fd());
            fs::linkat(fs::CWD, link, parent, name, AtFlags::SYMLINK_FOLLOW)
        }
        linked => linked,
    }
}

/// Gives an empty file its contents and attributes.
pub(super) fn fill(
    files: &Files,
    file: &File,
    path: &Path,
    size: u64,
    blob: &Blob,
    attributes: Attributes,
) -> io::Result<()> {
    files.content(path, size, blob)?.copy_to(file)?;
    fs::fchmod(file, Mode::from_raw_mode(attributes.mode & FILE_BITS))?;
    Ok(fs::futimens(file, &times(attributes.mtime))?)
}

pub(super) fn times(mtime: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: mtime.seconds, tv_nsec: mtime.nanos.into() },
    }
}
