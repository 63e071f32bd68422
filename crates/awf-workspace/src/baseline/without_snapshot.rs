//! The base of a run that has no snapshot, as one in format 1 does not.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use awf_changes::{MAX_DEPTH, Time};
use serde::Deserialize;
use serde_bytes::ByteBuf;

use super::{Base, Seen};
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::git;
use crate::node::{Kind, Stamp};
use crate::path::HostPath;
use crate::record::{Part, Record};
use crate::trees::Trees;

/// One frame of [`Part::Walk`]. Each is a four-byte length, then this, then any contents.
#[derive(Deserialize)]
enum Frame {
    Entry { path: HostPath, stamp: Stamp, fresh: bool },
    Copy { path: HostPath, length: u64 },
    GitDirectory(HostPath),
    End,
}

/// Without a whole walk it goes by the trees as they are, whose ctimes tell what has been edited.
pub(super) fn make(record: &Record, files: &Files, changes: &ChangeSet) -> Base {
    let maker = || Maker { trees: &files.trees, changes, base: Base::default() };
    maker().read_walk(&record.path(Part::Walk)).unwrap_or_else(|_| {
        let mut maker = maker();
        for root in files.trees.roots() {
            maker.walk(root, record.summary.started, 0);
        }
        maker.base
    })
}

struct Maker<'a> {
    trees: &'a Trees,
    changes: &'a ChangeSet,
    base: Base,
}

impl Maker<'_> {
    fn read_walk(mut self, path: &Path) -> io::Result<Base> {
        let mut input = BufReader::new(File::open(path)?);
        loop {
            let length = u32::from_le_bytes(take(&mut input, 4)?.try_into().unwrap_or_default());
            match postcard::from_bytes(&take(&mut input, length.into())?)
                .map_err(io::Error::other)?
            {
                Frame::Entry { path, stamp, fresh } => {
                    self.add(&path, Seen { stamp, fresh, copy: None });
                }
                Frame::Copy { path, length } => {
                    let copy = ByteBuf::from(take(&mut input, length)?);
                    self.base.entries.entry(path).and_modify(|seen| seen.copy = Some(copy));
                }
                Frame::GitDirectory(path) => drop(self.base.git_directories.insert(path)),
                Frame::End => return Ok(self.base),
            }
        }
    }

    fn walk(&mut self, directory: &Path, launch: Time, depth: usize) {
        let names = self.trees.names(directory).unwrap_or_default();
        if git::is_git_directory(|wanted| names.iter().any(|name| name == wanted)) {
            self.base.git_directories.insert(directory.into());
        }
        for path in names.iter().map(|name| directory.join(name)) {
            let Ok(Some(stamp)) = self.trees.stamp(&path) else { continue };
            let fresh = stamp.ctime > launch;
            if self.add(&path, Seen { stamp, fresh, copy: None }) && !fresh {
                let copy = self.trees.read(&path, git::MAX_FILE_BYTES).map(ByteBuf::from);
                self.base.entries.entry(HostPath(path.clone())).and_modify(|seen| seen.copy = copy);
            }
            if stamp.is_directory() && depth < MAX_DEPTH {
                self.walk(&path, launch, depth + 1);
            }
        }
    }

    /// Says whether it is one of git's files that are compared by value.
    fn add(&mut self, path: &Path, seen: Seen) -> bool {
        let git_directory =
            path.ancestors().skip(1).find(|path| self.base.git_directories.contains(*path));
        if seen.stamp.kind == Kind::Symlink {
            self.base.note_link(self.trees.workspace(), path, git_directory);
        }
        let file = git_directory
            .and_then(|directory| path.strip_prefix(directory).ok())
            .map(git::File::at);
        let is_compared_by_value = file.is_some_and(git::File::is_compared_by_value);
        if is_compared_by_value || file == Some(git::File::Operation) || self.changes.concerns(path)
        {
            self.base.entries.insert(path.into(), seen);
        }
        is_compared_by_value
    }
}

fn take(input: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(length).read_to_end(&mut bytes)? as u64 == length {
        Ok(bytes)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
