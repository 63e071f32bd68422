//! Writes a tree as an uncompressed EROFS image.
//!
//! `mkfs.erofs` before 1.7 reads only a directory. That would put hostile names on the host, where
//! an ordinary user could not even read back a file of mode 000.
//!
//! Block 0 holds the superblock. The inodes follow, then each inode's data in whole blocks.

use crate::tree::{Id, Kind, ROOT, Tree};
use crate::unpack::Unpacked;
use awf_erofs::{
    BLOCK_BYTES, DirectoryEntry, FileType, INODE_BYTES, Inode, NUMBER_BYTES, Superblock,
};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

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

    fn number(&self, id: Id) -> u64 {
        (BLOCK_BYTES + self.places[id] as u64 * INODE_BYTES) / NUMBER_BYTES
    }
}

fn children(tree: &Tree, dir: Id) -> impl Iterator<Item = (&[u8], Id)> {
    tree.nodes[dir].children().filter(|(_, id)| !matches!(tree.nodes[*id].kind, Kind::Omitted))
}

fn file_type(kind: &Kind) -> FileType {
    match kind {
        Kind::Directory => FileType::Directory,
        Kind::Symlink(_) => FileType::Symlink,
        Kind::File(_) | Kind::Omitted => FileType::File,
    }
}

pub(crate) fn write(unpacked: &Unpacked, out: &mut File) -> io::Result<()> {
    let tree = &unpacked.tree;
    let inodes = Inodes::of(tree);
    let count = inodes.order.len() as u64;
    let mut table = Vec::new();
    let mut block = (BLOCK_BYTES + count * INODE_BYTES).div_ceil(BLOCK_BYTES);
    for &(id, parent) in &inodes.order {
        let node = &tree.nodes[id];
        let number = inodes.number(id);
        out.seek(SeekFrom::Start(block * BLOCK_BYTES))?;
        let mut put = |bytes: &[u8]| out.write_all(bytes).map(|()| bytes.len() as u64);
        let (permissions, size) = match &node.kind {
            Kind::Directory => {
                let entries = children(tree, id).map(|(name, child)| DirectoryEntry {
                    name,
                    number: inodes.number(child),
                    file_type: file_type(&tree.nodes[child].kind),
                });
                (node.mode, put(&awf_erofs::directory(number, inodes.number(parent), entries)?)?)
            }
            Kind::Symlink(target) => (0o777, put(target)?),
            Kind::File(at) => (node.mode, io::copy(&mut unpacked.read(*at)?, out)?),
            Kind::Omitted => unreachable!("it has no inode"),
        };
        let inode = Inode {
            number,
            file_type: file_type(&node.kind),
            permissions: permissions.into(),
            size,
            block,
            uid: 0,
            gid: 0,
            mtime_seconds: node.mtime,
            mtime_nanos: 0,
            links: inodes.links[id],
        };
        inode.append_to(&mut table)?;
        block += size.div_ceil(BLOCK_BYTES);
    }
    out.write_all_at(&table, BLOCK_BYTES)?;
    Superblock { root: inodes.number(ROOT), inodes: count, blocks: block, table_block: 0 }
        .write(out)
}
