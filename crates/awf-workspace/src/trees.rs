//! The only way into the workspace and its git directories.
//!
//! Every path is resolved by the kernel beneath a tree's root, and never through a symlink.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;

use crate::error::{During, Result};
use crate::node::{Blob, Kind, Node, Stamp};

pub(crate) struct Trees(Vec<Root>);

struct Root {
    path: PathBuf,
    directory: Option<OwnedFd>,
    owner: (Uid, Gid),
}

impl Trees {
    pub fn open<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let open = |path: &Path| -> io::Result<Root> {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let directory =
                fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
            let stat = fs::fstat(&directory)?;
            let owner = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
            Ok(Root { path: path.to_owned(), directory: Some(directory), owner })
        };
        let roots = paths.into_iter().map(|path| open(path).during("open", path));
        roots.collect::<Result<_>>().map(Self)
    }

    /// For showing a run: a tree that is gone reads as an empty one.
    pub fn open_or_missing<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let open = |path: &Path| match Self::open([path]) {
            Ok(Self(roots)) => roots,
            Err(_) => {
                vec![Root { path: path.to_owned(), directory: None, owner: (Uid::ROOT, Gid::ROOT) }]
            }
        };
        Self(paths.into_iter().flat_map(open).collect())
    }

    pub fn workspace(&self) -> &Path {
        &self.0[0].path
    }

    pub fn roots(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|root| root.path.as_path())
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.locate(path).is_ok()
    }

    /// `path` as the user knows it: relative to the workspace, if it is in there.
    pub fn relative(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.workspace()).unwrap_or(path).to_owned()
    }

    /// Who owns the tree that holds `path`.
    pub fn owner(&self, path: &Path) -> io::Result<(Uid, Gid)> {
        Ok(self.locate(path)?.0.owner)
    }

    fn locate<'a>(&self, path: &'a Path) -> Result<(&Root, &'a Path), Errno> {
        let mut roots = self.0.iter();
        let found = roots.find_map(|root| Some((root, path.strip_prefix(&root.path).ok()?)));
        found.ok_or(Errno::XDEV)
    }

    pub fn open_at(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let (root, relative) = self.locate(path)?;
        let relative = if relative.as_os_str().is_empty() { Path::new(".") } else { relative };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        fs::openat2(
            root.directory.as_ref().ok_or(Errno::NOENT)?,
            relative,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )
    }

    /// The directory that holds `path`, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr), Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open_at(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    pub fn stamp(&self, path: &Path) -> Result<Option<Stamp>> {
        let found = self.open_at(path, OFlags::PATH | OFlags::NOFOLLOW).and_then(fs::fstat);
        match found {
            Ok(stat) => Ok(Some(Stamp::from(&stat))),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error).during("look at", path),
        }
    }

    /// The entry that `stamp` was taken of.
    pub fn node(&self, path: &Path, stamp: &Stamp) -> Result<Node> {
        let Stamp { attributes, size, .. } = *stamp;
        Ok(match stamp.kind {
            Kind::Directory => Node::Directory(attributes),
            Kind::File => Node::File { attributes, size, blob: Blob::InPlace },
            Kind::Special => Node::Special,
            Kind::Symlink => {
                let target = self
                    .parent(path)
                    .and_then(|(parent, name)| fs::readlinkat(parent, name, Vec::new()))
                    .during("read the symlink", path)?;
                let target = OsString::from_vec(target.into_bytes());
                Node::Symlink { mtime: attributes.mtime, target }
            }
        })
    }

    /// What is at `path` now.
    pub fn current(&self, path: &Path) -> Result<Option<(Stamp, Node)>> {
        let stamp = self.stamp(path)?;
        stamp.map(|stamp| Ok((stamp, self.node(path, &stamp)?))).transpose()
    }

    pub fn file(&self, path: &Path) -> io::Result<File> {
        Ok(self.open_at(path, OFlags::RDONLY | OFlags::NONBLOCK)?.into())
    }

    /// The contents of a regular file, unless it is missing, unreadable or longer than `limit`.
    pub fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        read_small(self.file(path).ok()?, limit)
    }

    /// Whether some process on the host has the file open for writing.
    pub fn has_writer(&self, path: &Path) -> bool {
        let is_file = matches!(self.stamp(path), Ok(Some(Stamp { kind: Kind::File, .. })));
        is_file && self.file(path).is_ok_and(|file| awf_sys::writers::has_writer(&file))
    }

    /// How many names the entry has.
    pub fn links(&self, path: &Path) -> Option<u64> {
        let stat = self.open_at(path, OFlags::PATH | OFlags::NOFOLLOW).and_then(fs::fstat).ok()?;
        Some(u64::from(u32::try_from(stat.st_nlink).unwrap_or(u32::MAX)))
    }

    pub fn names(&self, path: &Path) -> io::Result<Vec<OsString>> {
        awf_changes::names_in(self.open_at(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    pub fn remove(&self, path: &Path, flags: AtFlags) -> Result<(), Errno> {
        let (parent, name) = self.parent(path)?;
        fs::unlinkat(parent, name, flags)
    }
}

/// Like [`Trees::read`], for a path that the user chose and that may lead through symlinks.
pub(crate) fn read_anywhere(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    read_small(fs::open(path, flags, Mode::empty()).ok()?.into(), limit)
}

fn read_small(file: File, limit: u64) -> Option<Vec<u8>> {
    let size = file.metadata().ok().filter(|metadata| metadata.is_file())?.len();
    if size > limit {
        return None;
    }
    let mut bytes = Vec::with_capacity(usize::try_from(size).ok()?);
    file.take(limit).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
