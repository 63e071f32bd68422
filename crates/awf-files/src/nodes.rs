//! The files that the guest knows, each by its parent and name.

use rustix::io::{Errno, Result};
use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub const ROOT: u64 = 1;
const MAX_NODES: usize = 2 << 20;
const MAX_DEPTH: usize = 2048;

type Place = (u64, CString);

struct Node {
    /// `None` once the file has been removed or replaced.
    place: Option<Place>,
    inode: u64,
    /// How many replies have named it, less those that the guest has forgotten.
    lookups: u64,
}

#[derive(Default)]
pub struct Nodes {
    by_id: HashMap<u64, Node>,
    by_place: HashMap<Place, u64>,
    issued: u64,
}

impl Nodes {
    /// The node's absolute path in the view.
    pub fn path(&self, mut id: u64) -> Result<PathBuf> {
        let mut names = Vec::new();
        while id != ROOT {
            let place = self.by_id.get(&id).and_then(|node| node.place.as_ref());
            let (parent, name) = place.filter(|_| names.len() < MAX_DEPTH).ok_or(Errno::STALE)?;
            names.push(OsStr::from_bytes(name.to_bytes()));
            id = *parent;
        }
        Ok([OsStr::new("/")].into_iter().chain(names.into_iter().rev()).collect())
    }

    pub fn inode(&self, id: u64) -> Option<u64> {
        self.by_id.get(&id).map(|node| node.inode)
    }

    pub fn remember(&mut self, parent: u64, name: &CStr, inode: u64) -> Result<u64> {
        let place = (parent, name.to_owned());
        if let Some(&id) = self.by_place.get(&place)
            && let Some(node) = self.by_id.get_mut(&id).filter(|node| node.inode == inode)
        {
            node.lookups += 1;
            return Ok(id);
        }
        if self.by_id.len() >= MAX_NODES {
            return Err(Errno::NFILE);
        }
        self.detach(parent, name);
        self.issued += 1;
        let id = ROOT + self.issued;
        self.by_id.insert(id, Node { place: Some(place.clone()), inode, lookups: 1 });
        self.by_place.insert(place, id);
        Ok(id)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.by_id.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0
            && let Some(place) = self.by_id.remove(&id).and_then(|node| node.place)
        {
            self.by_place.remove(&place);
        }
    }

    pub fn detach(&mut self, parent: u64, name: &CStr) -> Option<u64> {
        let id = self.by_place.remove(&(parent, name.to_owned()))?;
        self.by_id.get_mut(&id)?.place = None;
        Some(id)
    }

    pub fn attach(&mut self, id: Option<u64>, parent: u64, name: &CStr) {
        if let Some((id, node)) = id.and_then(|id| Some((id, self.by_id.get_mut(&id)?))) {
            node.place = Some((parent, name.to_owned()));
            self.by_place.insert((parent, name.to_owned()), id);
        }
    }
}
