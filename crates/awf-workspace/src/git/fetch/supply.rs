//! The host's objects, and those that it had at launch and has pruned since.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use awf_changes::{Attributes, Time};

use crate::content::Files;
use crate::git::objects::{Database, Id, Object, empty_tree};
use crate::node::Node;

#[derive(Default)]
pub struct Supply {
    pub host: Database,
    at_launch: Database,
    /// The loose form of each object that is to be put back.
    restored: BTreeMap<Id, Vec<u8>>,
    /// The restored commits whose parents the repository never had.
    pub shallow: BTreeSet<Id>,
    missing: HashSet<Id>,
}

impl Supply {
    pub fn open(files: &Files, directory: &Path, hash_bytes: usize) -> Self {
        Self {
            host: Database::open(&directory.join("objects"), hash_bytes),
            at_launch: Database::open(&files.launch_objects(directory), hash_bytes),
            ..Self::default()
        }
    }

    pub fn read(&self, id: &[u8]) -> Option<Object> {
        self.host.read(id).or_else(|| self.at_launch.read(id))
    }

    /// Whether the host has the object, or can have it back with all that it refers to. The
    /// commits of the `boundary` need no parents, and a partial clone needs no files.
    pub fn provide(&mut self, id: &[u8], boundary: &BTreeSet<Id>, is_partial: bool) -> bool {
        let mut found = BTreeMap::new();
        let mut shallow = Vec::new();
        let mut pending = vec![(id.to_vec(), false, None)];
        while let Some((next, is_optional, child)) = pending.pop() {
            if found.contains_key(&next)
                || self.restored.contains_key(&next)
                || self.host.contains(&next)
            {
                continue;
            }
            let object =
                if self.missing.contains(&next) { None } else { self.at_launch.read(&next) };
            let read = object
                .and_then(|object| Some((object.links(&next).ok()?, object.to_loose().ok()?)));
            match (read, child) {
                (Some((links, loose)), _) => {
                    pending.extend(
                        links
                            .into_iter()
                            .map(|link| (link.id, is_partial && link.child.is_none(), link.child)),
                    );
                    found.insert(next, loose);
                }
                (None, Some(child)) if boundary.contains(&child) => shallow.push(child),
                (None, _) if is_optional || next == empty_tree(next.len()) => {}
                (None, _) => {
                    self.missing.insert(id.to_vec());
                    return false;
                }
            }
        }
        self.restored.append(&mut found);
        self.shallow.extend(shallow);
        true
    }

    pub fn take_restored(&mut self) -> impl Iterator<Item = (Id, Node)> + use<> {
        let attributes = Attributes { mode: 0o444, mtime: Time::now() };
        std::mem::take(&mut self.restored)
            .into_iter()
            .map(move |(id, loose)| (id, Node::inline(attributes, loose)))
    }
}
