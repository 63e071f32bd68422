//! Writes a listing's changes to an EROFS image, which a VM gets as a disk.
//!
//! New data goes after the old. The directories and inodes follow, and are written anew each time.
//! A guest can read its raw disk, so the blocks of whatever is gone are given back.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use awf_erofs::{
    BLOCK_BYTES, DirectoryEntry, FileType, INODE_BYTES, Inode, NUMBER_BYTES, Superblock,
};
use awf_sys::Ids;
use rustix::fs::{self, FallocateFlags};

use super::entry::{Entry, Held};
use super::source::Sources;
use crate::error::{During, Result};
use crate::node::{FILE_BITS, Kind};

/// The C library skips a directory entry whose inode is number 0.
const ROOT: u64 = INODE_BYTES / NUMBER_BYTES;

pub(super) struct Image<'a> {
    path: &'a Path,
    file: File,
    owner: Ids,
}

impl<'a> Image<'a> {
    /// Opens the image, and takes out all bytes that the listing no longer names.
    pub fn open(path: &'a Path, entry: &mut Entry, owner: Ids) -> Result<Self> {
        let open = || {
            let file =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            // A VMM that root starts runs as nobody. The directories above keep others out.
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
            io::Result::Ok(file)
        };
        let image = Self { path, file: open().during("create", path)?, owner };
        image.erase_unused(entry).during("write", path)?;
        Ok(image)
    }

    /// Returns the first block after the data.
    fn erase_unused(&self, entry: &mut Entry) -> io::Result<u64> {
        let mut used = Vec::new();
        entry.for_each(&mut |entry| match entry.held {
            Held::Blocks { first, .. } if !entry.stamp.is_directory() && entry.size() > 0 => {
                used.push(first..first + entry.size().div_ceil(BLOCK_BYTES));
            }
            _ => {}
        });
        used.sort_unstable_by_key(|blocks| blocks.start);
        let mut end = 1;
        for blocks in used {
            if blocks.start > end {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fs::fallocate(
                    &self.file,
                    punch,
                    end * BLOCK_BYTES,
                    (blocks.start - end) * BLOCK_BYTES,
                )?;
            }
            end = blocks.end;
        }
        self.file.set_len(end * BLOCK_BYTES).map(|()| end)
    }

    /// Writes the data that is due, and numbers the inodes.
    pub fn write(&self, root: &Path, entry: &mut Entry, sources: &Sources<'_>) -> Result<()> {
        entry.raise_changes();
        let length = self.file.metadata().during("write", self.path)?.len();
        let end = AtomicU64::new(length.div_ceil(BLOCK_BYTES));
        sources.write_due(
            root,
            entry,
            |_| Ok(()),
            |(), entry, source| {
                let first = end.fetch_add(entry.size().div_ceil(BLOCK_BYTES), Ordering::Relaxed);
                if entry.stamp.kind == Kind::Symlink {
                    let target = fs::readlinkat(source.parent, source.name, Vec::new())?;
                    if target.as_bytes().len() as u64 != entry.size() {
                        return Err(rustix::io::Errno::NOENT.into());
                    }
                    self.file.write_all_at(target.as_bytes(), first * BLOCK_BYTES)?;
                } else {
                    sources.copy(entry, source, &self.file, first * BLOCK_BYTES)?;
                }
                Ok(Held::Blocks { first, inode: 0 })
            },
        )?;
        self.file.set_len(end.into_inner() * BLOCK_BYTES).during("write", self.path)?;
        let mut next = ROOT;
        entry.for_each(&mut |entry| {
            entry.is_changed = false;
            entry.gone.clear();
            if entry.is_stored() {
                entry.held = Held::Blocks { first: blocks(entry).0, inode: next };
                next += INODE_BYTES / NUMBER_BYTES;
            }
        });
        Ok(())
    }

    /// Writes the directories, the inodes and the superblock.
    pub fn seal(self, entry: &mut Entry) -> Result<()> {
        let mut seal = || {
            let first_block = self.erase_unused(entry)?;
            let table = vec![0; usize::try_from(INODE_BYTES).map_err(io::Error::other)?];
            let mut metadata =
                Metadata { owner: self.owner, first_block, directories: Vec::new(), table };
            metadata.add(entry, ROOT)?;
            let table_block = metadata.next_block();
            let table_bytes = metadata.table.len() as u64;
            self.file.write_all_at(&metadata.directories, first_block * BLOCK_BYTES)?;
            self.file.write_all_at(&metadata.table, table_block * BLOCK_BYTES)?;
            let blocks = table_block + table_bytes.div_ceil(BLOCK_BYTES);
            Superblock { root: ROOT, inodes: table_bytes / INODE_BYTES - 1, blocks, table_block }
                .write(&self.file)
        };
        seal().during("write", self.path)
    }
}

struct Metadata {
    owner: Ids,
    first_block: u64,
    directories: Vec<u8>,
    table: Vec<u8>,
}

impl Metadata {
    fn next_block(&self) -> u64 {
        self.first_block + (self.directories.len() as u64).div_ceil(BLOCK_BYTES)
    }

    /// Goes through the entries in the order in which they were numbered.
    fn add(&mut self, entry: &Entry, parent: u64) -> io::Result<()> {
        let (block, number) = blocks(entry);
        let attributes = entry.stamp.attributes;
        let children = || entry.children.iter().filter(|child| child.is_stored());
        let mut inode = Inode {
            number,
            file_type: file_type(entry),
            permissions: attributes.mode & FILE_BITS,
            size: entry.size(),
            block,
            uid: self.owner.uid,
            gid: self.owner.gid,
            mtime_seconds: attributes.mtime.seconds.cast_unsigned(),
            mtime_nanos: attributes.mtime.nanos,
            links: 1,
        };
        if entry.stamp.is_directory() {
            let entries = children().map(|child| DirectoryEntry {
                name: &child.name,
                number: blocks(child).1,
                file_type: file_type(child),
            });
            let data = awf_erofs::directory(number, parent, entries)?;
            inode.permissions = attributes.mode;
            inode.size = data.len() as u64;
            inode.block = self.next_block();
            inode.links =
                children().fold(2, |links, child| links + u32::from(child.stamp.is_directory()));
            let start = (inode.block - self.first_block) * BLOCK_BYTES;
            self.directories.resize(usize::try_from(start).map_err(io::Error::other)?, 0);
            self.directories.extend(data);
        }
        inode.append_to(&mut self.table)?;
        children().try_for_each(|child| self.add(child, number))
    }
}

/// The first block of an entry's data, and the number of its inode.
fn blocks(entry: &Entry) -> (u64, u64) {
    match entry.held {
        Held::Blocks { first, inode } => (first, inode),
        _ => (0, 0),
    }
}

fn file_type(entry: &Entry) -> FileType {
    match entry.stamp.kind {
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::File | Kind::Special => FileType::File,
    }
}
