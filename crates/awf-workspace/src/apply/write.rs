//! With [`super::create`], the only code that writes to the trees.
//!
//! A file or symlink is built under a temporary name and renamed into place, so that a path
//! always holds one whole version. The version that it replaces is kept first.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use awf_changes::Attributes;
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::create::{Placement, create, fill, move_into, takes_moved_files};
use super::{Role, Step};
use crate::content::Files;
use crate::disk::times;
use crate::error::{During, Error, Result};
use crate::node::{Blob, DIRECTORY_BITS, Kind, Node, SETGID, Stamp, is_directory};
use crate::path::{HostPath, PathMap};
use crate::trees::Trees;

/// Past this many files, one sync of the filesystem is quicker than one for each.
const MAX_SINGLE_SYNCS: usize = 32;
const GIT_LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Writer<'a> {
    files: &'a Files,
    trees: &'a Trees,
    temporary: String,
    is_root: bool,
    /// Where the first name of each group of hard links was written.
    linked: HashMap<usize, PathBuf>,
    syncs: usize,
}

impl<'a> Writer<'a> {
    pub fn new(files: &'a Files, token: &str) -> Self {
        Self {
            files,
            trees: &files.trees,
            temporary: format!(".awf-{token}.tmp"),
            is_root: rustix::process::geteuid().is_root(),
            linked: HashMap::new(),
            syncs: 0,
        }
    }

    pub fn perform(&mut self, steps: &PathMap<Step>) -> Result<()> {
        let is_early = |step: &Step| {
            step.after.is_some() && matches!(step.role, Role::Object | Role::PackedRefs)
        };
        let is_replaced_whole = |step: &Step| {
            step.after.is_none()
                || is_directory(step.before.as_ref()) != is_directory(step.after.as_ref())
        };
        let directories = steps.iter().filter(|(_, step)| is_directory(step.before.as_ref()));
        self.open_up(directories.map(|(path, _)| path));
        self.keep(steps)?;
        for role in [Role::Object, Role::PackedRefs] {
            let early = steps.iter().filter(|(_, step)| is_early(step) && step.role == role);
            self.place_all(early.map(|(path, step)| (&**path, step, step.stamp)))?;
        }
        for (path, step) in steps.iter().rev().filter(|(_, step)| !is_early(step)) {
            if let Some(stamp) = step.stamp.filter(|_| is_replaced_whole(step)) {
                self.remove(path, step, stamp)?;
            }
        }
        let replaced = |step: &Step| step.stamp.filter(|_| !is_replaced_whole(step));
        let late = steps.iter().filter(|(_, step)| !is_early(step));
        self.place_all(late.map(|(path, step)| (&**path, step, replaced(step))))?;
        for (path, step) in steps.iter().rev() {
            if let Some(Node::Directory(attributes)) = step.after {
                self.finish_directory(path, attributes, step.is_visible())?;
            }
        }
        self.sync_rest(self.trees.roots())
    }

