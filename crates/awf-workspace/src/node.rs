//! What stands at a path: in full ([`Node`]), or just enough to notice an edit ([`Stamp`]).

use std::ffi::OsString;

use awf_changes::{Attributes, Time};
use rustix::fs::{FileType, Stat};
use serde::{Deserialize, Serialize};

/// The mode bits of a file that come back from a guest.
pub(crate) const FILE_BITS: u32 = 0o777;
/// The mode bits of a directory that come back from a guest.
pub(crate) const DIRECTORY_BITS: u32 = 0o1777;
pub(crate) const SETGID: u32 = 0o2000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Directory,
    File,
    Symlink,
    #[default]
    Special,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub kind: Kind,
    pub attributes: Attributes,
    pub inode: u64,
    pub size: u64,
    pub ctime: Time,
}

impl From<&Stat> for Stamp {
    fn from(stat: &Stat) -> Self {
        Self {
            kind: match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => Kind::Directory,
                FileType::RegularFile => Kind::File,
                FileType::Symlink => Kind::Symlink,
                _ => Kind::Special,
            },
            attributes: stat.into(),
            inode: stat.st_ino,
            size: stat.st_size.cast_unsigned(),
            ctime: Time::new(stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

impl Stamp {
    pub fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    /// Equality but for the ctime, which moves when we give the file a second name.
    pub fn same_version(&self, other: &Self) -> bool {
        Self { ctime: other.ctime, ..*self } == *other
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Node {
    Directory(Attributes),
    File {
        attributes: Attributes,
        size: u64,
        blob: Blob,
    },
    Symlink {
        mtime: Time,
        target: OsString,
    },
    /// A device, socket or FIFO on the host. It can be removed but is never made.
    Special,
}

/// Where a file's bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Blob {
    /// In the record's pack. Files with one `link_group` are hard links to each other.
    Packed {
        extents: Vec<Extent>,
        link_group: Option<usize>,
    },
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// In the record, under this name, since an apply replaced or removed the file.
    Kept(String),
    /// Still at its path on the host. In a change set: the guest changed only its mode or time.
    InPlace,
    /// The guest's own file, which the record holds by a hard link under this number.
    Moved(u64),
}

/// `length` bytes of a file from `offset`, stored at `stored_at`. What no extent covers is a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub offset: u64,
    pub length: u64,
    pub stored_at: u64,
}

impl Node {
    pub fn inline(attributes: Attributes, bytes: Vec<u8>) -> Self {
        Self::File { attributes, size: bytes.len() as u64, blob: Blob::Inline(bytes) }
    }

    /// A file of git's, written just now.
    pub fn text(bytes: Vec<u8>) -> Self {
        Self::inline(Attributes { mode: 0o644, mtime: Time::now() }, bytes)
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Directory(_) => Kind::Directory,
            Self::File { .. } => Kind::File,
            Self::Symlink { .. } => Kind::Symlink,
            Self::Special => Kind::Special,
        }
    }

    pub fn attributes(&self) -> Attributes {
        match *self {
            Self::Directory(attributes) | Self::File { attributes, .. } => attributes,
            Self::Symlink { mtime, .. } => Attributes { mode: 0o777, mtime },
            Self::Special => Attributes::default(),
        }
    }

    pub fn set_mtime(&mut self, time: Time) {
        match self {
            Self::Directory(attributes) | Self::File { attributes, .. } => attributes.mtime = time,
            Self::Symlink { mtime, .. } => *mtime = time,
            Self::Special => {}
        }
    }

    pub fn link_group(&self) -> Option<usize> {
        match self {
            Self::File { blob: Blob::Packed { link_group, .. }, .. } => *link_group,
            _ => None,
        }
    }
}

pub(crate) fn is_directory(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Directory(_)))
}
