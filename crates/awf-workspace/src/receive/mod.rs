//! Reads a change stream that may be hostile into the run's record.

mod storage;

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use awf_changes::{Attributes, Item, MAX_DEPTH, Reader, Record as Message, Time};

pub(crate) use storage::Origin;
use storage::Storage;

use crate::changes::{ChangeSet, Entry};
use crate::error::{Error, Result};
use crate::node::{Blob, DIRECTORY_BITS, Extent, FILE_BITS, Node};
use crate::path::{HostPath, bytes};
use crate::record::{Part, Record};

const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;

/// How large a change set, and a snapshot, may be.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Files, directories, links and removals, plus the separate stretches of sparse files.
    pub entries: u64,
    /// The lengths of all paths and symlink targets together.
    pub name_bytes: u64,
    /// File contents, without holes.
    pub data_bytes: u64,
    /// The room that the copies in the workspace's snapshot take.
    pub snapshot_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 1_000_000,
            name_bytes: 256 << 20,
            data_bytes: 64 << 30,
            snapshot_bytes: 8 << 30,
        }
    }
}

/// Validates the stream and, unless it is empty, stores it durably. Also returns the room that
/// the files outside the pack take.
pub(crate) fn receive(
    record: &Record,
    stream: &mut dyn Read,
    origin: Origin<'_>,
    limits: Limits,
) -> Result<(ChangeSet, u64)> {
    let mut receiver = Receiver {
        reader: Reader::new(stream)?,
        storage: Storage::new(record, origin)?,
        changes: ChangeSet::default(),
        files: Vec::new(),
        entries: Budget::new(limits.entries, "entries"),
        name_bytes: Budget::new(limits.name_bytes, "bytes of names"),
        data_bytes: Budget::new(limits.data_bytes, "bytes of data"),
    };
    let received = receiver.trees(&record.summary.trees);
    let Receiver { storage, changes, .. } = receiver;
    let stored = received.and_then(|()| {
        if changes.entries.is_empty() {
            return Ok(0);
        }
        let moved_bytes = storage.finish()?;
        record.commit(Part::Changes, &changes).map(|()| moved_bytes)
    });
    if stored.is_err() {
        record.remove(Part::Pack)?;
        record.remove(Part::Moved)?;
    }
    Ok((changes, stored?))
}

struct Receiver<'a, R: Read> {
    reader: Reader<R>,
    storage: Storage<'a>,
    changes: ChangeSet,
    /// The path of each file so far, for hard links to refer to.
    files: Vec<HostPath>,
    entries: Budget,
    name_bytes: Budget,
    data_bytes: Budget,
}

