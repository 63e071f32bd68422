//! Reading, comparing and copying the bytes of files, wherever they are stored.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use awf_changes::data_ranges;

use crate::error::{During, Result};
use crate::node::{Blob, Extent, FILE_BITS, Node};
use crate::record::{Part, Record};
use crate::trees::Trees;

const CHUNK_BYTES: u64 = 128 * 1024;

/// The trees of a run together with the contents that its record holds.
pub(crate) struct Files {
    pub trees: Trees,
    pack: Arc<File>,
    kept: PathBuf,
}

/// The bytes of one file, with its holes.
pub(crate) enum Content<'a> {
    Memory(&'a [u8]),
    Disk { file: Arc<File>, size: u64, extents: Vec<Extent> },
}

impl Files {
    pub fn open(record: &Record) -> Result<Self> {
        let pack = record.path(Part::Pack);
        Ok(Self {
            trees: record.trees()?,
            pack: Arc::new(File::open(&pack).during("open", &pack)?),
            kept: record.path(Part::Kept),
        })
    }

    pub fn kept(&self, name: &str) -> PathBuf {
        self.kept.join(name)
    }

    pub fn content<'a>(&self, path: &Path, size: u64, blob: &'a Blob) -> io::Result<Content<'a>> {
        match blob {
            Blob::Inline(bytes) => Ok(Content::Memory(bytes)),
            Blob::Packed { extents, .. } => {
                Ok(Content::Disk { file: self.pack.clone(), size, extents: extents.clone() })
            }
            Blob::Kept(name) => Content::of(File::open(self.kept(name))?),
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
    fn of(file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let extents = data_ranges(&file, size)?.into_iter().map(|range| Extent {
            offset: range.start,
            length: range.end - range.start,
            stored_at: range.start,
        });
        Ok(Self::Disk { extents: extents.collect(), file: Arc::new(file), size })
    }

    fn size(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::Disk { size, .. } => *size,
        }
    }

    /// The offset and length of each stretch of data.
    fn spans(&self) -> Vec<(u64, u64)> {
        match self {
            Self::Memory(_) => vec![(0, self.size())],
            Self::Disk { extents, .. } => {
                extents.iter().map(|extent| (extent.offset, extent.length)).collect()
            }
        }
    }

    /// Replaces `buffer` with `length` bytes from `offset`.
    fn read(&self, offset: u64, length: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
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
    fn equals(&self, other: &Content<'_>) -> io::Result<bool> {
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

    /// Fills the empty file `target`, inside the kernel where the filesystems allow.
    pub fn copy_to(&self, target: &File) -> io::Result<()> {
        let (file, size, extents) = match self {
            Self::Memory(bytes) => return target.write_all_at(bytes, 0),
            Self::Disk { file, size, extents } => (file, *size, extents),
        };
        let (mut buffer, mut written) = (Vec::new(), 0);
        for extent in extents {
            let (mut from, end) = (extent.stored_at, extent.offset + extent.length);
            written = extent.offset;
            while written < end {
                let left = end - written;
                let most = usize::try_from(left).unwrap_or(usize::MAX);
                let copied = rustix::fs::copy_file_range(
                    &**file,
                    Some(&mut from),
                    target,
                    Some(&mut written),
                    most,
                );
                if matches!(copied, Ok(0) | Err(_)) {
                    let step = left.min(CHUNK_BYTES);
                    self.read(written, step, &mut buffer)?;
                    target.write_all_at(&buffer, written)?;
                    (from, written) = (from + step, written + step);
                }
            }
        }
        if written < size {
            target.set_len(size)?;
        }
        Ok(())
    }
}
