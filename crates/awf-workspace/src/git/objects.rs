//! Reads one blob, loose or packed, to serve as the base of a merge.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit as inflate;

use super::index::{hash_bytes, offset_number, take};
use super::pointers::Reach;
use super::repositories::work_tree_of;
use super::{Index, MAX_FILE_BYTES};
use crate::apply::plan::Inputs;
use crate::path::bytes;
use crate::trees::Trees;

/// Git makes chains of at most 50 unless told otherwise.
const MAX_DELTA_CHAIN: usize = 256;
const BLOB: u8 = 3;
const DELTA_BY_OFFSET: u8 = 6;
const DELTA_BY_ID: u8 = 7;

/// The contents that `path` had at launch, if the index then held exactly those.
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
    let objects =
        Objects { trees, directory: common.join("objects"), limit: limit.try_into().ok()? };
    // Another size means that a filter or line-ending conversion stands between blob and file.
    objects.blob(id, 0).filter(|blob| blob.len() as u64 == seen.stamp.size)
}

/// The shared part of a split index. Its name fixes its contents, but it may have gone since launch.
pub(super) fn shared_index(inputs: Inputs<'_>, path: &Path) -> Option<Vec<u8>> {
    inputs.base.copy(path).map(Vec::from).or_else(|| inputs.files.trees.read(path, MAX_FILE_BYTES))
}

struct Objects<'a> {
    trees: &'a Trees,
    directory: PathBuf,
    limit: usize,
}

impl Objects<'_> {
    fn blob(&self, id: &[u8], depth: usize) -> Option<Vec<u8>> {
        let name = hex::encode(id);
        let loose = self.directory.join(&name[..2]).join(&name[2..]);
        if let Some(compressed) = self.trees.read(&loose, MAX_FILE_BYTES) {
            let object = inflate(&compressed, self.limit + 32).ok()?;
            let body = object.strip_prefix(b"blob ")?.splitn(2, |&byte| byte == 0).nth(1)?;
            return Some(body.to_vec());
        }
        let packs = self.directory.join("pack");
        let mut files = self.trees.names(&packs).ok()?.into_iter().map(|name| packs.join(name));
        let (pack, offset) = files.find_map(|path| {
            (path.extension()? == "idx").then_some(())?;
            let offset = find(&self.trees.file(&path).ok()?, id)?;
            Some((self.trees.file(&path.with_extension("pack")).ok()?, offset))
        })?;
        self.unpack(&pack, offset, id.len(), depth)
    }

    fn unpack(&self, pack: &File, offset: u64, hash_bytes: usize, depth: usize) -> Option<Vec<u8>> {
        (depth < MAX_DELTA_CHAIN).then_some(())?;
        let head = read_up_to(pack, offset, 64)?;
        let mut input = &head[..];
        let [first] = take(&mut input)?;
        let high = if first & 0x80 == 0 { 0 } else { size_number(&mut input)? };
        let size = high.checked_mul(16)? + usize::from(first & 0x0f);
        (size <= self.limit).then_some(())?;
        let base = match first >> 4 & 7 {
            BLOB => None,
            DELTA_BY_OFFSET => {
                let base = offset.checked_sub(offset_number(&mut input)?)?;
                Some(self.unpack(pack, base, hash_bytes, depth + 1)?)
            }
            DELTA_BY_ID => Some(self.blob(input.split_off(..hash_bytes)?, depth + 1)?),
            _ => return None,
        };
        let start = offset + (head.len() - input.len()) as u64;
        // Deflating never grows data by more than this.
        let data = inflate(&read_up_to(pack, start, size + size / 8 + 128)?, size + 1).ok()?;
        match base {
            Some(base) => patch(&base, &data, self.limit),
            None => Some(data),
        }
    }
}

/// Looks an object up in a version 2 pack index.
fn find(index: &File, id: &[u8]) -> Option<u64> {
    let number = |at: u64, length| {
        let bytes = read_up_to(index, at, length).filter(|bytes| bytes.len() == length)?;
        Some(bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    (number(0, 8)? == 0xff74_4f63_0000_0002).then_some(())?;
    let (count, ids, id_bytes) = (number(8 + 255 * 4, 4)?, 8 + 256 * 4, id.len() as u64);
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        match read_up_to(index, ids + middle * id_bytes, id.len())?[..].cmp(id) {
            std::cmp::Ordering::Less => low = middle + 1,
            std::cmp::Ordering::Greater => high = middle,
            std::cmp::Ordering::Equal => {
                let offsets = ids + count * (id_bytes + 4);
                return match number(offsets + middle * 4, 4)? {
                    small @ ..0x8000_0000 => Some(small),
                    large => number(offsets + count * 4 + (large - 0x8000_0000) * 8, 8),
                };
            }
        }
    }
    None
}

fn patch(base: &[u8], mut delta: &[u8], limit: usize) -> Option<Vec<u8>> {
    (size_number(&mut delta)? == base.len()).then_some(())?;
    let size = size_number(&mut delta).filter(|&size| size <= limit)?;
    let mut result = Vec::with_capacity(size);
    while result.len() < size {
        let [command] = take(&mut delta)?;
        if command & 0x80 == 0 {
            result.extend(delta.split_off(..usize::from(command))?);
            continue;
        }
        let mut field = |bits: std::ops::Range<u8>| {
            let first = bits.start;
            bits.filter(|bit| command >> bit & 1 == 1).try_fold(0, |number, bit| {
                Some(number | usize::from(take::<1>(&mut delta)?[0]) << (8 * (bit - first)))
            })
        };
        let (from, length) = (field(0..4)?, field(4..7)?);
        result.extend(base.get(from..from + if length == 0 { 0x10000 } else { length })?);
    }
    Some(result)
}

/// A little-endian number with seven bits to the byte.
fn size_number(input: &mut &[u8]) -> Option<usize> {
    let mut number = 0;
    for shift in (0..56).step_by(7) {
        let [byte] = take(input)?;
        number |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(number);
        }
    }
    None
}

fn read_up_to(file: &File, offset: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    let read = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(read);
    Some(bytes)
}
