//! The one-line files that send git from one directory to another.

use std::path::{Path, PathBuf};

use crate::path::{from_bytes, normalize};
use crate::trees::{Trees, read_anywhere};

pub(crate) const MAX_POINTER_BYTES: u64 = 8192;

/// The path in a one-line file such as `.git` or `commondir`, after `prefix`.
pub(crate) fn pointer<'a>(text: &'a [u8], prefix: &str) -> Option<&'a Path> {
    let mut path = text.strip_prefix(prefix.as_bytes())?;
    while let [rest @ .., b'\n' | b'\r'] = path {
        path = rest;
    }
    (!path.is_empty() && !path.contains(&0)).then(|| from_bytes(path))
}

/// How far pointers are followed.
#[derive(Clone, Copy)]
pub(super) enum Reach<'a> {
    /// Through any symlink, to a path that exists.
    Anywhere,
    /// From a file in the trees, by the names alone.
    Within(&'a Trees),
}

impl Reach<'_> {
    pub fn follow(self, file: &Path, prefix: &str) -> Option<PathBuf> {
        let target = |text: Vec<u8>| Some(file.parent()?.join(pointer(&text, prefix)?));
        match self {
            Self::Anywhere => target(read_anywhere(file, MAX_POINTER_BYTES)?)?.canonicalize().ok(),
            Self::Within(trees) => Some(normalize(&target(trees.read(file, MAX_POINTER_BYTES)?)?)),
        }
    }

    /// The directory that holds the objects, refs and settings of a git directory.
    pub fn common_directory(self, directory: &Path) -> PathBuf {
        self.follow(&directory.join("commondir"), "").unwrap_or_else(|| directory.to_owned())
    }
}
