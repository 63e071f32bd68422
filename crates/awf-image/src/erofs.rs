//! Writes a tree as an uncompressed EROFS image, after Linux's `fs/erofs/erofs_fs.h`.
//!
//! `mkfs.erofs` before 1.7 reads only a directory. That would put hostile names on the host, where
//! an ordinary user could not even read back a file of mode 000.
//!
//! Block 0 holds the superblock. The inodes follow, then each inode's data in whole blocks.

use crate::tree::{Id, Kind, ROOT, Tree};
use crate::unpack::Unpacked;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

const BLOCK: usize = 4096;
const INODE: usize = 64;
const DIRENT: usize = 12;

/// The nodes that can be reached from the root. What layers replaced or hid is not among them.
struct Inodes {
    /// Each node with the directory that first named it.
    order: Vec<(Id, Id)>,
    /// By node: its place in `order`, and its count of links.
    places: Vec<usize>,
    links: Vec<u32>,
}

impl Inodes {
    fn of(tree: &Tree) -> Self {
        let count = tree.nodes.len();
        let (mut order, mut places, mut links) =
            (vec![(ROOT, ROOT)], vec![0; count], vec![0; count]);
        links[ROOT] = 2;
        let mut next = 0;
        while let Some(&(dir, _)) = order.get(next) {
            for (_, id) in children(tree, dir) {
                if links[id] == 0 {
                    places[id] = order.len();
                    order.push((id, dir));
                }
                let dots = u32::from(tree.nodes[id].is_directory());
                links[id] += 1 + dots;
                links[dir] += dots;
            }
            next += 1;
        }
        Self { order, places, links }
    }

    /// An inode's number is its offset in units of 32 bytes.
    fn number(&self, id: Id) -> u64 {
        (BLOCK + self.places[id] * INODE) as u64 / 32
    }
}

fn children(tree: &Tree, dir: Id) -> impl Iterator<Item = (&[u8], Id)> {
    tree.nodes[dir].children().filter(|(_, id)| !matches!(tree.nodes[*id].kind, Kind::Omitted))
}

pub(crate) fn write(unpacked: &Unpacked, out: &mut File) -> io::Result<()> {
    let (tree, inodes) = (&unpacked.tree, Inodes::of(&unpacked.tree));
    let mut table = Vec::with_capacity(inodes.order.len() * INODE);
    let mut block = (BLOCK + inodes.order.len() * INODE).div_ceil(BLOCK) as u64;
    for &(id, parent) in &inodes.order {
        let node = &tree.nodes[id];
        out.seek(SeekFrom::Start(block * BLOCK as u64))?;
        let mut put = |bytes: &[u8]| out.write_all(bytes).map(|()| bytes.len() as u64);
        let (mode, size) = match &node.kind {
            Kind::Directory => (0o040000 | node.mode, put(&directory(tree, &inodes, id, parent)?)?),
            Kind::Symlink(target) => (0o120777, put(target)?),
            Kind::File(at) => (0o100000 | node.mode, io::copy(&mut unpacked.read(*at)?, out)?),
            Kind::Omitted => unreachable!("it has no inode"),
        };
        let fields: [&[u8]; _] = [
            &[1, 0, 0, 0], // The long form of inode, with plain data and no extended attributes.
            &u32::from(mode).to_le_bytes(),
            &size.to_le_bytes(),
            &narrow::<u32>(if size == 0 { 0 } else { block })?.to_le_bytes(),
            &narrow::<u32>(inodes.number(id))?.to_le_bytes(),
            &[0; 8], // Root is the owner and the group.
            &node.mtime.to_le_bytes(),
            &[0; 4],
            &inodes.links[id].to_le_bytes(),
            &[0; 16],
        ];
        table.extend(fields.concat());
        block += size.div_ceil(BLOCK as u64);
    }
    let superblock: [&[u8]; _] = [
        &0xe0f5_e1e2_u32.to_le_bytes(),
        &[0; 8], // No checksum, and no features.
        &[narrow(BLOCK.ilog2())?, 0],
        &narrow::<u16>(inodes.number(ROOT))?.to_le_bytes(),
        &(inodes.order.len() as u64).to_le_bytes(),
        &[0; 12], // No build time, so that one image always gives the same file.
        &narrow::<u32>(block)?.to_le_bytes(),
    ];
    out.write_all_at(&superblock.concat(), 1024)?;
    out.write_all_at(&table, BLOCK as u64)?;
    out.set_len(block * BLOCK as u64)
}

/// Each block holds a run of entries and then their names. The kernel searches them in byte order.
fn directory(tree: &Tree, inodes: &Inodes, id: Id, parent: Id) -> io::Result<Vec<u8>> {
    let mut entries: Vec<_> =
        children(tree, id).chain([(&b"."[..], id), (b"..", parent)]).collect();
    entries.sort_unstable();
    let (mut data, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        data.resize(data.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fits = |(name, _): &&(&[u8], Id)| {
            used += DIRENT + name.len();
            used <= BLOCK
        };
        let here;
        (here, rest) = rest.split_at(rest.iter().take_while(fits).count());
        let mut offset = here.len() * DIRENT;
        for &(name, id) in here {
            let file_type = match tree.nodes[id].kind {
                Kind::Directory => 2,
                Kind::Symlink(_) => 7,
                _ => 1,
            };
            data.extend(inodes.number(id).to_le_bytes());
            data.extend(narrow::<u16>(offset)?.to_le_bytes());
            data.extend([file_type, 0]);
            offset += name.len();
        }
        data.extend(here.iter().flat_map(|(name, _)| *name));
    }
    Ok(data)
}

fn narrow<T>(number: impl TryInto<T>) -> io::Result<T> {
    number.try_into().map_err(|_| io::ErrorKind::FileTooLarge.into())
}
