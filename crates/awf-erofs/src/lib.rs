//! The parts of an uncompressed EROFS image, after Linux's `fs/erofs/erofs_fs.h`.
//!
//! Block 0 holds the superblock. Each inode's data lies in whole blocks, one after another, and
//! the caller chooses where they and the table of inodes go.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub const BLOCK_BYTES: u64 = BLOCK as u64;
pub const INODE_BYTES: u64 = 64;
/// An inode's number is its distance from the table's block, in this unit.
pub const NUMBER_BYTES: u64 = 32;

const BLOCK: usize = 4096;
const DIRENT: usize = 12;

#[derive(Clone, Copy)]
pub enum FileType {
    File = 1,
    Directory = 2,
    Symlink = 7,
}

pub struct Inode {
    pub number: u64,
    pub file_type: FileType,
    pub permissions: u32,
    pub size: u64,
    /// The first block of its data.
    pub block: u64,
    pub uid: u32,
    pub gid: u32,
    /// The kernel shows this as the ctime too.
    pub mtime_seconds: u64,
    pub mtime_nanos: u32,
    pub links: u32,
}

impl Inode {
    pub fn append_to(&self, table: &mut Vec<u8>) -> io::Result<()> {
        let type_bits = match self.file_type {
            FileType::File => 0o100_000,
            FileType::Directory => 0o040_000,
            FileType::Symlink => 0o120_000,
        };
        // The long form of inode, with plain data and no extended attributes.
        table.extend([1, 0, 0, 0]);
        table.extend((type_bits | self.permissions).to_le_bytes());
        table.extend(self.size.to_le_bytes());
        table.extend(narrow::<u32>(if self.size == 0 { 0 } else { self.block })?.to_le_bytes());
        table.extend(narrow::<u32>(self.number)?.to_le_bytes());
        table.extend(self.uid.to_le_bytes());
        table.extend(self.gid.to_le_bytes());
        table.extend(self.mtime_seconds.to_le_bytes());
        table.extend(self.mtime_nanos.to_le_bytes());
        table.extend(self.links.to_le_bytes());
        table.extend([0; 16]);
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct DirectoryEntry<'a> {
    pub name: &'a [u8],
    pub number: u64,
    pub file_type: FileType,
}

/// The data of the directory with this inode `number`. Each block holds a run of entries and then
/// their names, which the kernel searches in byte order.
pub fn directory<'a>(
    number: u64,
    parent: u64,
    children: impl Iterator<Item = DirectoryEntry<'a>>,
) -> io::Result<Vec<u8>> {
    let dots = |name, number| DirectoryEntry { name, number, file_type: FileType::Directory };
    let mut entries: Vec<_> = children.chain([dots(b".", number), dots(b"..", parent)]).collect();
    entries.sort_unstable_by_key(|entry| entry.name);
    let mut data = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        data.resize(data.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fits = |entry: &&DirectoryEntry<'_>| {
            used += DIRENT + entry.name.len();
            used <= BLOCK
        };
        let here;
        (here, rest) = rest.split_at(rest.iter().take_while(fits).count());
        let mut offset = here.len() * DIRENT;
        for entry in here {
            data.extend(entry.number.to_le_bytes());
            data.extend(narrow::<u16>(offset)?.to_le_bytes());
            data.extend([entry.file_type as u8, 0]);
            offset += entry.name.len();
        }
        data.extend(here.iter().flat_map(|entry| entry.name));
    }
    Ok(data)
}

pub struct Superblock {
    /// The number of the root's inode.
    pub root: u64,
    pub inodes: u64,
    pub blocks: u64,
    /// The block from which inode numbers count.
    pub table_block: u64,
}

impl Superblock {
    /// Also gives the image its length.
    pub fn write(&self, image: &File) -> io::Result<()> {
        let fields: [&[u8]; _] = [
            &0xe0f5_e1e2_u32.to_le_bytes(),
            &[0; 8], // No checksum, and no features.
            &[narrow(BLOCK.ilog2())?, 0],
            &narrow::<u16>(self.root)?.to_le_bytes(),
            &self.inodes.to_le_bytes(),
            &[0; 12], // No build time, so that one tree always gives the same image.
            &narrow::<u32>(self.blocks)?.to_le_bytes(),
            &narrow::<u32>(self.table_block)?.to_le_bytes(),
        ];
        image.write_all_at(&fields.concat(), 1024)?;
        image.set_len(self.blocks * BLOCK_BYTES)
    }
}

fn narrow<T>(number: impl TryInto<T>) -> io::Result<T> {
    number.try_into().map_err(|_| io::ErrorKind::FileTooLarge.into())
}
