//! Finds every repository in a workspace, so that its credentials can be kept from the guest.
//!
//! The launch waits for this, so it lists no directory that holds only files, and none that has
//! the ctime which an earlier search saw. A large tree is shared among threads.

mod memo;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use awf_changes::{MAX_DEPTH, Time};
use rayon_core::Scope;
use rustix::fs::{self, AtFlags, FileType, FsWord, Mode, OFlags, RawDir};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

use crate::error::{During, Result};
use crate::path::{bytes, from_bytes};
use crate::{git, threads};
use memo::{Listing, Memo};

/// On ext4, XFS and tmpfs, a directory has two links and one more for each subdirectory.
const COUNT_SUBDIRECTORIES: [FsWord; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
/// These, and Btrfs, change a directory's ctime with each of its entries.
const BTRFS: FsWord = 0x9123_683e;
/// A directory could change again within the clock tick of its last change, and keep its ctime.
const SETTLING_SECONDS: i64 = 2;
/// A search of fewer directories is worth neither threads nor remembering.
const LARGE: usize = 100;

/// Which entries a search shows to its caller.
#[derive(Clone, Copy)]
pub(crate) enum Sight<'a> {
    /// With the directory in which searches are remembered.
    Directories(&'a Path),
    Everything,
}

/// Both lists are in no particular order.
#[derive(Default)]
pub(crate) struct Found {
    pub git_directories: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
}

/// The git directories at or below `root`. It enters no `.git`, nor what `is_hidden` picks, given
/// a path and whether it is a directory. Its threads have finished when it returns.
pub(crate) fn search(
    root: &Path,
    sight: Sight<'_>,
    is_hidden: &(dyn Fn(&Path, bool) -> bool + Sync),
) -> Result<Found> {
    let directory = fs::open(root, OFlags::CLOEXEC, Mode::empty()).during("list", root)?;
    let kind = fs::fstatfs(&directory).during("look at", root)?.f_type;
    let device = fs::fstat(&directory).during("look at", root)?.st_dev;
    let memo = match sight {
        Sight::Directories(memory) => Some(Memo::of(root, memory)),
        Sight::Everything => None,
    };
    let (shows_files, counts) = (memo.is_none(), COUNT_SUBDIRECTORIES.contains(&kind));
    let search = Search {
        root: directory,
        prefix: bytes(&root.join("")).len(),
        is_hidden,
        shows_files,
        known_device: (!shows_files && (counts || kind == BTRFS)).then_some(device),
        counts,
        settled_before: Time::now().seconds - SETTLING_SECONDS,
        has_learnt: AtomicBool::new(false),
        too_deep: OnceLock::new(),
        found: Mutex::default(),
    };
    let mut listing = memo.as_ref().and_then(Memo::recall).unwrap_or_default();
    let is_large = search.run(Place { path: root.to_owned(), depth: 0, listing: &mut listing });
    if let Some(path) = search.too_deep.get().filter(|_| shows_files) {
        return Err(Errno::NAMETOOLONG).during("look for files to hide in", path);
    }
    if let Some(memo) = memo.filter(|_| is_large && search.has_learnt.load(Ordering::Relaxed)) {
        memo.keep(&listing);
    }
    Ok(std::mem::take(&mut search.found()))
}

/// A directory that is still to be visited.
struct Place<'a> {
    path: PathBuf,
    depth: usize,
    listing: &'a mut Listing,
}

struct Search<'a> {
    root: OwnedFd,
    /// How many bytes of each path lead to the root.
    prefix: usize,
    is_hidden: &'a (dyn Fn(&Path, bool) -> bool + Sync),
    shows_files: bool,
    /// Where a directory's ctime can be relied on, and with `counts` its number of links.
    known_device: Option<u64>,
    counts: bool,
    settled_before: i64,
    has_learnt: AtomicBool,
    too_deep: OnceLock<PathBuf>,
    found: Mutex<Found>,
}

