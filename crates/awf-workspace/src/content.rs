//! Reading, comparing and copying the bytes of files, wherever they are stored.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use awf_changes::data_ranges;

use crate::disk::short_digest;
use crate::error::{During, Result};
use crate::node::{Blob, Extent, FILE_BITS, Node};
use crate::path::bytes;
use crate::record::{Part, Record};
use crate::trees::Trees;

const CHUNK_BYTES: u64 = 128 * 1024;

/// The trees of a run together with the contents that its record holds.
pub(crate) struct Files {
    pub trees: Trees,
    pack: Arc<File>,
    kept: PathBuf,
    moved: PathBuf,
    objects: PathBuf,
}

/// The bytes of one file, with its holes.
pub(crate) enum Content<'a> {
    Memory(&'a [u8]),
    Disk { file: Arc<File>, size: u64, extents: Vec<Extent> },
}

impl Files {
    pub fn open(record: &Record) -> Result<Self> {
        Self::with(record, record.trees()?)
    }

    pub fn with(record: &Record, trees: Trees) -> Result<Self> {
        let pack = record.path(Part::Pack);
        Ok(Self {
            trees,
            pack: Arc::new(File::open(&pack).during("open", &pack)?),
            kept: record.path(Part::Kept),
            moved: record.path(Part::Moved),
            objects: record.path(Part::Objects),
        })
    }

    pub fn kept(&self, name: &str) -> PathBuf {
        self.kept.join(name)
    }

    pub fn moved(&self, number: u64) -> PathBuf {
        self.moved.join(number.to_string())
    }

    /// Where the record has the objects that this git directory had at launch.
    pub fn launch_objects(&self, git_directory: &Path) -> PathBuf {
        self.objects.join(short_digest(&[bytes(&self.trees.relative(git_directory))]))
    }

    pub fn content<'a>(&self, path: &Path, size: u64, blob: &'a Blob) -> io::Result<Content<'a>> {
        match blob {
            Blob::Inline(bytes) => Ok(Content::Memory(bytes)),
            Blob::Packed { extents, .. } => {
                Ok(Content::Disk { file: self.pack.clone(), size, extents: extents.clone() })
            }
            Blob::Kept(name) => Content::of(File::open(self.kept(name))?),
            Blob::Moved(number) => Content::of(File::open(self.moved(*number))?),
            Blob::InPlace => Content::of(self.trees.file(path)?),
        }
    }

    /// The bytes of `node`, if it is a file no longer than `limit`.
    pub fn bytes(&self, path: &Path, node: &Node, limit: u64) -> Result<Option<Vec<u8>>> {
        match node {
            Node::File { size, blob, .. } if *size <= limit => {
                let mut bytes = Vec::new();
                self.content(path, *size, blob)
                    .and_then(|content| content.read(0, content.size().min(limit), &mut bytes))
                    .during("read", path)?;
                Ok(Some(bytes))
            }
            _ => Ok(None),
        }
    }

    /// Whether two entries have the same type and, directories aside, mode and contents.
    pub fn same(&self, path: &Path, one: &Node, other: &Node) -> Result<bool> {
        match (one, other) {
            (Node::Symlink { target: one, .. }, Node::Symlink { target: other, .. }) => {
                Ok(one == other)
            }
            (
                Node::File { attributes, size, blob },
                Node::File { attributes: other_attributes, size: other_size, blob: other_blob },
            ) => {
                if size != other_size || (attributes.mode ^ other_attributes.mode) & FILE_BITS != 0
                {
                    return Ok(false);
                }
                let equal = self
                    .content(path, *size, blob)
                    .and_then(|content| content.equals(&self.content(path, *size, other_blob)?));
                match equal {
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                        Ok(attributes.mtime == other_attributes.mtime)
                    }
                    equal => equal.during("read", path),
                }
            }
            _ => Ok(one.kind() == other.kind()),
        }
    }
}

