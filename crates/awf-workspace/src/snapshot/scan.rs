//! Compares the host's trees with a listing, as `git status` does, and notes the differences in it.
//!
//! A directory that has its old stamp is not read again, and the links in it are not looked at.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use awf_changes::{MAX_DEPTH, Time};
use rayon_core::Scope;
use rustix::fs::{self, Access, AtFlags, FileType, FsWord, OFlags, RawDir, Stat};
use rustix::io::Errno;

use super::entry::{Entry, Held};
use super::source::{Grafts, open_exactly};
use crate::ignores::Ignores;
use crate::node::{Kind, Stamp};
use crate::path::bytes;
use crate::patterns::Hiding;
use crate::{git, threads};

/// A longer path would not fit the kernel's limit once it is below the snapshot's directory.
const MAX_DIRECTORY_BYTES: usize = 3400;

/// ext4, XFS, tmpfs and Btrfs change a directory's ctime with each of its entries.
const RELIABLE: [FsWord; 4] = [0xef53, 0x5846_5342, 0x0102_1994, 0x9123_683e];
/// A file can change again within the clock tick of its last change, and keep its times.
const TICK_NANOS: i64 = 20_000_000;
/// The same for a file system that keeps no fractions of a second.
const SLOW_TICK_NANOS: i64 = 2_000_000_000;
/// Fewer entries are not worth starting threads for.
const SHARED_FROM: usize = 500;

pub(crate) struct Rules<'a> {
    pub hiding: &'a Hiding,
    /// Without these, only repositories and hidden paths are looked for.
    pub ignores: Option<&'a Ignores<'a>>,
    pub grafts: &'a Grafts,
}

/// The lists are in no particular order.
#[derive(Default)]
pub(crate) struct Found {
    pub git_directories: Vec<PathBuf>,
    /// The directories that have a `.git` and that git does not ignore.
    pub work_trees: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub too_deep: Vec<PathBuf>,
    /// A directory had to be read, so the listing is worth storing again.
    pub has_read: bool,
}

/// Its threads have finished when it returns.
pub(crate) fn scan(root: &Path, entry: &mut Entry, rules: &Rules<'_>, found: Found) -> Found {
    let is_reliable = fs::statfs(root).is_ok_and(|disk| RELIABLE.contains(&disk.f_type));
    let scan = Scan {
        rules,
        reliable_device: fs::stat(root).ok().filter(|_| is_reliable).map(|stat| stat.st_dev),
        started: Time::now(),
        has_read: AtomicBool::new(found.has_read),
        found: Mutex::new(found),
    };
    let root = Place { path: root.to_owned(), graft: None, depth: 0, area: Area::Tracked, entry };
    let mut pending = vec![root];
    let mut entries = 0;
    while let Some(place) = pending.pop() {
        entries += scan.visit(place, &mut |below| pending.push(below));
        if entries >= SHARED_FROM && pending.len() > 1 {
            threads::share(|scope| pending.drain(..).for_each(|place| scan.spawn(scope, place)));
        }
    }
    let found = std::mem::take(&mut *scan.found());
    Found { has_read: scan.has_read.load(Ordering::Relaxed), ..found }
}

/// A directory that is still to be visited.
struct Place<'a> {
    path: PathBuf,
    /// Where its entries are read from, if not at `path`.
    graft: Option<PathBuf>,
    depth: usize,
    area: Area,
    entry: &'a mut Entry,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Area {
    Tracked,
    Ignored,
    Git,
    Objects,
}

struct Scan<'a> {
    rules: &'a Rules<'a>,
    reliable_device: Option<u64>,
    started: Time,
    has_read: AtomicBool,
    found: Mutex<Found>,
}