impl Search<'_> {
    /// Returns whether the tree is large.
    fn run(&self, root: Place<'_>) -> bool {
        let (mut pending, mut visited) = (vec![root], 0);
        while let Some(place) = pending.pop() {
            self.visit(place, &mut |below| pending.push(below));
            visited += 1;
            if visited == LARGE {
                threads::share(|scope| pending.drain(..).for_each(|it| self.spawn(scope, it)));
            }
        }
        visited >= LARGE
    }

    fn spawn<'s, 'l: 's>(&'s self, scope: &Scope<'s>, place: Place<'l>) {
        scope.spawn(move |scope| self.visit(place, &mut |below| self.spawn(scope, below)));
    }

    fn visit<'l>(
        &self,
        Place { path, depth, listing }: Place<'l>,
        then: &mut dyn FnMut(Place<'l>),
    ) {
        let name = from_bytes(bytes(&path).get(self.prefix..).unwrap_or(b"."));
        let stat = |name: &Path| fs::statat(&self.root, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let known =
            self.known_device.and_then(|device| stat(name).filter(|it| it.st_dev == device));
        let stamp =
            known.map(|it| (it.st_dev, it.st_ino, Time::new(it.st_ctime, it.st_ctime_nsec)));
        if stamp.is_none() || stamp != listing.stamp {
            let is_leaf = self.counts && known.is_some_and(|it| it.st_nlink == 2);
            let is_whole = match (!is_leaf).then(|| self.open(name, depth)).flatten() {
                Some(directory) => self.list(&directory, &path, listing),
                None => {
                    // A repository's own directories may be symlinks.
                    let is_suspect = !is_leaf || stat(&name.join("HEAD")).is_some();
                    *listing = Listing { is_suspect, ..Listing::default() };
                    is_leaf
                }
            };
            listing.stamp = stamp.filter(|it| is_whole && it.2.seconds < self.settled_before);
            if listing.stamp.is_some() {
                self.has_learnt.store(true, Ordering::Relaxed);
            }
        }
        if listing.is_suspect {
            self.examine(&path);
        }
        for (name, listing) in &mut listing.below {
            let path = path.join(from_bytes(name));
            if !self.hides(&path, true) && **name != *b".git" {
                then(Place { path, depth: depth + 1, listing });
            }
        }
    }

    fn open(&self, name: &Path, depth: usize) -> Option<OwnedFd> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = fs::openat(&self.root, name, flags, Mode::empty());
        if depth > MAX_DEPTH || matches!(opened, Err(Errno::NAMETOOLONG)) {
            self.too_deep.get_or_init(|| name.components().take(3).collect());
            return None;
        }
        opened.ok()
    }

    /// Keeps what is known of the subdirectories, and says whether it read to the end.
    fn list(&self, directory: &OwnedFd, path: &Path, listing: &mut Listing) -> bool {
        let mut earlier: HashMap<_, _> = std::mem::take(listing).below.into_iter().collect();
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let Ok(entry) = entry else { return false };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            listing.is_suspect |=
                [".git", "HEAD"].iter().any(|sign| name.eq_ignore_ascii_case(sign));
            let is_directory = match entry.file_type() {
                FileType::Unknown => path.join(name).symlink_metadata().is_ok_and(|m| m.is_dir()),
                kind => kind.is_dir(),
            };
            if is_directory && name != "." && name != ".." {
                let name = ByteBuf::from(name.as_bytes());
                let known = earlier.remove(&name).unwrap_or_default();
                listing.below.push((name, known));
            } else if !is_directory && self.shows_files {
                self.hides(&path.join(name), false);
            }
        }
        true
    }

    fn found(&self) -> MutexGuard<'_, Found> {
        self.found.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hides(&self, path: &Path, is_directory: bool) -> bool {
        let is_hidden = (self.is_hidden)(path, is_directory);
        if is_hidden {
            self.found().hidden.push(path.to_owned());
        }
        is_hidden
    }

    fn examine(&self, path: &Path) {
        let dot_git = path.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            self.found().git_directories.push(dot_git);
        }
        if git::is_git(path) {
            self.found().git_directories.push(path.to_owned());
        }
    }
}
