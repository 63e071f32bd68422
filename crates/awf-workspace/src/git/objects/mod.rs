//! Reads git's objects, loose or packed.

mod object;
mod pack;

use std::fs::File;
use std::path::{Path, PathBuf};

pub(super) use object::{Id, Kind, Link, Object, digest_of, empty_tree, parse_id, verify_loose};
pub(super) use pack::Pack;

use super::index::hash_bytes;
use super::pointers::Reach;
use super::repositories::work_tree_of;
use super::{Index, MAX_FILE_BYTES, MAX_POINTER_BYTES};
use crate::apply::plan::Inputs;
use crate::content::Content;
use crate::path::{bytes, from_bytes};
use crate::trees::read_anywhere;

/// Git's own limit.
const MAX_ALTERNATES_DEPTH: usize = 5;

/// The objects in some directories that are trusted.
#[derive(Default)]
pub(super) struct Database {
    directories: Vec<PathBuf>,
    packs: Vec<Pack<'static>>,
}

impl Database {
    /// With the directories that it borrows from.
    pub fn open(directory: &Path, hash_bytes: usize) -> Self {
        let mut database = Self::default();
        database.add(directory, hash_bytes, 0);
        database
    }

    pub fn add(&mut self, directory: &Path, hash_bytes: usize, depth: usize) {
        if depth > MAX_ALTERNATES_DEPTH || self.directories.iter().any(|known| known == directory) {
            return;
        }
        self.directories.push(directory.to_owned());
        let open = |path: &Path| File::open(path).and_then(Content::of).ok();
        for entry in std::fs::read_dir(directory.join("pack")).into_iter().flatten().flatten() {
            let path = entry.path();
            if path.extension().is_some_and(|kind| kind == "idx")
                && let Some((data, index)) = open(&path.with_extension("pack")).zip(open(&path))
            {
                self.packs.extend(Pack::open(data, index, hash_bytes));
            }
        }
        let alternates = read_anywhere(&directory.join("info/alternates"), MAX_POINTER_BYTES);
        for other in alternates_in(directory, &alternates.unwrap_or_default()) {
            self.add(&other, hash_bytes, depth + 1);
        }
    }

    pub fn contains(&self, id: &[u8]) -> bool {
        self.packs.iter().any(|pack| pack.find(id).is_some())
            || self.directories.iter().any(|directory| loose_path(directory, id).exists())
    }

    pub fn read(&self, id: &[u8]) -> Option<Object> {
        let packed = self.packs.iter().find_map(|pack| pack.read(pack.find(id)?).ok());
        packed.or_else(|| {
            let mut files =
                self.directories.iter().flat_map(|directory| File::open(loose_path(directory, id)));
            object::read_loose(&Content::of(files.next()?).ok()?).ok()
        })
    }
}

pub(super) fn alternates_in(directory: &Path, text: &[u8]) -> Vec<PathBuf> {
    let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let named = lines.filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    named.map(|line| crate::path::normalize(&directory.join(from_bytes(line)))).collect()
}

pub(super) fn loose_path(directory: &Path, id: &[u8]) -> PathBuf {
    let name = hex::encode(id);
    directory.join(&name[..2]).join(&name[2..])
}

/// The contents that `path` had at launch, if the base has an index that held exactly those. A
/// record in format 1 has no other copy of most files.
pub(crate) fn staged_contents(inputs: Inputs<'_>, path: &Path, limit: u64) -> Option<Vec<u8>> {
    let trees = &inputs.files.trees;
    let seen =
        inputs.base.entries.get(path).filter(|seen| !seen.fresh && seen.stamp.size <= limit)?;
    let (directory, work_tree) = work_tree_of(trees, inputs.setup, path)?;
    let common = Reach::Within(trees).common_directory(&directory);
    let mut indexes = inputs.base.indexes.borrow_mut();
    let index = indexes.entry(directory.as_path().into()).or_insert_with(|| {
        let hash_bytes = hash_bytes(&trees.read(&common.join("config"), MAX_FILE_BYTES)?);
        let beside = |name: &str| shared_index(inputs, &directory.join(name));
        Index::parse_whole(inputs.base.copy(&directory.join("index"))?, hash_bytes, beside)
    });
    let id = index.as_ref()?.object_of(bytes(path.strip_prefix(work_tree).ok()?), &seen.stamp)?;
    let blob = Database::open(&common.join("objects"), id.len()).read(id)?.data;
    // Another size means that a filter or line-ending conversion stands between blob and file.
    (blob.len() as u64 == seen.stamp.size).then_some(blob)
}

/// The shared part of a split index. Its name fixes its contents, but it may have gone since launch.
pub(super) fn shared_index(inputs: Inputs<'_>, path: &Path) -> Option<Vec<u8>> {
    inputs.base.copy(path).map(Vec::from).or_else(|| inputs.files.trees.read(path, MAX_FILE_BYTES))
}

/// Why an object or a pack is refused.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("its contents do not match its name")]
    WrongHash,
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("it holds an object that is too large to check")]
    TooLarge,
    #[error("it needs the object {}, which neither side has", hex::encode(.0))]
    Missing(Id),
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] std::io::Error),
}