impl Scan<'_> {
    fn spawn<'s, 'l: 's>(&'s self, scope: &Scope<'s>, place: Place<'l>) {
        scope.spawn(move |scope| {
            self.visit(place, &mut |below| self.spawn(scope, below));
        });
    }

    fn found(&self) -> MutexGuard<'_, Found> {
        self.found.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how many entries the directory has.
    fn visit<'l>(&self, place: Place<'l>, then: &mut dyn FnMut(Place<'l>)) -> usize {
        let Place { path, graft, depth, mut area, entry } = place;
        let source = graft.as_deref().unwrap_or(&path);
        let (mut directory, is_known) = match self.refresh(entry, &path, source, depth) {
            Ok(refreshed) => refreshed,
            Err(error) => {
                if error == Errno::NAMETOOLONG {
                    self.found().too_deep.push(path);
                }
                let is_gone = matches!(error, Errno::NOENT | Errno::NOTDIR | Errno::LOOP);
                entry.leave_out(if is_gone { Held::Skipped } else { Held::Unreadable });
                return 0;
            }
        };
        let has = |name: &str| entry.position(name.as_bytes()).is_ok();
        if area == Area::Tracked && has(".git") {
            self.found().work_trees.push(path.clone());
        }
        let is_git = path.ends_with(".git") || git::is_git_directory(has);
        if is_git {
            area = Area::Git;
            self.found().git_directories.push(path.clone());
        }
        let count = entry.children.len();
        for child in &mut entry.children {
            let child_graft = self.rules.grafts.source(&path, child.name());
            let is_as_listed = is_known && child.is_visible() && child.stamp.is_directory()
                || is_known && child.held == Held::Link && area != Area::Tracked;
            if !is_as_listed && self.rules.ignores.is_some() {
                if directory.is_none() {
                    directory = open_exactly(source, OFlags::PATH | OFlags::DIRECTORY).ok();
                }
                self.compare(child, directory.as_ref(), child_graft, area);
            }
            if self.rules.hiding.hides(&path, child.name(), child.stamp.is_directory()) {
                self.found().hidden.push(path.join(child.name()));
                child.leave_out(Held::Hidden);
            } else if child.stamp.is_directory() {
                let path = path.join(child.name());
                let area = match area {
                    _ if child_graft.is_some() => Area::Ignored,
                    Area::Git if is_object_store(&path, is_git) => Area::Objects,
                    // A directory that was copied is safe to copy again, unlike one that was linked.
                    Area::Tracked if (child.is_shared || !is_known) && self.ignores(&path) => {
                        Area::Ignored
                    }
                    area => area,
                };
                child.is_shared = matches!(area, Area::Ignored | Area::Objects);
                let inherited = || graft.as_ref().map(|graft| graft.join(child.name()));
                let graft = child_graft.map(Path::to_owned).or_else(inherited);
                then(Place { path, graft, depth: depth + 1, area, entry: child });
            } else {
                child.is_shared = matches!(area, Area::Ignored | Area::Objects);
            }
        }
        count
    }

    fn ignores(&self, directory: &Path) -> bool {
        self.rules.ignores.is_some_and(|ignores| ignores.ignores(directory, true))
    }

    /// Brings a directory's stamp and names up to date. Says whether they were, and otherwise
    /// returns it opened.
    fn refresh(
        &self,
        entry: &mut Entry,
        path: &Path,
        source: &Path,
        depth: usize,
    ) -> Result<(Option<OwnedFd>, bool), Errno> {
        if depth > MAX_DEPTH || bytes(path).len() > MAX_DIRECTORY_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        let stat = fs::lstat(source)?;
        let stamp = Stamp::from(&stat);
        let grafts: Vec<_> = self.rules.grafts.in_directory(path).collect();
        let is_known = entry.is_visible()
            && entry.is_settled
            && entry.stamp == stamp
            && grafts.is_empty()
            && Some(stat.st_dev) == self.reliable_device;
        if is_known {
            return Ok((None, true));
        }
        let directory = open_exactly(source, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut children = self.list(&directory)?;
        for (name, exists) in &grafts {
            children.retain(|child| child.name() != *name);
            children.extend(exists.then(|| Entry::named(bytes(name))));
        }
        children.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        let earlier = std::mem::replace(&mut entry.children, children);
        for old in earlier {
            match entry.position(&old.name) {
                Ok(position) => entry.children[position] = old,
                Err(_) if old.is_visible() => entry.gone.push(old.name),
                Err(_) => {}
            }
        }
        if !entry.is_visible() {
            entry.make_due();
        }
        entry.is_changed |= entry.stamp.attributes != stamp.attributes;
        entry.stamp = stamp;
        entry.is_settled = self.is_settled(&stamp) && grafts.is_empty();
        self.has_read.store(true, Ordering::Relaxed);
        Ok((Some(directory), false))
    }

    fn list(&self, directory: &OwnedFd) -> Result<Vec<Entry>, Errno> {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(directory, &mut buffer);
        let mut children = Vec::new();
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let mut child = Entry::named(name.to_bytes());
            let is_directory = match entry.file_type() {
                FileType::Unknown => fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)
                    .is_ok_and(|stat| Stamp::from(&stat).is_directory()),
                kind => kind.is_dir(),
            };
            if is_directory {
                child.stamp.kind = Kind::Directory;
            }
            children.push(child);
        }
        Ok(children)
    }

    /// Notes what the entry is now. A directory's own visit does the rest.
    fn compare(
        &self,
        entry: &mut Entry,
        parent: Option<&OwnedFd>,
        graft: Option<&Path>,
        area: Area,
    ) {
        let name = graft.unwrap_or(entry.name());
        let stat = parent.map(|parent| fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW));
        let (Some(parent), Some(Ok(stat))) = (parent, stat) else {
            let is_closed = matches!(stat, Some(Err(Errno::ACCESS)));
            entry.leave_out(if is_closed { Held::Unreadable } else { Held::Skipped });
            entry.stamp = Stamp::default();
            return;
        };
        let stamp = Stamp::from(&stat);
        let is_same = if entry.held == Held::Link || area == Area::Objects {
            // Each new link to a file moves its ctime.
            entry.stamp.same_version(&stamp)
        } else {
            entry.stamp == stamp && entry.is_settled
        };
        if entry.stamp.is_directory() && stamp.is_directory() || is_same && entry.is_visible() {
            return;
        }
        let left_out = why_left_out(parent, name, &stat, area);
        entry.leave_out(left_out.unwrap_or(Held::Skipped));
        entry.stamp = stamp;
        entry.bytes = stamp.size.min(stat.st_blocks.cast_unsigned().saturating_mul(512));
        entry.is_settled = self.is_settled(&stamp);
        if left_out.is_none() && !stamp.is_directory() {
            entry.make_due();
        }
    }

    fn is_settled(&self, stamp: &Stamp) -> bool {
        let tick = if stamp.ctime.nanos == 0 { SLOW_TICK_NANOS } else { TICK_NANOS };
        stamp.ctime.plus_nanos(tick) < self.started
    }
}

fn why_left_out(parent: &OwnedFd, name: &Path, stat: &Stat, area: Area) -> Option<Held> {
    let kind = Stamp::from(stat).kind;
    let is_doubtful = kind == Kind::File && stat.st_mode & 0o444 != 0o444;
    let is_lock = kind != Kind::Directory && name.extension() == Some(OsStr::new("lock"));
    if matches!(area, Area::Git | Area::Objects) && (is_lock || kind == Kind::Special) {
        // A lock would never be given up in the guest.
        Some(Held::Skipped)
    } else if kind == Kind::Special
        || is_doubtful && fs::accessat(parent, name, Access::READ_OK, AtFlags::EACCESS).is_err()
    {
        Some(Held::Unreadable)
    } else {
        None
    }
}

fn is_object_store(path: &Path, parent_is_git: bool) -> bool {
    parent_is_git && path.ends_with("objects") || path.ends_with("lfs/objects")
}
