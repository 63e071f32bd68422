//! A run's validated change set.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::baseline::Base;
use crate::node::Node;
use crate::path::{HostPath, PathMap};
use crate::record::Setup;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ChangeSet {
    /// The parent of each path is a tree's root or a directory in this map.
    pub entries: PathMap<Entry>,
    /// The devices, sockets and FIFOs that the guest made. Each counts as a removal.
    pub special: Vec<HostPath>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// `None` for a removal.
    pub node: Option<Node>,
    /// Whatever was below this path and is not in the change set is gone.
    pub clears: bool,
}

impl ChangeSet {
    /// Whether the guest changed `path`, or removed it along with a directory.
    pub fn concerns(&self, path: &Path) -> bool {
        let nearest = path.ancestors().enumerate().find_map(|(distance, ancestor)| {
            self.entries.get(ancestor).map(|entry| (distance, entry))
        });
        nearest.is_some_and(|(distance, entry)| distance == 0 || entry.clears)
    }

    /// What the guest wants at each path, with removed directories spelled out entry by entry.
    ///
    /// A directory takes with it only what the guest could see in it at launch.
    pub fn wanted(&self, base: &Base, setup: &Setup) -> PathMap<Option<Node>> {
        let swept = base.entries.iter().filter(|(path, seen)| {
            (!seen.fresh || seen.stamp.is_directory()) && !setup.hides(path) && self.concerns(path)
        });
        let mut wanted: PathMap<_> = swept.map(|(path, _)| (path.clone(), None)).collect();
        let named =
            self.entries.iter().filter(|(path, entry)| entry.node.is_some() || !setup.hides(path));
        wanted.extend(named.map(|(path, entry)| (path.clone(), entry.node.clone())));
        wanted
    }
}
