//! Reads a change stream that may be hostile into the run's record.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use awf_changes::{Attributes, Item, MAX_DEPTH, Reader, Record as Message, Time};

use crate::changes::{ChangeSet, Entry};
use crate::error::{During, Error, Result};
use crate::node::{Blob, DIRECTORY_BITS, Extent, FILE_BITS, Node};
use crate::path::{HostPath, bytes};
use crate::record::{Part, Record};

const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
/// The share of the disk that receiving leaves free is a twentieth, up to this much.
const MAX_RESERVE_BYTES: u64 = 512 << 20;

/// How large a change set may be.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Files, directories, links and removals, plus the separate stretches of sparse files.
    pub entries: u64,
    /// The lengths of all paths and symlink targets together.
    pub name_bytes: u64,
    /// File contents, without holes.
    pub data_bytes: u64,
    /// File sizes, with holes and once for each hard link.
    pub apparent_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 1_000_000,
            name_bytes: 256 << 20,
            data_bytes: 64 << 30,
            apparent_bytes: 4 << 40,
        }
    }
}

/// Validates the stream and, unless it is empty, stores it durably.
pub(crate) fn receive(record: &Record, stream: &mut dyn Read, limits: Limits) -> Result<ChangeSet> {
    let mut receiver = Receiver {
        reader: Reader::new(stream)?,
        pack: Pack { path: record.path(Part::Pack), open: None, length: 0 },
        changes: ChangeSet::default(),
        files: Vec::new(),
        entries: Budget::new(limits.entries, "entries"),
        name_bytes: Budget::new(limits.name_bytes, "bytes of names"),
        data_bytes: Budget::new(limits.data_bytes, "bytes of data"),
        apparent_bytes: Budget::new(limits.apparent_bytes, "bytes, holes included"),
    };
    if let Err(error) = receiver.trees(&record.summary.trees) {
        record.remove(Part::Pack)?;
        return Err(error);
    }
    if !receiver.changes.entries.is_empty() {
        receiver.pack.sync()?;
        record.commit(Part::Changes, &receiver.changes)?;
    }
    Ok(receiver.changes)
}

struct Receiver<R: Read> {
    reader: Reader<R>,
    pack: Pack,
    changes: ChangeSet,
    /// The path of each file so far, for hard links to refer to.
    files: Vec<HostPath>,
    entries: Budget,
    name_bytes: Budget,
    data_bytes: Budget,
    apparent_bytes: Budget,
}

impl<R: Read> Receiver<R> {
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
                self.apparent_bytes.spend(size)?;
                let mut extents = Vec::with_capacity(usize::from(size > 0));
                next = Some(self.data(size, &mut extents)?);
                self.files.push(path.clone());
                let blob = Blob::Packed { extents, link_group: None };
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
                    extents.push(Extent { offset, length, stored_at: self.pack.length });
                }
            }
            self.reader.data(length, |bytes| self.pack.append(bytes))?;
            position = offset + length;
        }
    }

    fn hard_link(&mut self, file: usize) -> Result<Node> {
        let first = self.files.get(file).and_then(|path| self.changes.entries.get_mut(path));
        let Some(Entry { node: Some(node), .. }) = first else {
            return Err(Error::Invalid("links to a file that it has not sent"));
        };
        if let Node::File { size, blob: Blob::Packed { extents, link_group }, .. } = node {
            self.apparent_bytes.spend(*size)?;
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

/// The file that takes all contents, made on first use.
struct Pack {
    path: PathBuf,
    /// The writer, and how many bytes the disk can spare for it.
    open: Option<(BufWriter<File>, u64)>,
    length: u64,
}

impl Pack {
    fn writer(&mut self) -> Result<&mut BufWriter<File>> {
        let open = match self.open.take() {
            Some(open) => open,
            None => create_pack(&self.path).during("create", &self.path)?,
        };
        let (writer, room) = self.open.insert(open);
        if self.length > *room {
            return Err(Error::NoRoom(self.path.clone()));
        }
        Ok(writer)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.length += bytes.len() as u64;
        self.writer()?.write_all(bytes).during("write", &self.path)
    }

    fn sync(&mut self) -> Result<()> {
        let writer = self.writer()?;
        let synced = writer.flush().and_then(|()| writer.get_ref().sync_data());
        synced.during("write", &self.path)
    }
}

fn create_pack(path: &Path) -> io::Result<(BufWriter<File>, u64)> {
    let file = File::create(path)?;
    let disk = rustix::fs::fstatvfs(&file)?;
    let room = match disk.f_blocks.saturating_mul(disk.f_frsize) {
        // Some filesystems report no size at all.
        0 => u64::MAX,
        total => {
            let free = disk.f_bavail.saturating_mul(disk.f_frsize);
            free.saturating_sub(MAX_RESERVE_BYTES.min(total / 20))
        }
    };
    Ok((BufWriter::with_capacity(128 * 1024, file), room))
}
