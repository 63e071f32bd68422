//! Absolute host paths as map keys and in stored records.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::ops::{Bound, Deref};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path that can be stored whatever its bytes. A directory sorts directly before its contents.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct HostPath(pub PathBuf);

pub(crate) type PathMap<T> = BTreeMap<HostPath, T>;

impl Deref for HostPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Borrow<Path> for HostPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

impl From<&Path> for HostPath {
    fn from(path: &Path) -> Self {
        Self(path.to_owned())
    }
}

impl Serialize for HostPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes(&self.0))
    }
}

impl<'de> Deserialize<'de> for HostPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        let path = PathBuf::from(OsString::from_vec(bytes.into_vec()));
        let renamed = RENAME.with_borrow(|rename| {
            let (old, new) = rename.as_ref()?;
            Some(new.components().chain(path.strip_prefix(old).ok()?.components()).collect())
        });
        Ok(Self(renamed.unwrap_or(path)))
    }
}

thread_local! {
    static RENAME: RefCell<Option<(PathBuf, PathBuf)>> = const { RefCell::new(None) };
}

/// While `load` runs, each stored path at or below `old` is read as the same below `new`.
pub(crate) fn with_rename<T>(old: &Path, new: &Path, load: impl FnOnce() -> T) -> T {
    RENAME.set(Some((old.to_owned(), new.to_owned())));
    let loaded = load();
    RENAME.set(None);
    loaded
}

pub(crate) fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(crate) fn from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The entries strictly below `directory`.
pub(crate) fn below<'a, T>(
    map: &'a PathMap<T>,
    directory: &'a Path,
) -> impl Iterator<Item = (&'a HostPath, &'a T)> {
    map.range::<Path, _>((Bound::Excluded(directory), Bound::Unbounded))
        .take_while(move |(path, _)| path.starts_with(directory))
}

/// The one of `roots` that `path` is at or below.
pub(crate) fn root_of<'a>(roots: &'a BTreeSet<HostPath>, path: &Path) -> Option<&'a HostPath> {
    // No root lies below another, so only the last one before `path` can be above it.
    let mut earlier = roots.range::<Path, _>((Bound::Unbounded, Bound::Included(path)));
    earlier.next_back().filter(|root| path.starts_with(&***root))
}

/// Removes and returns the entries at and below `path`.
pub(crate) fn take_subtree<T>(map: &mut PathMap<T>, path: &Path) -> Vec<(HostPath, T)> {
    let mut paths = vec![HostPath::from(path)];
    paths.extend(below(map, path).map(|(path, _)| path.clone()));
    paths.iter().filter_map(|path| map.remove_entry(path)).collect()
}

/// Resolves `.` and `..` without looking at the filesystem.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    normal
}
