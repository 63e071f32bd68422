//! Finds every repository in a workspace, so that its credentials can be kept from the guest.
//!
//! The launch waits for this, so it lists no directory that it need not.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use awf_changes::MAX_DEPTH;
use rustix::fs::{self, AtFlags, FileType, FsWord, Mode, OFlags, RawDir};

use crate::error::{During, Result};
use crate::git;

/// On ext4, XFS and tmpfs, a directory has two links and one more for each subdirectory.
const COUNT_SUBDIRECTORIES: [FsWord; 3] = [0xef53, 0x5846_5342, 0x0102_1994];
const LISTING: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Which entries a search shows to its caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sight {
    Directories,
    Everything,
}

/// The git directories at or below `root`. It enters no `.git`, nor what `is_hidden` picks, given
/// a path and whether it is a directory.
pub(crate) fn search(
    root: &Path,
    sight: Sight,
    is_hidden: impl FnMut(&Path, bool) -> bool,
) -> Result<Vec<PathBuf>> {
    let directory = fs::open(root, LISTING, Mode::empty()).during("list", root)?;
    let counts = fs::fstatfs(&directory).is_ok_and(|on| COUNT_SUBDIRECTORIES.contains(&on.f_type));
    let device = fs::fstat(&directory).during("look at", root)?.st_dev;
    let mut search = Search {
        sight,
        is_hidden,
        counting_device: (counts && sight == Sight::Directories).then_some(device),
        buffer: Box::new_uninit_slice(32 << 10),
        found: Vec::new(),
    };
    search.list(&directory, root, 0);
    Ok(search.found)
}

struct Search<F> {
    sight: Sight,
    is_hidden: F,
    /// Where the number of links tells that a directory holds only files.
    counting_device: Option<u64>,
    buffer: Box<[MaybeUninit<u8>]>,
    found: Vec<PathBuf>,
}

impl<F: FnMut(&Path, bool) -> bool> Search<F> {
    fn list(&mut self, directory: &OwnedFd, path: &Path, depth: usize) {
        let (mut below, mut is_suspect) = (Vec::new(), false);
        let mut entries = RawDir::new(directory, &mut self.buffer);
        while let Some(Ok(entry)) = entries.next() {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            is_suspect |= name.eq_ignore_ascii_case(".git") || name.eq_ignore_ascii_case("HEAD");
            let is_directory = match entry.file_type() {
                FileType::Unknown => path.join(name).symlink_metadata().is_ok_and(|m| m.is_dir()),
                kind => kind.is_dir(),
            };
            if name == "." || name == ".." || (!is_directory && self.sight == Sight::Directories) {
                continue;
            }
            let entry = path.join(name);
            if !(self.is_hidden)(&entry, is_directory) && is_directory && name != ".git" {
                below.push(entry);
            }
        }
        if is_suspect {
            self.examine(path);
        }
        for path in below {
            self.enter(directory, &path, depth + 1);
        }
    }

    fn enter(&mut self, parent: &OwnedFd, path: &Path, depth: usize) {
        let name = Path::new(path.file_name().unwrap_or_default());
        let stat = |name: &Path| fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
        let is_leaf = |device| stat(name).is_ok_and(|it| it.st_dev == device && it.st_nlink == 2);
        if self.counting_device.is_some_and(is_leaf) {
            // A repository's own directories may be symlinks.
            if stat(&name.join("HEAD")).is_ok() {
                self.examine(path);
            }
            return;
        }
        match fs::openat(parent, name, LISTING, Mode::empty()) {
            Ok(directory) if depth <= MAX_DEPTH => self.list(&directory, path, depth),
            _ => self.examine(path),
        }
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
