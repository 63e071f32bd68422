//! The listing of a snapshot: each path as the host had it, and where the snapshot holds it.

use std::path::Path;

use awf_changes::Time;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::node::{Kind, Stamp};
use crate::path::{HostPath, bytes, from_bytes};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Listing {
    pub trees: Vec<(HostPath, Entry)>,
    pub git_directories: Vec<HostPath>,
    /// The settings files that hold other bytes than the host's.
    pub given: Vec<HostPath>,
    /// The room that the copies take.
    pub bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub name: ByteBuf,
    pub stamp: Stamp,
    /// Its size without holes.
    pub bytes: u64,
    /// It was old enough for any later change to show in its stamp.
    pub is_settled: bool,
    /// It is in an ignored directory or among git's objects, so a hard link will do for a copy.
    pub is_shared: bool,
    pub held: Held,
    pub given: Option<Box<Given>>,
    /// In byte order of their names.
    pub children: Vec<Entry>,
    /// The names that the snapshot holds here and the host no longer has.
    #[serde(skip)]
    pub gone: Vec<ByteBuf>,
    /// The snapshot does not have it, or something below it, as it should be.
    #[serde(skip)]
    pub is_changed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Held {
    /// A lock file of git's, or an entry that vanished while it was read.
    #[default]
    Skipped,
    Hidden,
    /// Also a socket, a device, or a directory that nests too deeply.
    Unreadable,
    /// It is still to be written.
    Due,
    /// Too large to copy, and on a file system that the snapshot cannot link to.
    InPlace,
    Link,
    Copy {
        inode: u64,
        ctime: Time,
    },
    /// In an image, from this block on.
    Blocks {
        first: u64,
        inode: u64,
    },
}

/// Contents that AWF made, in place of those of the host's file.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Given {
    pub size: u64,
    pub digest: ByteBuf,
}

impl Listing {
    /// The number of the tree that holds `path`, and the path within it.
    pub fn locate<'a>(&self, path: &'a Path) -> Option<(usize, &'a Path)> {
        let mut trees = self.trees.iter().enumerate();
        trees.find_map(|(number, (root, _))| Some((number, path.strip_prefix(&**root).ok()?)))
    }

    pub fn entry(&self, path: &Path) -> Option<&Entry> {
        let (tree, inner) = self.locate(path)?;
        self.trees[tree].1.below(inner)
    }

    pub fn entry_mut(&mut self, path: &Path) -> Option<&mut Entry> {
        let (tree, inner) = self.locate(path)?;
        inner.iter().try_fold(&mut self.trees[tree].1, |entry, name| {
            let position = entry.position(name.as_encoded_bytes()).ok()?;
            Some(&mut entry.children[position])
        })
    }
}

impl Entry {
    pub fn named(name: &[u8]) -> Self {
        Self { name: ByteBuf::from(name), ..Self::default() }
    }

    pub fn name(&self) -> &Path {
        from_bytes(&self.name)
    }

    pub fn position(&self, name: &[u8]) -> Result<usize, usize> {
        self.children.binary_search_by(|child| child.name[..].cmp(name))
    }

    pub fn below(&self, path: &Path) -> Option<&Entry> {
        let mut names = bytes(path).split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(self, |entry, name| Some(&entry.children[entry.position(name).ok()?]))
    }

    pub fn is_visible(&self) -> bool {
        !matches!(self.held, Held::Skipped | Held::Hidden | Held::Unreadable)
    }

    /// Whether the snapshot's own layers or image hold it.
    pub fn is_stored(&self) -> bool {
        self.is_visible() && self.held != Held::InPlace
    }

    pub fn is_file(&self) -> bool {
        self.stamp.kind == Kind::File
    }

    /// The size that the guest sees.
    pub fn size(&self) -> u64 {
        self.given.as_ref().map_or(self.stamp.size, |given| given.size)
    }

    pub fn make_due(&mut self) {
        self.is_changed |= self.is_visible();
        self.held = Held::Due;
    }

    /// Keeps it, and all below it, from the guest.
    pub fn leave_out(&mut self, why: Held) {
        self.is_changed |= self.is_visible() && self.held != Held::Due;
        self.held = why;
        self.given = None;
        self.children.clear();
        self.gone.clear();
    }

    /// Visits it and all below it, parents first.
    pub fn for_each(&mut self, visit: &mut impl FnMut(&mut Self)) {
        visit(self);
        self.children.iter_mut().for_each(|child| child.for_each(visit));
    }

    /// Calls `visit` with the path of each entry below it that `is_wanted` picks.
    pub fn find(
        &self,
        path: &Path,
        is_wanted: &impl Fn(&Self) -> bool,
        visit: &mut impl FnMut(&Path, &Self),
    ) {
        for child in &self.children {
            if is_wanted(child) {
                visit(&path.join(child.name()), child);
            }
            if !child.children.is_empty() {
                child.find(&path.join(child.name()), is_wanted, visit);
            }
        }
    }

    /// Marks each directory above a change as changed, and says whether there is any.
    pub fn raise_changes(&mut self) -> bool {
        for child in &mut self.children {
            self.is_changed |= child.raise_changes();
        }
        self.is_changed |= !self.gone.is_empty() || self.held == Held::Due;
        self.is_changed
    }
}
