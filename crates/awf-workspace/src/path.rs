//! Absolute host paths as map keys and in stored records.

use std::borrow::Borrow;
use std::collections::BTreeMap;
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
        Ok(Self(OsString::from_vec(bytes.into_vec()).into()))
    }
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