impl<R: Read> Receiver<'_, R> {
    fn trees(&mut self, roots: &[HostPath]) -> Result<()> {
        for root in roots {
            if self.reader.record()? != Message::Tree {
                return Err(Error::Invalid("lacks one of the run's trees"));
            }
            self.directory(root, false, 0)?;
        }
        match self.reader.record()? {
            Message::End => Ok(()),
            _ => Err(Error::Invalid("goes on after the run's last tree")),
        }
    }

    fn directory(&mut self, directory: &Path, complete: bool, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::PastLimit {
                limit: MAX_DEPTH as u64,
                unit: "levels of directories",
            });
        }
        let mut previous = OsString::new();
        let mut message = self.reader.record()?;
        while let Message::Entry(name, item) = message {
            check_name(&name, &previous)?;
            let path = HostPath(directory.join(&name));
            previous = name;
            self.entries.spend(1)?;
            self.spend_on_name(&path)?;
            message = self.entry(path, item, complete, depth)?;
        }
        match message {
            Message::Leave => Ok(()),
            _ => Err(Error::Invalid("has a record out of place")),
        }
    }

    /// Takes in one entry with all that belongs to it, and returns the message after that.
    fn entry(
        &mut self,
        path: HostPath,
        item: Item,
        cleared: bool,
        depth: usize,
    ) -> Result<Message> {
        let (mut clears, mut next) = (true, None);
        let node = match item {
            Item::Directory { attributes, complete } => {
                clears = cleared || complete;
                self.directory(&path, clears, depth + 1)?;
                Some(Node::Directory(checked(attributes, DIRECTORY_BITS)?))
            }
            Item::File { attributes, size } => {
                let attributes = checked(attributes, FILE_BITS)?;
                let mut extents = Vec::with_capacity(usize::from(size > 0));
                next = Some(self.data(size, &mut extents)?);
                self.files.push(path.clone());
                let blob = self.storage.packed(&path, attributes, size, extents, cleared)?;
                Some(Node::File { attributes, size, blob })
            }
            Item::InLayer { attributes, size } => {
                let attributes = checked(attributes, FILE_BITS)?;
                let blob = self.storage.take_from_layer(
                    &path,
                    attributes,
                    size,
                    cleared,
                    &mut self.data_bytes,
                )?;
                Some(Node::File { attributes, size, blob })
            }
            Item::HardLink { file } => Some(self.hard_link(file)?),
            Item::Symlink { mtime, target } => {
                if target.is_empty() || target.as_bytes().contains(&0) {
                    return Err(Error::Invalid("has a symlink with an impossible target"));
                }
                self.spend_on_name(Path::new(&target))?;
                Some(Node::Symlink { mtime: checked_time(mtime)?, target })
            }
            Item::Special => {
                self.changes.special.push(path.clone());
                None
            }
            Item::Removed => None,
        };
        self.changes.entries.insert(path, Entry { node, clears });
        next.map_or_else(|| Ok(self.reader.record()?), Ok)
    }

    fn data(&mut self, size: u64, extents: &mut Vec<Extent>) -> Result<Message> {
        if i64::try_from(size).is_err() {
            return Err(Error::Invalid("has a file of an impossible size"));
        }
        let mut position = 0;
        loop {
            let (offset, length) = match self.reader.record()? {
                Message::Data { offset, length } => (offset, length),
                other => return Ok(other),
            };
            if length == 0 || offset < position || offset > size || length > size - offset {
                return Err(Error::Invalid("has data outside its file"));
            }
            self.data_bytes.spend(length)?;
            match extents.last_mut() {
                Some(last) if offset == position => last.length += length,
                _ => {
                    self.entries.spend(u64::from(!extents.is_empty()))?;
                    extents.push(Extent { offset, length, stored_at: self.storage.position() });
                }
            }
            self.reader.data(length, |bytes| self.storage.append(bytes))?;
            position = offset + length;
        }
    }

    fn hard_link(&mut self, file: usize) -> Result<Node> {
        let first =
            self.files.get(file).and_then(|path| Some((path, self.changes.entries.get_mut(path)?)));
        let Some((path, Entry { node: Some(node), .. })) = first else {
            return Err(Error::Invalid("links to a file that it has not sent"));
        };
        if let Node::File { blob: blob @ Blob::InPlace, .. } = node {
            *blob = self.storage.pack_original(path)?;
        }
        if let Node::File { blob: Blob::Packed { extents, link_group }, .. } = node {
            self.entries.spend(extents.len().saturating_sub(1) as u64)?;
            *link_group = Some(file);
        }
        Ok(node.clone())
    }

    fn spend_on_name(&mut self, path: &Path) -> Result<()> {
        let length = bytes(path).len();
        if length > MAX_PATH_BYTES {
            return Err(Error::PastLimit {
                limit: MAX_PATH_BYTES as u64,
                unit: "bytes in one path",
            });
        }
        self.name_bytes.spend(length as u64)
    }
}

fn check_name(name: &OsStr, previous: &OsStr) -> Result<()> {
    let bytes = name.as_bytes();
    if matches!(bytes, b"" | b"." | b"..")
        || bytes.len() > MAX_NAME_BYTES
        || bytes.iter().any(|byte| matches!(byte, b'/' | 0))
    {
        return Err(Error::Invalid("has an impossible file name"));
    }
    if name <= previous {
        return Err(Error::Invalid("repeats a name, or has names out of order"));
    }
    Ok(())
}

fn checked(attributes: Attributes, allowed_bits: u32) -> Result<Attributes> {
    Ok(Attributes { mode: attributes.mode & allowed_bits, mtime: checked_time(attributes.mtime)? })
}

fn checked_time(time: Time) -> Result<Time> {
    (time.nanos < 1_000_000_000).then_some(time).ok_or(Error::Invalid("has an impossible time"))
}

struct Budget {
    left: u64,
    limit: u64,
    unit: &'static str,
}

impl Budget {
    fn new(limit: u64, unit: &'static str) -> Self {
        Self { left: limit, limit, unit }
    }

    fn spend(&mut self, amount: u64) -> Result<()> {
        let Self { limit, unit, .. } = *self;
        self.left = self.left.checked_sub(amount).ok_or(Error::PastLimit { limit, unit })?;
        Ok(())
    }
}
