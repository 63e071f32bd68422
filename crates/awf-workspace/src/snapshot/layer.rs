//! Writes a listing's changes to a directory, which becomes a layer of the guest's overlay.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::lchown;
use std::path::Path;

use awf_changes::Time;
use awf_sys::Ids;
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::entry::{Entry, Held};
use super::source::{Source, Sources};
use crate::disk::{remove_any, times};
use crate::error::{During, Result};
use crate::node::{FILE_BITS, Kind};
use crate::path::from_bytes;

pub(super) struct Layer<'a> {
    pub directory: &'a Path,
    /// It lies on a layer that has the listing as it was, so a removal needs a whiteout.
    pub is_delta: bool,
    /// Who the entries must belong to, if not to this process.
    pub owner: Option<Ids>,
    /// Files of this size and more are linked if they can be, wherever they are.
    pub large_bytes: u64,
}

impl Layer<'_> {
    pub fn write(&self, root: &Path, entry: &mut Entry, sources: &Sources<'_>) -> Result<()> {
        if !entry.raise_changes() && self.directory.exists() {
            return Ok(());
        }
        self.open_up(entry, self.directory)?;
        let enter = |path: &Path| {
            let directory = self.directory.join(path.strip_prefix(root).unwrap_or(path));
            Ok((awf_sys::fs::locate(&directory)?, directory))
        };
        sources.write_due(root, entry, enter, |(parent, directory), entry, source| {
            match self.create(parent, entry, source, sources) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    remove_any(&directory.join(entry.name())).map_err(io::Error::other)?;
                    self.create(parent, entry, source, sources)
                }
                created => created,
            }
        })?;
        self.close(entry, self.directory)
    }

    /// Makes the changed directories, or lets their owner write in them.
    fn open_up(&self, entry: &Entry, path: &Path) -> Result<()> {
        if entry.held != Held::Due && path.is_dir() {
            fs::chmod(path, Mode::RWXU).during("write", path)?;
        } else {
            if fs::mkdir(path, Mode::RWXU).is_err() {
                remove_any(path)?;
                fs::mkdir(path, Mode::RWXU).during("create", path)?;
            }
            if let Some(Ids { uid, gid }) = self.owner {
                lchown(path, Some(uid), Some(gid)).during("create", path)?;
            }
        }
        let changed = entry.children.iter().filter(|child| child.is_changed && child.is_stored());
        let mut directories = changed.filter(|child| child.stamp.is_directory());
        directories.try_for_each(|child| self.open_up(child, &path.join(child.name())))
    }

    fn create(
        &self,
        parent: &OwnedFd,
        entry: &Entry,
        source: &Source<'_>,
        sources: &Sources<'_>,
    ) -> io::Result<Held> {
        let name = entry.name();
        let attributes = entry.stamp.attributes;
        let stat = if entry.stamp.kind == Kind::Symlink {
            fs::symlinkat(fs::readlinkat(source.parent, source.name, Vec::new())?, parent, name)?;
            if let Some((user, group)) = self.raw_owner() {
                fs::chownat(parent, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            fs::utimensat(parent, name, &times(attributes.mtime), AtFlags::SYMLINK_NOFOLLOW)?;
            fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?
        } else if self.link(parent, entry, source)? {
            return Ok(Held::Link);
        } else {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(fs::openat(parent, name, flags, Mode::RUSR)?);
            sources.copy(entry, source, &file, 0)?;
            if entry.bytes < entry.stamp.size {
                file.set_len(entry.size())?;
            }
            if let Some((user, group)) = self.raw_owner() {
                fs::fchown(&file, Some(user), Some(group))?;
            }
            fs::fchmod(&file, Mode::from_raw_mode(attributes.mode & FILE_BITS))?;
            fs::futimens(&file, &times(attributes.mtime))?;
            fs::fstat(&file)?
        };
        Ok(Held::Copy { inode: stat.st_ino, ctime: Time::new(stat.st_ctime, stat.st_ctime_nsec) })
    }

    fn link(&self, parent: &OwnedFd, entry: &Entry, source: &Source<'_>) -> io::Result<bool> {
        if source.given.is_some() || !entry.is_shared && entry.bytes < self.large_bytes {
            return Ok(false);
        }
        // In a user namespace, an overlay cannot copy up a file of another user or group.
        let own = Ids::current();
        if own.uid != 0 {
            let stat = fs::statat(source.parent, source.name, AtFlags::SYMLINK_NOFOLLOW)?;
            if (stat.st_uid, stat.st_gid) != (own.uid, own.gid) {
                return Ok(false);
            }
        }
        match fs::linkat(source.parent, source.name, parent, entry.name(), AtFlags::empty()) {
            Err(Errno::EXIST) => Err(Errno::EXIST.into()),
            linked => Ok(linked.is_ok()),
        }
    }

    fn raw_owner(&self) -> Option<(Uid, Gid)> {
        self.owner.map(|Ids { uid, gid }| (Uid::from_raw(uid), Gid::from_raw(gid)))
    }

    /// Removes what is gone, and gives the changed directories their modes and times.
    fn close(&self, entry: &mut Entry, path: &Path) -> Result<()> {
        for child in entry.children.iter_mut().filter(|child| child.is_changed) {
            if !child.is_stored() {
                entry.gone.push(child.name.clone());
            } else if child.stamp.is_directory() {
                self.close(child, &path.join(child.name()))?;
            }
            child.is_changed = false;
        }
        for name in entry.gone.drain(..) {
            let path = path.join(from_bytes(&name));
            remove_any(&path)?;
            if self.is_delta {
                whiteout(&path)?;
            }
        }
        entry.held = Held::Copy { inode: 0, ctime: Time::default() };
        entry.is_changed = false;
        let attributes = entry.stamp.attributes;
        fs::utimensat(CWD, path, &times(attributes.mtime), AtFlags::empty())
            .and_then(|()| fs::chmod(path, Mode::from_raw_mode(attributes.mode)))
            .during("write", path)
    }
}

/// Writes the layer between the snapshot and the real directory. It covers all but the files
/// that are read in place, and says whether there are any.
pub(super) fn write_fence(entry: &Entry, path: &Path) -> Result<bool> {
    let mut covered = Vec::new();
    for child in entry.children.iter().filter(|child| child.held != Held::InPlace) {
        if child.children.is_empty() || !write_fence(child, &path.join(child.name()))? {
            covered.push(child.name());
        }
    }
    if covered.len() == entry.children.len() {
        return Ok(false);
    }
    std::fs::create_dir_all(path).during("create", path)?;
    covered.into_iter().try_for_each(|name| whiteout(&path.join(name))).map(|()| true)
}

fn whiteout(path: &Path) -> Result<()> {
    fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0).during("create", path)
}