    /// Lets the owner into the directories among `paths`, and returns the modes that they had.
    pub fn open_up<'p>(
        &self,
        paths: impl Iterator<Item = &'p HostPath>,
    ) -> Vec<(&'p HostPath, u32)> {
        let mut closed = Vec::new();
        for path in paths.filter(|_| !self.is_root) {
            if let Ok(Some(Stamp { kind: Kind::Directory, attributes, .. })) =
                self.trees.stamp(path)
                && attributes.mode & 0o700 != 0o700
                && self.set_directory_mode(path, attributes.mode | 0o700).is_ok()
            {
                closed.push((path, attributes.mode));
            }
        }
        closed
    }

    pub fn set_directory_mode(&self, path: &Path, mode: u32) -> Result<(), Errno> {
        let mode = Mode::from_raw_mode(mode);
        match self.trees.open_at(path, OFlags::RDONLY | OFlags::DIRECTORY) {
            // Only a real directory is refused this way: a symlink would have been `ELOOP`.
            Err(Errno::ACCESS) => {
                let (parent, name) = self.trees.parent(path)?;
                fs::chmodat(parent, name, mode, AtFlags::empty())
            }
            directory => fs::fchmod(directory?, mode),
        }
    }

    /// Removes the temporary files and git locks that a killed writer with this token left.
    pub fn sweep(&self, steps: &PathMap<Step>) -> Result<()> {
        let remove = |path: &Path| self.trees.remove(path, AtFlags::empty()).during("remove", path);
        let parents: BTreeSet<_> = steps.keys().filter_map(|path| path.parent()).collect();
        for temporary in parents.into_iter().map(|parent| parent.join(&self.temporary)) {
            if self.trees.stamp(&temporary)?.is_some() {
                remove(&temporary)?;
            }
        }
        for (path, _) in steps.iter().filter(|(_, step)| step.role.is_locked()) {
            let lock = lock_path(path);
            if let Some((_, Node::Symlink { target, .. })) = self.trees.current(&lock)?
                && target == *self.temporary
            {
                remove(&lock)?;
            }
        }
        Ok(())
    }

    /// Puts the files that are about to go into the record: by hard link, or else by copy.
    fn keep(&mut self, steps: &PathMap<Step>) -> Result<()> {
        let directory = self.files.kept("");
        let mut opened = None;
        for (path, step) in steps {
            let Some(Node::File { blob: Blob::Kept(name), size, attributes }) = &step.before else {
                continue;
            };
            let kept = match &opened {
                Some(kept) => kept,
                None => opened.insert(open_or_create(&directory).during("create", &directory)?),
            };
            let (parent, file_name) = self.trees.parent(path).during("open", path)?;
            match fs::linkat(parent, file_name, kept, name, AtFlags::empty()) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(_) => {
                    let _ = fs::unlinkat(kept, &self.temporary, AtFlags::empty());
                    self.write_file(kept, path, *size, &Blob::InPlace, *attributes)
                        .and_then(|file| self.sync(&file))
                        .and_then(|()| Ok(fs::renameat(kept, &self.temporary, kept, name)?))
                        .inspect_err(|_| {
                            let _ = fs::unlinkat(kept, &self.temporary, AtFlags::empty());
                        })
                        .during("keep a copy of", path)?;
                }
            }
        }
        if let Some(kept) = opened {
            match std::mem::take(&mut self.syncs) > MAX_SINGLE_SYNCS {
                true => fs::syncfs(kept),
                false => fs::fsync(kept),
            }
            .during("write", &directory)?;
        }
        Ok(())
    }

    fn remove(&self, path: &Path, step: &Step, stamp: Stamp) -> Result<()> {
        if stamp.is_directory() {
            return match self.trees.remove(path, AtFlags::REMOVEDIR) {
                // The host has just put something there, or it is a mount point.
                Err(Errno::NOTEMPTY | Errno::BUSY) if step.after.is_none() => Ok(()),
                result => result.during("remove", path),
            };
        }
        self.locked(path, step.role, || {
            self.expect(path, stamp)?;
            self.trees.remove(path, AtFlags::empty()).during("remove", path)
        })
    }

    /// Directories come first, then new files, then all that may refer to those.
    fn place_all<'s>(
        &mut self,
        steps: impl Iterator<Item = (&'s Path, &'s Step, Option<Stamp>)>,
    ) -> Result<()> {
        let mut rest = Vec::new();
        for (path, step, replaced) in steps {
            if is_directory(step.after.as_ref()) {
                self.place(path, step, replaced)?;
            } else {
                rest.push(Placement { path, step, replaced, is_written: false });
            }
        }
        create(self.files, &mut rest, self.is_root)?;
        let mut unwritten = rest.iter().filter(|it| !it.is_written);
        unwritten.try_for_each(|it| self.place(it.path, it.step, it.replaced))
    }

    /// Writes `step.after` over the entry with the stamp `replaced`, or where there is none.
    fn place(&mut self, path: &Path, step: &Step, replaced: Option<Stamp>) -> Result<()> {
        let node = match &step.after {
            None => return Ok(()),
            Some(Node::Special) => {
                return replaced.map_or(Ok(()), |stamp| self.remove(path, step, stamp));
            }
            Some(Node::Directory(_)) if replaced.is_some() => return Ok(()),
            Some(node) if step.role == Role::Attributes => {
                return self.set_attributes(path, node.attributes(), replaced);
            }
            Some(node) => node,
        };
        let (parent, name) = self.trees.parent(path).during("open the directory of", path)?;
        if let Node::Directory(attributes) = node {
            return self
                .make_directory(&parent, name, path, attributes.mode)
                .during("create", path);
        }
        let placed = self
            .build(&parent, path, node, step.role, replaced.is_some())
            .during("write", path)
            .and_then(|()| {
                self.locked(path, step.role, || self.rename(&parent, name, path, replaced))
            });
        match placed {
            Ok(()) => self.linked.extend(node.link_group().map(|group| (group, path.to_owned()))),
            Err(_) => drop(fs::unlinkat(&parent, &self.temporary, AtFlags::empty())),
        }
        placed
    }

    fn set_attributes(
        &self,
        path: &Path,
        attributes: Attributes,
        stamp: Option<Stamp>,
    ) -> Result<()> {
        let stamp = stamp.ok_or_else(|| Error::EditedMeanwhile(path.to_owned()))?;
        self.expect(path, stamp)?;
        let (parent, name) = self.trees.parent(path).during("open", path)?;
        // Another user's file may be ours to replace, yet not ours to date.
        let _ = fs::utimensat(&parent, name, &times(attributes.mtime), AtFlags::SYMLINK_NOFOLLOW);
        if attributes.mode != stamp.attributes.mode {
            let file = self.trees.open_at(path, OFlags::PATH).during("open", path)?;
            fs::chmod(awf_sys::fs::fd_path(&file), Mode::from_raw_mode(attributes.mode))
                .during("set the mode of", path)?;
        }
        Ok(())
    }

    fn make_directory(
        &self,
        parent: &OwnedFd,
        name: &OsStr,
        path: &Path,
        mode: u32,
    ) -> io::Result<()> {
        match fs::mkdirat(parent, name, Mode::from_raw_mode(mode & DIRECTORY_BITS | 0o700)) {
            // If it is no directory, whatever is to go in it will fail.
            Err(Errno::EXIST) => Ok(()),
            made => made.map_err(io::Error::from).and_then(|()| self.give_away(parent, name, path)),
        }
    }

    /// Makes the file or symlink under the temporary name.
    fn build(
        &mut self,
        parent: &OwnedFd,
        path: &Path,
        node: &Node,
        role: Role,
        replaces: bool,
    ) -> io::Result<()> {
        match node {
            Node::Symlink { mtime, target } => {
                fs::symlinkat(target, parent, &self.temporary)?;
                fs::utimensat(parent, &self.temporary, &times(*mtime), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            Node::File { attributes, blob, .. }
                if role == Role::Output
                    && takes_moved_files(parent)
                    && move_into(
                        self.files,
                        blob,
                        *attributes,
                        parent,
                        self.temporary.as_ref(),
                    ) =>
            {
                return Ok(());
            }
            Node::File { blob, .. } if self.link(parent, blob, node.link_group()) => return Ok(()),
            Node::File { attributes, size, blob } => {
                let file = self.write_file(parent, path, *size, blob, *attributes)?;
                if replaces {
                    // A shared file stays in its group, if we are a member.
                    if let Ok(old) = self.trees.open_at(path, OFlags::PATH).and_then(fs::fstat) {
                        let _ = fs::fchown(&file, None, Some(Gid::from_raw(old.st_gid)));
                    }
                    self.sync(&file)?;
                }
            }
            Node::Directory(_) | Node::Special => {}
        }
        self.give_away(parent, self.temporary.as_ref(), path)
    }

    /// Tries to make the temporary name a hard link to a file that already has these contents.
    fn link(&self, parent: &OwnedFd, blob: &Blob, group: Option<usize>) -> bool {
        let (name, flags) = (&self.temporary, AtFlags::empty());
        match (blob, group.and_then(|group| self.linked.get(&group))) {
            (Blob::Kept(kept), _) => {
                fs::linkat(fs::CWD, self.files.kept(kept), parent, name, flags).is_ok()
            }
            (_, Some(first)) => self
                .trees
                .parent(first)
                .and_then(|(from, first)| fs::linkat(from, first, parent, name, flags))
                .is_ok(),
            _ => false,
        }
    }

    fn write_file(
        &self,
        parent: impl AsFd,
        path: &Path,
        size: u64,
        blob: &Blob,
        attributes: Attributes,
    ) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(parent, &self.temporary, flags, Mode::RUSR | Mode::WUSR)?);
        fill(self.files, &file, path, size, blob, attributes).map(|()| file)
    }

    fn rename(
        &self,
        parent: &OwnedFd,
        name: &OsStr,
        path: &Path,
        replaced: Option<Stamp>,
    ) -> Result<()> {
        if let Some(stamp) = replaced {
            self.expect(path, stamp)?;
        } else {
            match fs::renameat_with(parent, &self.temporary, parent, name, RenameFlags::NOREPLACE) {
                // This filesystem does not know the flag.
                Err(Errno::INVAL) if self.trees.stamp(path)?.is_none() => {}
                Err(Errno::EXIST | Errno::INVAL) => {
                    return Err(Error::EditedMeanwhile(path.to_owned()));
                }
                result => return result.during("write", path),
            }
        }
        fs::renameat(parent, &self.temporary, parent, name).during("replace", path)?;
        // Renaming does nothing at all if both names are links to one file.
        let _ = fs::unlinkat(parent, &self.temporary, AtFlags::empty());
        Ok(())
    }

    fn finish_directory(&self, path: &Path, attributes: Attributes, changed: bool) -> Result<()> {
        let (parent, name) = self.trees.parent(path).during("open", path)?;
        let current = self.trees.stamp(path)?.filter(Stamp::is_directory);
        let current = current.ok_or_else(|| Error::EditedMeanwhile(path.to_owned()))?.attributes;
        if changed {
            // A writer that was killed just after making the directory did not get to this.
            self.give_away_if_ours(&parent, name, path).during("set the owner of", path)?;
        }
        // Another user's directory may be ours to write in, yet not ours to date.
        let _ = fs::utimensat(&parent, name, &times(attributes.mtime), AtFlags::SYMLINK_NOFOLLOW);
        let mode = attributes.mode | (current.mode & SETGID);
        if mode != current.mode {
            self.set_directory_mode(path, mode).during("set the mode of", path)?;
        }
        Ok(())
    }

    /// As root, hands an entry to the owner of its tree.
    fn give_away(&self, parent: &OwnedFd, name: &OsStr, path: &Path) -> io::Result<()> {
        if self.is_root {
            let (user, group) = self.trees.owner(path)?;
            fs::chownat(parent, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }

    fn give_away_if_ours(&self, parent: &OwnedFd, name: &OsStr, path: &Path) -> io::Result<()> {
        if self.is_root && fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_uid == 0 {
            self.give_away(parent, name, path)?;
        }
        Ok(())
    }

    fn expect(&self, path: &Path, stamp: Stamp) -> Result<()> {
        match self.trees.stamp(path)? {
            Some(current) if current.same_version(&stamp) => Ok(()),
            _ => Err(Error::EditedMeanwhile(path.to_owned())),
        }
    }

    /// Acts under git's lock on `path`. Ours is a symlink to the temporary name, which appears in one
    /// step and tells [`Self::sweep`] whose it is.
    fn locked(&self, path: &Path, role: Role, act: impl FnOnce() -> Result<()>) -> Result<()> {
        if !role.is_locked() {
            return act();
        }
        let (lock, deadline) = (lock_path(path), Instant::now() + GIT_LOCK_PATIENCE);
        let (parent, name) = self.trees.parent(&lock).during("lock", path)?;
        loop {
            let taken = match fs::symlinkat(&self.temporary, &parent, name) {
                // This filesystem has no symlinks.
                Err(Errno::PERM | Errno::NOTSUP) => fs::openat(
                    &parent,
                    name,
                    OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                    Mode::RUSR,
                )
                .map(drop),
                taken => taken,
            };
            match taken {
                Ok(()) => {
                    return act().and(
                        fs::unlinkat(&parent, name, AtFlags::empty()).during("remove", &lock),
                    );
                }
                Err(Errno::EXIST) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(Errno::EXIST) => return Err(Error::GitLocked(lock)),
                Err(error) => return Err(error).during("lock", path),
            }
        }
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        self.syncs += 1;
        if self.syncs <= MAX_SINGLE_SYNCS { file.sync_data() } else { Ok(()) }
    }

    fn sync_rest<'p>(&self, roots: impl Iterator<Item = &'p Path>) -> Result<()> {
        for root in roots.filter(|_| self.syncs > MAX_SINGLE_SYNCS) {
            self.trees.open_at(root, OFlags::RDONLY).and_then(fs::syncfs).during("write", root)?;
        }
        Ok(())
    }
}

fn lock_path(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}

fn open_or_create(directory: &Path) -> io::Result<File> {
    std::fs::create_dir_all(directory)?;
    File::open(directory)
}
