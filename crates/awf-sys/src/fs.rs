//! Small file system tools that the standard library lacks.

use crate::{Context, Result};
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, SeekFrom, openat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::ffi::{CString, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

/// Changes whenever a file is replaced or written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    ctime: (i64, i64),
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let ctime = (file.ctime(), file.ctime_nsec());
        Self { device: file.dev(), inode: file.ino(), size: file.size(), ctime }
    }
}

/// A short path to whatever `fd` refers to, free of characters that need quoting.
pub fn fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// A descriptor that names `path` without opening it.
pub fn locate(path: &Path) -> Result<OwnedFd> {
    openat(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .to(format_args!("open {}", path.display()))
}

/// Removes a tree that nothing is writing to any more. A guest chooses its depth, so this holds
/// two descriptors and no recursion, unlike `std::fs::remove_dir_all`.
pub fn remove_tree(path: &Path) -> Result<()> {
    loop {
        match empty_directory(path).and_then(|()| unlinkat(CWD, path, AtFlags::REMOVEDIR)) {
            // Another process is removing it too.
            Err(Errno::NOENT) if path.exists() => {}
            Err(Errno::NOENT) => return Ok(()),
            removed => return removed.to(format_args!("remove {}", path.display())),
        }
    }
}

fn empty_directory(path: &Path) -> rustix::io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut dir = openat(CWD, path, flags, Mode::empty())?;
    // For each level that was entered, the subdirectories left. The last is the one being emptied.
    let mut levels = vec![remove_leaves(&dir)?];
    while let Some(level) = levels.last() {
        if let Some(name) = level.last() {
            dir = openat(&dir, name, flags, Mode::empty())?;
            levels.push(remove_leaves(&dir)?);
            continue;
        }
        levels.pop();
        if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
            dir = openat(&dir, c"..", flags, Mode::empty())?;
            unlinkat(&dir, &emptied, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(())
}

/// Removes files and empty directories, and returns the names of the other directories.
fn remove_leaves(dir: &OwnedFd) -> rustix::io::Result<Vec<CString>> {
    let mut left = Vec::new();
    for entry in Dir::read_from(dir)? {
        let name = entry?.file_name().to_owned();
        if matches!(name.as_bytes(), b"." | b"..") {
            continue;
        }
        let removed = match unlinkat(dir, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(dir, &name, AtFlags::REMOVEDIR),
            removed => removed,
        };
        match removed {
            Err(Errno::NOTEMPTY) => left.push(name),
            removed => removed?,
        }
    }
    Ok(left)
}

/// Visits the pages of a file that are not all zero, with their offsets. It reads no holes.
pub fn for_each_filled_page(file: &File, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
    const PAGE: usize = 4096;
    let (mut offset, mut buffer) = (0, vec![0; 64 * PAGE]);
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            data => data? / PAGE as u64 * PAGE as u64,
        };
        let count = file.read_at(&mut buffer, offset)?;
        for page in buffer[..count].chunks(PAGE) {
            if *page != [0; PAGE][..page.len()] {
                visit(offset, page);
            }
            offset += page.len() as u64;
        }
    }
}

/// One line of the mount table.
#[derive(Debug)]
pub struct Mounted {
    pub path: PathBuf,
    pub kind: String,
    /// The file system's own options.
    pub options: Vec<String>,
}

pub fn mount_table() -> Result<Vec<Mounted>> {
    let table = std::fs::read("/proc/self/mounts").to("read the mount table")?;
    let parse = |line: &[u8]| match line.split(|byte| *byte == b' ').collect::<Vec<_>>()[..] {
        [_, path, kind, options, ..] => Some(Mounted {
            path: unescape(path),
            kind: String::from_utf8_lossy(kind).into_owned(),
            options: String::from_utf8_lossy(options).split(',').map(str::to_owned).collect(),
        }),
        _ => None,
    };
    Ok(table.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

/// Undoes the kernel's three-digit octal escapes.
fn unescape(mut rest: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        let (byte, tail) = match rest {
            [b'\\', a, b, c, tail @ ..] => ((a & 3) << 6 | (b & 7) << 3 | (c & 7), tail),
            [byte, tail @ ..] => (*byte, tail),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        rest = tail;
    }
}

/// For `#[serde(with)]`: serde's own form of a path refuses names that are not UTF-8.
pub mod any_path {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_a_tree_deeper_than_any_path_without_following_links() {
        let base = tempfile::tempdir().unwrap();
        let (tree, outside) = (base.path().join("tree"), base.path().join("outside"));
        std::fs::create_dir_all(outside.join("kept")).unwrap();
        std::fs::create_dir_all(tree.join("side/branch")).unwrap();
        let mut dir = locate(&tree).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&dir, "deeper", Mode::RWXU).unwrap();
            rustix::fs::symlinkat(&outside, &dir, "link").unwrap();
            dir = openat(&dir, "deeper", OFlags::PATH, Mode::empty()).unwrap();
        }
        remove_tree(&tree).unwrap();
        assert!(!tree.exists());
        assert!(outside.join("kept").exists());
        remove_tree(&tree).unwrap();
    }

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(br"/a\040b\134c"), Path::new(r"/a b\c"));
    }
}