impl Content<'_> {
    pub fn of(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Self::first_of(file, metadata.len(), metadata.blocks() * 512 < metadata.len())
    }

    /// The first `size` bytes of the file.
    pub fn first_of(file: File, size: u64, has_holes: bool) -> io::Result<Self> {
        if has_holes {
            return Self::part_of(file, 0, size);
        }
        let extents = vec![Extent { offset: 0, length: size, stored_at: 0 }];
        Ok(Self::Disk { file: Arc::new(file), size, extents })
    }

    /// `size` bytes of the file from `start`.
    pub fn part_of(file: File, start: u64, size: u64) -> io::Result<Self> {
        let extents = data_ranges(&file, start..start + size)?.into_iter().map(|range| Extent {
            offset: range.start - start,
            length: range.end - range.start,
            stored_at: range.start,
        });
        Ok(Self::Disk { extents: extents.collect(), file: Arc::new(file), size })
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(0, self.size(), &mut bytes).map(|()| bytes)
    }

    /// Reads it from `offset` to its end.
    pub fn reader(&self, offset: u64) -> impl io::BufRead {
        io::BufReader::with_capacity(4096, Reader { content: self, offset, buffer: Vec::new() })
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Disk { size, .. } => *size,
        }
    }

    /// The offset and length of each stretch of data.
    pub fn spans(&self) -> Vec<(u64, u64)> {
        match self {
            Self::Memory(_) => vec![(0, self.size())],
            Self::Disk { extents, .. } => {
                extents.iter().map(|extent| (extent.offset, extent.length)).collect()
            }
        }
    }

    /// Replaces `buffer` with `length` bytes from `offset`.
    pub fn read(&self, offset: u64, length: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        let index = |position: u64| usize::try_from(position).map_err(io::Error::other);
        let end = offset + length;
        buffer.clear();
        match self {
            Self::Memory(bytes) => buffer.extend(&bytes[index(offset)?..index(end)?]),
            Self::Disk { file, extents, .. } => {
                buffer.resize(index(length)?, 0);
                let first = extents.partition_point(|e| e.offset + e.length <= offset);
                for extent in extents[first..].iter().take_while(|e| e.offset < end) {
                    let from = extent.offset.max(offset);
                    let to = end.min(extent.offset + extent.length);
                    let part = &mut buffer[index(from - offset)?..index(to - offset)?];
                    file.read_exact_at(part, extent.stored_at + (from - extent.offset))?;
                }
            }
        }
        Ok(())
    }

    /// Compares only where either side has data, so a huge sparse file costs nothing.
    pub fn equals(&self, other: &Content<'_>) -> io::Result<bool> {
        if self.size() != other.size() {
            return Ok(false);
        }
        let mut spans = [self.spans(), other.spans()].concat();
        spans.sort_unstable();
        let (mut ours, mut theirs, mut position) = (Vec::new(), Vec::new(), 0);
        for (offset, length) in spans {
            position = offset.max(position);
            while position < offset + length {
                let step = CHUNK_BYTES.min(offset + length - position);
                self.read(position, step, &mut ours)?;
                other.read(position, step, &mut theirs)?;
                if ours != theirs {
                    return Ok(false);
                }
                position += step;
            }
        }
        Ok(true)
    }

    /// Fills the empty file `target`.
    pub fn copy_to(&self, target: &File) -> io::Result<()> {
        if self.copy_into(target, 0)? < self.size() {
            target.set_len(self.size())?;
        }
        Ok(())
    }

    /// Writes its data to `start` in `target`, inside the kernel where the file systems allow.
    /// Returns where its last data ends.
    pub fn copy_into(&self, target: &File, start: u64) -> io::Result<u64> {
        let (file, extents) = match self {
            Self::Memory(bytes) => return target.write_all_at(bytes, start).map(|()| self.size()),
            Self::Disk { file, extents, .. } => (file, extents),
        };
        let mut buffer = Vec::new();
        let mut written = 0;
        for extent in extents {
            let end = extent.offset + extent.length;
            written = extent.offset;
            while written < end {
                let mut from = extent.stored_at + (written - extent.offset);
                let mut to = start + written;
                let most = usize::try_from(end - written).unwrap_or(usize::MAX);
                written += match rustix::fs::copy_file_range(
                    &**file,
                    Some(&mut from),
                    target,
                    Some(&mut to),
                    most,
                ) {
                    Ok(copied @ 1..) => copied as u64,
                    _ => {
                        let step = CHUNK_BYTES.min(end - written);
                        self.read(written, step, &mut buffer)?;
                        target.write_all_at(&buffer, start + written)?;
                        step
                    }
                };
            }
        }
        Ok(written)
    }
}

struct Reader<'a, 'b> {
    content: &'a Content<'b>,
    offset: u64,
    buffer: Vec<u8>,
}

impl io::Read for Reader<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.content.size().saturating_sub(self.offset).min(into.len() as u64);
        if length == 0 {
            return Ok(0);
        }
        self.content.read(self.offset, length, &mut self.buffer)?;
        into[..self.buffer.len()].copy_from_slice(&self.buffer);
        self.offset += length;
        Ok(self.buffer.len())
    }
}
