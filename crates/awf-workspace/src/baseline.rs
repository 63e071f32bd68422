//! How the paths that a change set concerns stood at launch.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::changes::ChangeSet;
use crate::error::{During, Result};
use crate::node::{Kind, Stamp};
use crate::path::{HostPath, PathMap};
use crate::record::{Part, Record, Setup};
use crate::walk::{Sighting, Walk};
use crate::{git, planted};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Base {
    /// The paths that the change set concerns, and git's refs, index and settings.
    pub entries: PathMap<Seen>,
    pub git_directories: BTreeSet<HostPath>,
    /// The symlinks that stand where a file would be run, and so make their targets run.
    pub running_links: Vec<HostPath>,
    /// The copied index of each git directory, parsed when a merge first needs it.
    #[serde(skip)]
    pub indexes: RefCell<PathMap<Option<git::Index>>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub stamp: Stamp,
    /// The host changed this entry after the launch, before the walk reached it.
    pub fresh: bool,
    pub copy: Option<ByteBuf>,
}

impl Base {
    /// Loads the record's base, or makes it from the walk. A walk that was cut short is redone:
    /// ctimes still tell what the host has edited since the launch.
    pub fn of(record: &Record, setup: &Arc<Setup>, changes: &ChangeSet) -> Result<Self> {
        if record.has(Part::Base) {
            return record.load(Part::Base);
        }
        let walk = record.path(Part::Walk);
        let base = Self::sift(&walk, record.workspace(), changes).or_else(|_| {
            Walk::start(record, setup.clone())?.wait()?;
            Self::sift(&walk, record.workspace(), changes).during("read", &walk)
        })?;
        record.commit(Part::Base, &base)?;
        record.remove(Part::Walk)?;
        Ok(base)
    }

    fn sift(walk: &Path, workspace: &Path, changes: &ChangeSet) -> io::Result<Self> {
        let mut input = BufReader::new(File::open(walk)?);
        let (mut base, mut frame) = (Self::default(), Vec::new());
        let mut git_roots: Vec<HostPath> = Vec::new();
        loop {
            let mut length = [0; 4];
            input.read_exact(&mut length)?;
            read_into(&mut input, u32::from_le_bytes(length).into(), &mut frame)?;
            match postcard::from_bytes(&frame).map_err(io::Error::other)? {
                Sighting::Entry { path, stamp, fresh } => {
                    while git_roots.pop_if(|root| !path.starts_with(&**root)).is_some() {}
                    let inner = git_roots.last().and_then(|root| path.strip_prefix(&**root).ok());
                    let git_file = inner.map(git::File::at);
                    if stamp.kind == Kind::Symlink
                        && planted::is_run_through(
                            path.strip_prefix(workspace).unwrap_or(&path),
                            git_file,
                        )
                    {
                        base.running_links.push(path.clone());
                    }
                    if git_file.is_some_and(git::File::is_compared_by_value)
                        || changes.concerns(&path)
                    {
                        base.entries.insert(path, Seen { stamp, fresh, copy: None });
                    }
                }
                Sighting::Copy { path, length } => {
                    read_into(&mut input, length, &mut frame)?;
                    if let Some(seen) = base.entries.get_mut(&path) {
                        seen.copy = Some(ByteBuf::from(frame.as_slice()));
                    }
                }
                Sighting::GitDirectory(path) => {
                    git_roots.push(path.clone());
                    base.git_directories.insert(path);
                }
                Sighting::End => return Ok(base),
            }
        }
    }

    pub fn copy(&self, path: &Path) -> Option<&[u8]> {
        Some(self.entries.get(path)?.copy.as_ref()?)
    }

    /// Whether `current` is the very entry that was there at launch. Any directory is.
    pub fn is_untouched(&self, path: &Path, current: Option<&Stamp>) -> bool {
        match (self.entries.get(path), current) {
            (Some(seen), Some(current)) if seen.stamp.is_directory() => current.is_directory(),
            (Some(seen), Some(current)) => !seen.fresh && seen.stamp == *current,
            (seen, current) => seen.is_none() && current.is_none(),
        }
    }
}

fn read_into(input: &mut impl Read, length: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.clear();
    if input.take(length).read_to_end(buffer)? as u64 == length {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}
