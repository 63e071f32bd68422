//! Takes from a snapshot all that a change set will ever need of it.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use awf_changes::Time;
use serde_bytes::ByteBuf;

use super::{Base, Seen};
use crate::apply::merge::MAX_MERGED_BYTES;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::{During, Result};
use crate::ignores::Ignores;
use crate::node::{Kind, Node, Stamp, is_directory};
use crate::path::{HostPath, below, root_of};
use crate::patterns::Patterns;
use crate::record::{Record, Setup};
use crate::snapshot::{Entry, Held, Snapshot};
use crate::{dependencies, git};

/// The contents of this many removed files are kept, to tell a host's `touch` from its edit.
const MAX_REMOVED_ORIGINALS: usize = 1000;

pub(super) fn make(
    record: &Record,
    files: &Files,
    setup: &Setup,
    changes: &ChangeSet,
    snapshot: &Snapshot,
) -> Result<Base> {
    let listing = &snapshot.listing;
    let base = Base {
        git_directories: listing.git_directories.iter().cloned().collect(),
        ..Base::default()
    };
    let mut maker = Maker { files, setup, changes, snapshot, launch: record.summary.started, base };
    for (root, entry) in &listing.trees {
        maker.add_concerned(root, entry, false);
        entry.find(root, &|entry| entry.stamp.kind == Kind::Symlink, &mut |path, _| {
            let git_directory =
                path.ancestors().find(|path| maker.base.git_directories.contains(*path));
            maker.base.note_link(record.workspace(), path, git_directory);
        });
    }
    maker.sort()?;
    maker.keep_originals()?;
    for directory in &listing.git_directories {
        maker.add_git_directory(directory)?;
    }
    Ok(maker.base)
}

struct Maker<'a> {
    files: &'a Files,
    setup: &'a Setup,
    changes: &'a ChangeSet,
    snapshot: &'a Snapshot,
    launch: Time,
    base: Base,
}

