//! Reading the files that a snapshot is to hold.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::entry::{Entry, Held};
use crate::content::Content;
use crate::error::{During, Result};
use crate::node::Stamp;
use crate::path::{PathMap, below};
use crate::threads;

/// One thread takes at most this many files of a directory at a time.
const BATCH: usize = 128;

/// Paths at which the guest gets something else than the host has: what lies at another path, or
/// with `None` nothing.
#[derive(Default)]
pub(crate) struct Grafts(pub PathMap<Option<PathBuf>>);

impl Grafts {
    pub fn source(&self, directory: &Path, name: &Path) -> Option<&Path> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&*directory.join(name))?.as_deref()
    }

    /// The name of each graft in the directory, and whether something is there.
    pub fn in_directory<'a>(
        &'a self,
        directory: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, bool)> {
        let direct =
            below(&self.0, directory).filter(move |(path, _)| path.parent() == Some(directory));
        direct.filter_map(|(path, source)| Some((Path::new(path.file_name()?), source.is_some())))
    }
}

/// Opens a canonical path, and fails if a symlink has been put in its way.
pub(super) fn open_exactly(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    fs::openat2(fs::CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub(super) struct Sources<'a> {
    pub grafts: &'a Grafts,
    /// The bytes of the entries that are [given](Entry::given).
    pub given: PathMap<Vec<u8>>,
    /// Some file changed between the scan and its copy.
    pub is_stale: AtomicBool,
}

/// Files and symlinks of one directory that are due.
pub(super) struct Batch<'a> {
    /// The directory as the guest knows it.
    pub path: PathBuf,
    source: PathBuf,
    entries: Vec<&'a mut Entry>,
}

/// Where one entry is read from.
pub(super) struct Source<'a> {
    pub parent: &'a OwnedFd,
    pub name: &'a Path,
    pub given: Option<&'a [u8]>,
}

impl Sources<'_> {
    /// Calls `write` for each entry of the tree that is due and no directory, on several threads.
    /// It says how the snapshot now holds the entry.
    pub fn write_due<T>(
        &self,
        root: &Path,
        entry: &mut Entry,
        enter: impl Fn(&Path) -> io::Result<T> + Sync,
        write: impl Fn(&T, &Entry, &Source<'_>) -> io::Result<Held> + Sync,
    ) -> Result<()> {
        let mut batches = Vec::new();
        self.collect(entry, root.to_owned(), root.to_owned(), &mut batches);
        let files = batches.iter().map(|batch| batch.entries.len()).sum();
        threads::try_each(batches, files, |Batch { path, source, entries }| {
            let place = enter(&path).during("take a snapshot of", &path)?;
            let parent = open_exactly(&source, OFlags::PATH | OFlags::DIRECTORY);
            for entry in entries {
                let file = path.join(entry.name());
                let given = self.given.get(&*file).map(Vec::as_slice);
                if given.is_none() {
                    entry.given = None;
                }
                let name = self.grafts.source(&path, entry.name()).unwrap_or(entry.name());
                let written = match &parent {
                    Ok(parent) => write(&place, entry, &Source { parent, name, given }),
                    Err(error) => Err((*error).into()),
                };
                self.note(entry, written).during("take a snapshot of", &file)?;
            }
            Ok(())
        })
    }

    fn collect<'a>(
        &self,
        entry: &'a mut Entry,
        path: PathBuf,
        source: PathBuf,
        batches: &mut Vec<Batch<'a>>,
    ) {
        let mut due = Vec::new();
        for child in entry.children.iter_mut().filter(|child| child.is_changed) {
            if child.stamp.is_directory() {
                let graft = self.grafts.source(&path, child.name());
                let source = graft.map_or_else(|| source.join(child.name()), Path::to_owned);
                self.collect(child, path.join(child.name()), source, batches);
            } else if child.held == Held::Due {
                due.push(child);
            }
        }
        while !due.is_empty() {
            let entries = due.split_off(due.len().saturating_sub(BATCH));
            batches.push(Batch { path: path.clone(), source: source.clone(), entries });
        }
    }

    /// The host's own doings are no failure.
    fn note(&self, entry: &mut Entry, written: io::Result<Held>) -> io::Result<()> {
        match written {
            Ok(held) => entry.held = held,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                entry.leave_out(Held::Unreadable)
            }
            Err(error) if is_gone(&error) => {
                entry.leave_out(Held::Skipped);
                self.is_stale.store(true, Ordering::Relaxed);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Copies as much of the file as the scan saw to `offset` in `target`.
    pub fn copy(
        &self,
        entry: &Entry,
        source: &Source<'_>,
        target: &File,
        offset: u64,
    ) -> io::Result<()> {
        if let Some(bytes) = source.given {
            return Content::Memory(bytes).copy_into(target, offset).map(drop);
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::openat(source.parent, source.name, flags, Mode::empty())?);
        let content = Content::first_of(file, entry.stamp.size, entry.bytes < entry.stamp.size)?;
        let copied = content.copy_into(target, offset);
        let is_same = match &content {
            Content::Disk { file, .. } => Stamp::from(&fs::fstat(file)?).same_version(&entry.stamp),
            Content::Memory(_) => true,
        };
        if is_same {
            return copied.map(drop);
        }
        // The next scan finds another stamp, and copies it again.
        self.is_stale.store(true, Ordering::Relaxed);
        Ok(())
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::INVAL | Errno::NXIO)
    )
}
