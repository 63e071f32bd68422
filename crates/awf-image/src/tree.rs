//! A file tree in memory, to which layers are applied. A layer's names are only keys in it and
//! never reach the host's file system, so no path or link can lead outside.

use crate::error::{Error, Result};
use crate::limits::{DEPTH, ENTRIES, NAMES, STEPS};
use std::collections::BTreeMap;

pub(crate) type Id = usize;
pub(crate) const ROOT: Id = 0;

#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub start: u64,
    pub length: u64,
}

pub(crate) enum Kind {
    Directory,
    File(Extent),
    Symlink(Box<[u8]>),
    /// A device or a pipe. It hides what was at its path, and is left out of the result.
    Omitted,
}

pub(crate) struct Node {
    pub kind: Kind,
    pub mode: u16,
    pub mtime: u64,
    children: BTreeMap<Box<[u8]>, Child>,
    /// The last layer that hid everything older in this directory.
    cleared_by: u32,
}

struct Child {
    id: Id,
    /// The last layer that wrote to this name or below it.
    layer: u32,
}

impl Node {
    pub fn new(kind: Kind, mode: u16, mtime: u64) -> Self {
        Self { kind, mode, mtime, children: BTreeMap::new(), cleared_by: 0 }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }

    pub fn children(&self) -> impl Iterator<Item = (&[u8], Id)> {
        self.children.iter().map(|(name, child)| (&**name, child.id))
    }
}

pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    layer: u32,
    entries: u64,
    name_bytes: u64,
}

pub(crate) fn refuse(path: &[u8], why: &'static str) -> Error {
    Error::Entry { path: String::from_utf8_lossy(&path[..path.len().min(300)]).into(), why }
}

fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

impl Tree {
    pub fn new() -> Self {
        let root = Node::new(Kind::Directory, 0o755, 0);
        Self { nodes: vec![root], layer: 0, entries: 0, name_bytes: 0 }
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Applies one entry of a layer, which may be a whiteout.
    pub fn add(&mut self, path: &[u8], node: Node) -> Result<()> {
        let Some((dir, name)) = self.place(path, node.is_directory())? else { return Ok(()) };
        match self.child(dir, name) {
            Some(old) if node.is_directory() && self.nodes[old].is_directory() => {
                (self.nodes[old].mode, self.nodes[old].mtime) = (node.mode, node.mtime);
                self.attach(dir, name, old)
            }
            _ => {
                if let Kind::Symlink(target) = &node.kind {
                    NAMES.charge(&mut self.name_bytes, target.len())?;
                }
                self.nodes.push(node);
                self.attach(dir, name, self.nodes.len() - 1)
            }
        }
    }

    pub fn hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let Some((dir, name)) = self.place(path, false)? else { return Ok(()) };
        match self.walk(target, Walk::ToLink)? {
            Some(id) if !self.nodes[id].is_directory() => self.attach(dir, name, id),
            _ => Err(refuse(path, "it is a hard link to something that is no file of the image")),
        }
    }

    pub fn file(&mut self, path: &[u8]) -> Result<Option<Extent>> {
        Ok(match self.walk(path, Walk::Follow)?.map(|id| &self.nodes[id].kind) {
            Some(Kind::File(extent)) => Some(*extent),
            _ => None,
        })
    }

    /// The directory and name that an entry goes to. A whiteout is applied here and goes nowhere,
    /// and the root stays as it is.
    fn place<'a>(&mut self, path: &'a [u8], is_directory: bool) -> Result<Option<(Id, &'a [u8])>> {
        ENTRIES.charge(&mut self.entries, 1)?;
        if parts(path).any(|part| part == b"..") {
            return Err(refuse(path, "its path holds \"..\""));
        }
        let Some(name) = parts(path).next_back() else {
            return if is_directory { Ok(None) } else { Err(refuse(path, "it replaces the root")) };
        };
        let Some(dir) = self.walk(path, Walk::MakeParents)? else {
            return Err(refuse(path, "its parent is not a directory"));
        };
        match name.strip_prefix(b".wh.") {
            None => return Ok(Some((dir, name))),
            Some(b".wh..opq") => self.hide_older(dir),
            Some(hidden) => match self.nodes[dir].children.get(hidden) {
                Some(child) if child.layer == self.layer => self.hide_older(child.id),
                _ => drop(self.nodes[dir].children.remove(hidden)),
            },
        }
        Ok(None)
    }

    /// A whiteout hides only what earlier layers wrote, wherever it stands in its own layer.
    fn hide_older(&mut self, dir: Id) {
        let (node, layer) = (&mut self.nodes[dir], self.layer);
        if std::mem::replace(&mut node.cleared_by, layer) != layer {
            node.children.retain(|_, child| child.layer == layer);
            let kept: Vec<_> = node.children().map(|(_, id)| id).collect();
            kept.into_iter().for_each(|id| self.hide_older(id));
        }
    }

    fn child(&self, dir: Id, name: &[u8]) -> Option<Id> {
        self.nodes[dir].children.get(name).map(|child| child.id)
    }

    fn attach(&mut self, dir: Id, name: &[u8], id: Id) -> Result<()> {
        let child = Child { id, layer: self.layer };
        if let Some(old) = self.nodes[dir].children.get_mut(name) {
            *old = child;
            return Ok(());
        }
        if name.len() > 255 || name.contains(&0) {
            return Err(refuse(name, "a name has up to 255 bytes, and no NUL"));
        }
        self.nodes[dir].children.insert(name.into(), child);
        NAMES.charge(&mut self.name_bytes, name.len())
    }

    /// Resolves a path as a process would whose root is this tree.
    fn walk(&mut self, path: &[u8], how: Walk) -> Result<Option<Id>> {
        let mut steps = 0;
        STEPS.charge(&mut steps, parts(path).count())?;
        let skipped = usize::from(how == Walk::MakeParents);
        let mut ahead: Vec<_> = parts(path).rev().skip(skipped).map(<[u8]>::to_vec).collect();
        let mut behind = Vec::new();
        while let Some(name) = ahead.pop() {
            let dir = behind.last().copied().unwrap_or(ROOT);
            if name == b".." {
                behind.pop();
                continue;
            }
            let id = match self.child(dir, &name) {
                Some(id) => id,
                None if how == Walk::MakeParents => {
                    ENTRIES.charge(&mut self.entries, 1)?;
                    self.nodes.push(Node::new(Kind::Directory, 0o755, 0));
                    self.nodes.len() - 1
                }
                None => return Ok(None),
            };
            match &self.nodes[id].kind {
                Kind::Directory => {
                    behind.push(id);
                    DEPTH.check(behind.len())?;
                    if how == Walk::MakeParents {
                        self.attach(dir, &name, id)?;
                    }
                }
                Kind::Symlink(target) if !(ahead.is_empty() && how == Walk::ToLink) => {
                    STEPS.charge(&mut steps, target.split(|byte| *byte == b'/').count())?;
                    ahead.extend(parts(target).rev().map(<[u8]>::to_vec));
                    if target.starts_with(b"/") {
                        behind.clear();
                    }
                }
                _ => return Ok((ahead.is_empty() && how != Walk::MakeParents).then_some(id)),
            }
        }
        Ok(Some(behind.last().copied().unwrap_or(ROOT)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Walk {
    /// To the directory that holds the last name.
    MakeParents,
    /// To the last name itself, even if that is a symbolic link.
    ToLink,
    Follow,
}
