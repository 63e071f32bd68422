//! Finds every repository in a workspace, so that its credentials can be kept from the guest.
//!
//! The launch waits for this, so it lists no directory that holds only files, and none that has
//! the ctime which an earlier search saw.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use awf_changes::{MAX_DEPTH, Time};
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use rustix::fs::{self, AtFlags, CWD, FileType, FsWord, Mode, OFlags, RawDir};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::{During, Result};
use crate::git;

/// On ext4, XFS and tmpfs, a directory has two links and one more for each subdirectory.
const COUNT_SUBDIRECTORIES: [FsWord; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
/// These, and Btrfs, change a directory's ctime with each of its entries.
const BTRFS: FsWord = 0x9123_683e;
/// A directory could change again within the clock tick of its last change, and keep its ctime.
const SETTLING_SECONDS: i64 = 2;
/// A search of fewer directories is not worth remembering.
const REMEMBERED_FROM: usize = 100;
/// Workspaces share this many files of memory. One that finds another's there merely searches.
const SLOTS: u8 = 64;

/// Which entries a search shows to its caller.
#[derive(Clone, Copy)]
pub(crate) enum Sight<'a> {
    /// With a directory in which searches are remembered, if any.
    Directories(Option<&'a Path>),
    Everything,
}

/// What a search saw in one directory.
#[derive(Default, Serialize, Deserialize)]
struct Listing {
    /// The device, inode and ctime for which the rest holds.
    stamp: Option<(u64, u64, Time)>,
    /// It has an entry named `.git` or `HEAD`.
    is_suspect: bool,
    below: Vec<(ByteBuf, Listing)>,
}

/// The git directories at or below `root`. It enters no `.git`, nor what `is_hidden` picks, given
/// a path and whether it is a directory.
pub(crate) fn search(
    root: &Path,
    sight: Sight<'_>,
    is_hidden: impl FnMut(&Path, bool) -> bool,
) -> Result<Vec<PathBuf>> {
    let directory = fs::open(root, OFlags::CLOEXEC, Mode::empty()).during("list", root)?;
    let kind = fs::fstatfs(&directory).during("look at", root)?.f_type;
    let device = fs::fstat(&directory).during("look at", root)?.st_dev;
    let (shows_files, counts) =
        (matches!(sight, Sight::Everything), COUNT_SUBDIRECTORIES.contains(&kind));
    let mut search = Search {
        is_hidden,
        shows_files,
        known_device: (!shows_files && (counts || kind == BTRFS)).then_some(device),
        counts,
        settled_before: Time::now().seconds - SETTLING_SECONDS,
        buffer: Box::new_uninit_slice(32 << 10),
        visited: 0,
        has_learnt: false,
        found: Vec::new(),
    };
    let slot = digest(&SHA256, root.as_os_str().as_bytes()).as_ref()[0] % SLOTS;
    let memo = match sight {
        Sight::Directories(memory) => memory.map(|memory| memory.join(slot.to_string())),
        Sight::Everything => None,
    };
    let mut listing = memo.as_deref().and_then(recall).unwrap_or_default();
    search.visit(CWD, root, root, 0, &mut listing);
    if let Some(memo) = memo.filter(|_| search.has_learnt && search.visited >= REMEMBERED_FROM)
        && let Ok(bytes) = postcard::to_stdvec(&listing)
    {
        // Without the memo, the next run only takes longer.
        let _ = std::fs::write(memo, [digest(&SHA256, &bytes).as_ref(), &bytes].concat());
    }
    Ok(search.found)
}

/// The digest refuses what a crash, or another run, has half written.
fn recall(memo: &Path) -> Option<Listing> {
    let file = std::fs::read(memo).ok()?;
    let (sum, bytes) = file.split_at_checked(SHA256_OUTPUT_LEN)?;
    (digest(&SHA256, bytes).as_ref() == sum).then(|| postcard::from_bytes(bytes).ok())?
}

struct Search<F> {
    is_hidden: F,
    shows_files: bool,
    /// Where a directory's ctime can be relied on, and with `counts` its number of links.
    known_device: Option<u64>,
    counts: bool,
    settled_before: i64,
    buffer: Box<[MaybeUninit<u8>]>,
    visited: usize,
    has_learnt: bool,
    found: Vec<PathBuf>,
}

impl<F: FnMut(&Path, bool) -> bool> Search<F> {
    fn visit(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &Path,
        path: &Path,
        depth: usize,
        listing: &mut Listing,
    ) {
        self.visited += 1;
        let stat = |name: &Path| fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let known =
            self.known_device.and_then(|device| stat(name).filter(|it| it.st_dev == device));
        let stamp =
            known.map(|it| (it.st_dev, it.st_ino, Time::new(it.st_ctime, it.st_ctime_nsec)));
        let is_stale = stamp.is_none() || stamp != listing.stamp;
        let is_leaf = self.counts && known.is_some_and(|it| it.st_nlink == 2);
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let has_more = !is_leaf && (is_stale || !listing.below.is_empty()) && depth <= MAX_DEPTH;
        let directory =
            has_more.then(|| fs::openat(parent, name, flags, Mode::empty()).ok()).flatten();
        if is_stale {
            let is_whole = match &directory {
                Some(directory) => self.list(directory.as_fd(), path, listing),
                None => {
                    // A repository's own directories may be symlinks.
                    let is_suspect = !is_leaf || stat(&name.join("HEAD")).is_some();
                    *listing = Listing { is_suspect, ..Listing::default() };
                    is_leaf
                }
            };
            listing.stamp = stamp.filter(|it| is_whole && it.2.seconds < self.settled_before);
            self.has_learnt |= listing.stamp.is_some();
        }
        if listing.is_suspect {
            self.examine(path);
        }
        let Some(directory) = directory else { return };
        for (name, listing) in &mut listing.below {
            let name = Path::new(OsStr::from_bytes(name));
            let path = path.join(name);
            if !(self.is_hidden)(&path, true) && name != ".git" {
                self.visit(directory.as_fd(), name, &path, depth + 1, listing);
            }
        }
    }

    /// Keeps what is known of the subdirectories, and says whether it read to the end.
    fn list(&mut self, directory: BorrowedFd<'_>, path: &Path, listing: &mut Listing) -> bool {
        let mut earlier: HashMap<_, _> = std::mem::take(listing).below.into_iter().collect();
        let mut entries = RawDir::new(directory, &mut self.buffer);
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
                (self.is_hidden)(&path.join(name), false);
            }
        }
        true
    }

    fn examine(&mut self, path: &Path) {
        let dot_git = path.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            self.found.push(dot_git);
        }
        if git::is_git(path) {
            self.found.push(path.to_owned());
        }
    }
}