impl Maker<'_> {
    fn add_concerned(&mut self, directory: &Path, entry: &Entry, is_cleared: bool) {
        for child in entry.children.iter().filter(|child| child.held != Held::Skipped) {
            let path = directory.join(child.name());
            let change = self.changes.entries.get(&*path);
            if is_cleared || change.is_some() {
                self.add(&path, child);
                self.add_concerned(
                    &path,
                    child,
                    is_cleared || change.is_some_and(|change| change.clears),
                );
            }
        }
    }

    fn add(&mut self, path: &Path, entry: &Entry) -> &mut Seen {
        let mut seen = Seen { stamp: entry.stamp, fresh: false, copy: None };
        // The scan does not look at links, so an edit from before the launch shows only now.
        if entry.held == Held::Link
            && let Some(Ok(stat)) = self.snapshot.file(path).map(rustix::fs::lstat)
            && Stamp::from(&stat).attributes.mtime < self.launch
        {
            seen.stamp = Stamp::from(&stat);
        }
        if entry.is_file() && (entry.is_shared || entry.held == Held::Link) {
            self.base.linked.insert(path.into());
        }
        self.base.entries.entry(path.into()).or_insert(seen)
    }

    /// Finds the changed paths that are ignored, and those that are dependencies.
    fn sort(&mut self) -> Result<()> {
        let Self { files, setup, changes, snapshot, .. } = *self;
        let workspace = files.trees.workspace();
        let at_launch = snapshot.ignores(setup);
        let afterwards = Ignores::new(workspace, setup, |path: &Path, limit| {
            match changes.entries.get(path).filter(|_| !path.ends_with("index")) {
                Some(change) => files.bytes(path, change.node.as_ref()?, limit).ok()?,
                None => snapshot.read_as_launched(path, limit),
            }
        });
        let bring_back = Patterns::from_flags(workspace, "--bring-back", &setup.bring_back)?;
        let has = |path: &Path| {
            changes.entries.get(path).is_some_and(|change| change.node.is_some())
                || snapshot.listing.entry(path).is_some()
        };
        let Base { entries, ignored, dependencies, git_directories, .. } = &mut self.base;
        for (path, change) in below(&changes.entries, workspace) {
            let was_directory = entries.get(path).is_some_and(|seen| seen.stamp.is_directory());
            let is_directory =
                is_directory(change.node.as_ref()) || change.node.is_none() && was_directory;
            // A repository that the host has is git's, wherever it lies.
            let is_in_git = || path.ancestors().any(|path| git_directories.contains(path));
            if root_of(ignored, path).is_none()
                && at_launch.ignores(path, is_directory)
                && !is_in_git()
            {
                ignored.insert(path.clone());
            }
            let is_dependency = || {
                dependencies::is_dependency(path, is_directory, has)
                    && (at_launch.ignores(path, is_directory)
                        || afterwards.ignores(path, is_directory))
                    && !dependencies::is_brought_back(&bring_back, path, is_directory)
            };
            if root_of(dependencies, path).is_none()
                && (setup.grafts.contains_key(path) || is_dependency())
            {
                dependencies.insert(path.clone());
            }
        }
        // The guest may have removed one along with a directory above it.
        let swept = setup
            .grafts
            .keys()
            .filter(|path| changes.concerns(path) && root_of(dependencies, path).is_none());
        dependencies.extend(swept.cloned().collect::<Vec<_>>());
        Ok(())
    }

    fn keep_originals(&mut self) -> Result<()> {
        let mut removed = 0;
        for (number, (path, seen)) in self.base.entries.iter_mut().enumerate() {
            let Some(entry) = self.snapshot.listing.entry(path) else { continue };
            let in_git = path.ancestors().find(|path| self.base.git_directories.contains(*path));
            let is_log = |directory| {
                path.strip_prefix(directory)
                    .is_ok_and(|inner| git::File::at(inner) == git::File::Log)
            };
            let is_wanted = entry.is_file()
                && !self.base.linked.contains(path)
                && entry.size() <= MAX_MERGED_BYTES
                && in_git.is_none_or(is_log);
            let is_edited = self
                .changes
                .entries
                .get(path)
                .is_some_and(|change| matches!(change.node, Some(Node::File { .. })));
            if !is_wanted || !is_edited && entry.is_settled && removed >= MAX_REMOVED_ORIGINALS {
                continue;
            }
            let Some(content) = self.snapshot.content(path) else { continue };
            removed += usize::from(!is_edited);
            let name = format!("original-{number}");
            let kept = self.files.kept(&name);
            match create(&kept).and_then(|file| content.copy_to(&file)) {
                // Without room for it, an edit on both sides is a conflict.
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    crate::disk::remove_any(&kept)?;
                    continue;
                }
                copied => copied.during("write", &kept)?,
            }
            self.base.originals.insert(path.clone(), name);
            if !entry.is_settled {
                // The host may have written it again within the tick, so only its contents can tell.
                seen.stamp.ctime = Time::default();
            }
        }
        Ok(())
    }

    fn add_git_directory(&mut self, directory: &HostPath) -> Result<()> {
        let Some(entry) = self.snapshot.listing.entry(directory) else { return Ok(()) };
        let is_changed =
            |directory: &Path| below(&self.changes.entries, directory).next().is_some();
        // A work tree's HEAD names a ref of the directory above.
        let holder = directory
            .ancestors()
            .nth(2)
            .filter(|holder| self.base.git_directories.contains(*holder));
        let is_changed = is_changed(directory) || holder.is_some_and(is_changed);
        let has_new_index = self.changes.entries.contains_key(&*directory.join("index"));
        let mut objects = Vec::new();
        let is_wanted = |entry: &Entry| entry.is_visible() && (is_changed || !entry.is_shared);
        entry.find(directory, &is_wanted, &mut |path, entry| {
            let file = git::File::at(path.strip_prefix(&**directory).unwrap_or(path));
            let is_needed = match file {
                git::File::Index | git::File::SharedIndex => has_new_index,
                git::File::Operation | git::File::Todo | git::File::Strategy | git::File::Head => {
                    true
                }
                file => is_changed && file.is_compared_by_value(),
            };
            if is_needed {
                let copy = file
                    .is_compared_by_value()
                    .then(|| self.snapshot.read(path, git::MAX_FILE_BYTES));
                self.add(path, entry).copy = copy.flatten().map(ByteBuf::from);
            } else if file == git::File::Object && entry.is_file() && is_changed {
                objects.push(path.to_owned());
            }
        });
        let store = self.files.launch_objects(directory);
        for path in objects {
            let link = store.join(path.strip_prefix(directory.join("objects")).unwrap_or(&path));
            self.keep_object(&path, &link).during("keep", &path)?;
        }
        Ok(())
    }

    /// An image's object that the host still has on another file system is not worth a copy.
    fn keep_object(&self, path: &Path, link: &Path) -> io::Result<()> {
        let source = self.snapshot.file(path).unwrap_or_else(|| path.to_owned());
        if fs::hard_link(&source, link).is_ok() {
            return Ok(());
        }
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        if fs::hard_link(&source, link).is_ok() || source.exists() {
            return Ok(());
        }
        self.snapshot.content(path).map_or(Ok(()), |content| content.copy_to(&create(link)?))
    }
}

fn create(path: &Path) -> io::Result<File> {
    File::create(path).or_else(|_| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(path)
    })
}
