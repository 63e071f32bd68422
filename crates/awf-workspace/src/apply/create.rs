//! Writes the files that replace nothing. Each is built without a name and then linked, which
//! costs a third less than a rename and lets many be written at once.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use awf_changes::Attributes;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{Role, Step};
use crate::content::Files;
use crate::disk::times;
use crate::error::{During, Error, Result};
use crate::node::{Blob, FILE_BITS, Node, SETGID, Stamp};
use crate::threads;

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
    let count = new.len();
    let siblings = new.chunk_by_mut(|one, other| one.path.parent() == other.path.parent());
    let batches = siblings.flat_map(|siblings| siblings.chunks_mut(BATCH)).collect();
    threads::try_each(batches, count, |batch| create_siblings(files, batch, is_root))
}

fn create_siblings(
    files: &Files,
    siblings: &mut [&mut Placement<'_>],
    is_root: bool,
) -> Result<()> {
    let first = siblings[0].path;
    let (parent, _) = files.trees.parent(first).during("open the directory of", first)?;
    let may_move =
        siblings.iter().any(|it| it.step.role == Role::Output) && takes_moved_files(&parent);
    for Placement { path, step, is_written, .. } in siblings {
        let path = *path;
        let name = path.file_name().unwrap_or_default();
        let Some(Node::File {
            attributes,
            size,
            blob: blob @ (Blob::Packed { link_group: None, .. } | Blob::Moved(_)),
        }) = step.after.as_ref().filter(|_| !step.role.is_locked())
        else {
            continue;
        };
        if may_move
            && step.role == Role::Output
            && move_into(files, blob, *attributes, &parent, name)
        {
            *is_written = true;
            continue;
        }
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
        match give_name(&file, &parent, name) {
            Ok(()) => *is_written = true,
            Err(Errno::EXIST) => return Err(Error::EditedMeanwhile(path.to_owned())),
            Err(_) => break,
        }
    }
    Ok(())
}

/// A file that was made elsewhere lacks the group or the access list that a directory hands down.
pub(super) fn takes_moved_files(directory: &OwnedFd) -> bool {
    let list =
        fs::getxattr(awf_sys::fs::fd_path(directory), "system.posix_acl_default", &mut [0u8; 0]);
    list.is_err() && fs::fstat(directory).is_ok_and(|stat| stat.st_mode & SETGID == 0)
}

/// Tries to give the guest's own file this name, so that there is no second copy of it.
pub(super) fn move_into(
    files: &Files,
    blob: &Blob,
    attributes: Attributes,
    parent: &OwnedFd,
    name: &OsStr,
) -> bool {
    let Blob::Moved(number) = blob else { return false };
    let source = files.moved(*number);
    let link = || -> io::Result<bool> {
        let file = File::open(&source)?;
        // Extended attributes do not come back.
        if fs::flistxattr(&file, &mut [0u8; 0])? > 0 {
            return Ok(false);
        }
        fs::fchmod(&file, Mode::from_raw_mode(attributes.mode & FILE_BITS))?;
        fs::futimens(&file, &times(attributes.mtime))?;
        Ok(fs::linkat(fs::CWD, &source, parent, name, AtFlags::empty()).is_ok())
    };
    link().unwrap_or(false)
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
