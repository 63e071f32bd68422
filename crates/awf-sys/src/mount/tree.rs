//! Creates paths inside a new root. No symlink in it can lead outside.

use crate::{Context, Ids, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

pub(super) struct Tree {
    root: OwnedFd,
    owner: Option<Ids>,
}

impl Tree {
    pub fn new(root: OwnedFd, owner: Option<Ids>) -> Result<Self> {
        let tree = Self { root, owner };
        tree.give(&tree.root, OsStr::new(".")).to("set the owner of the root")?;
        Ok(tree)
    }

    pub fn find(&self, path: &Path) -> io::Result<OwnedFd> {
        let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT);
        loop {
            // A rename or mount anywhere on the host makes the kernel give up on `..`.
            match fs::openat2(&self.root, path, flags, Mode::empty(), resolve) {
                Err(Errno::AGAIN) => {}
                found => return Ok(found?),
            }
        }
    }

    /// Finds a directory, or creates it and its parents.
    pub fn directory(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.find(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.create(path, |dir, name| fs::mkdirat(dir, name, Mode::from(0o755)))?;
                self.find(path)
            }
            found => found,
        }
    }

    pub fn file(&self, path: &Path, mode: u32) -> io::Result<File> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        self.create(path, |dir, name| fs::openat(dir, name, flags, mode.into())).map(File::from)
    }

    pub fn symlink(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.create(path, |dir, name| fs::symlinkat(target, dir, name))
    }

    pub fn device(&self, path: &Path, number: u64) -> io::Result<()> {
        let kind = FileType::CharacterDevice;
        self.create(path, |dir, name| fs::mknodat(dir, name, kind, Mode::from(0o600), number))
    }

    /// Makes one entry, in place of any file or symlink of that name.
    fn create<T>(
        &self,
        path: &Path,
        make: impl Fn(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = self.directory(parent)?;
        let made = match make(&dir, name) {
            Err(Errno::EXIST) => {
                fs::unlinkat(&dir, name, AtFlags::empty()).and_then(|()| make(&dir, name))
            }
            made => made,
        }?;
        self.give(&dir, name)?;
        Ok(made)
    }

    fn give(&self, dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
        let Some((uid, gid)) = self.owner.map(Ids::raw) else { return Ok(()) };
        fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}
