//! How the paths that a change set concerns stood at launch.

mod from_snapshot;
mod without_snapshot;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::Result;
use crate::git;
use crate::node::{Blob, Node, Stamp};
use crate::path::{HostPath, PathMap, root_of};
use crate::record::{Part, Record, Setup};
use crate::snapshot::Snapshot;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Base {
    /// The paths that the change set concerns, and the files that give git's state.
    pub entries: PathMap<Seen>,
    pub git_directories: BTreeSet<HostPath>,
    /// The symlinks that stand where a file would be run, and so make their targets run.
    pub running_links: Vec<HostPath>,
    /// The copied index of each git directory, parsed when a merge first needs it.
    #[serde(skip)]
    pub indexes: RefCell<PathMap<Option<git::Index>>>,
    /// The outermost of the changed paths that git ignored.
    pub ignored: BTreeSet<HostPath>,
    /// The outermost of the changed paths that stay on the guest's side.
    pub dependencies: BTreeSet<HostPath>,
    /// The files that snapshots link to, so that their ctimes tell nothing.
    pub linked: BTreeSet<HostPath>,
    /// The name among the record's kept files of each file's contents.
    pub originals: PathMap<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    pub stamp: Stamp,
    /// The host changed this entry after the launch, before the stamp was taken.
    pub fresh: bool,
    pub copy: Option<ByteBuf>,
}

impl Base {
    /// Loads the record's base, or makes it and lets go of the snapshot.
    pub fn of(
        record: &Record,
        files: &Files,
        setup: &Setup,
        changes: &ChangeSet,
        snapshot: Option<Snapshot>,
    ) -> Result<Self> {
        if record.has(Part::Base) {
            Snapshot::release(record)?;
            return record.load(Part::Base);
        }
        let base = match snapshot.or_else(|| Snapshot::of(record)) {
            Some(snapshot) => from_snapshot::make(record, files, setup, changes, &snapshot)?,
            None => without_snapshot::make(record, files, changes),
        };
        record.commit(Part::Base, &base)?;
        record.remove(Part::Walk)?;
        Snapshot::release(record)?;
        Ok(base)
    }

    pub fn copy(&self, path: &Path) -> Option<&[u8]> {
        Some(self.entries.get(path)?.copy.as_ref()?)
    }

    /// The file as the guest first saw it, if the record has its contents.
    pub fn original(&self, files: &Files, path: &Path) -> Option<Node> {
        let Stamp { attributes, size, .. } = self.entries.get(path)?.stamp;
        if let Some(copy) = self.copy(path) {
            return Some(Node::inline(attributes, copy.to_vec()));
        }
        let name = self.originals.get(path)?;
        // It was not synced, so a power cut may have emptied it.
        let is_whole = files.kept(name).metadata().is_ok_and(|file| file.len() == size);
        is_whole.then(|| Node::File { attributes, size, blob: Blob::Kept(name.clone()) })
    }

    /// Whether `current` is the very entry that was there at launch. Any directory is.
    pub fn is_untouched(&self, path: &Path, current: Option<&Stamp>) -> bool {
        match (self.entries.get(path), current) {
            (Some(seen), Some(current)) if seen.stamp.is_directory() => current.is_directory(),
            (Some(seen), Some(_)) if seen.fresh => false,
            (Some(seen), Some(current)) if self.linked.contains(path) => {
                seen.stamp.same_version(current)
            }
            (Some(seen), Some(current)) => seen.stamp == *current,
            (seen, current) => seen.is_none() && current.is_none(),
        }
    }

    pub fn ignored_root(&self, path: &Path) -> Option<&HostPath> {
        root_of(&self.ignored, path)
    }

    /// Notes a symlink if it makes a tool run its target. `git_directory` is the nearest above it.
    fn note_link(&mut self, workspace: &Path, path: &Path, git_directory: Option<&Path>) {
        let inner = git_directory.and_then(|directory| path.strip_prefix(directory).ok());
        if crate::planted::is_run_through(
            path.strip_prefix(workspace).unwrap_or(path),
            inner.map(git::File::at),
        ) {
            self.running_links.push(path.into());
        }
    }
}
