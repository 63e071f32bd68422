//! Installed dependencies and bytecode. Hooks and editors run these unasked while git shows
//! nothing, so they stay on the guest's side, and the store keeps them for the next guest.

mod keep;
mod table;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use awf_changes::{MAX_DEPTH, Time};
use serde::{Deserialize, Serialize};

pub(crate) use table::{is_bytecode, is_dependency};

use crate::disk::{names, remove_any};
use crate::error::{During, Result};
use crate::ignores::Ignores;
use crate::lock::Lock;
use crate::node::Stamp;
use crate::path::{HostPath, PathMap};
use crate::patterns::Patterns;
use crate::record::Setup;
use crate::snapshot::Grafts;
use crate::store::Store;

const FORMAT: &[u8] = b"awf-dependencies 1\n";
const MAX_AGE: Duration = Duration::from_hours(30 * 24);
const MAX_WORKSPACES: usize = 32;

/// One workspace's kept dependencies, which no other process can use while this value lives.
pub(crate) struct Dependencies {
    directory: PathBuf,
    kept: PathMap<Kept>,
    _lock: Lock,
}

/// A path as a guest left it.
#[derive(Serialize, Deserialize)]
struct Kept {
    /// Names the directory that holds it.
    slot: u64,
    /// Changes whenever it does.
    version: u64,
    /// The host has not changed this path since then, or it would have been dropped.
    since: Time,
    host_inode: Option<u64>,
    /// The runs that made it what it is.
    runs: Vec<String>,
}

pub(crate) fn is_brought_back(patterns: &Patterns, path: &Path, is_directory: bool) -> bool {
    let mut paths = path.ancestors().enumerate();
    paths.find_map(|(up, path)| patterns.verdict(path, is_directory || up > 0)) == Some(true)
}

impl Dependencies {
    pub fn open(store: &Store, setup: &Setup) -> Result<Option<Self>> {
        let Some(name) = &setup.dependency_store else { return Ok(None) };
        let directory = store.dependencies().join(name);
        let lock = Lock::take_directory(&directory)?;
        let file = fs::read(directory.join("list")).unwrap_or_default();
        let kept = file.strip_prefix(FORMAT).and_then(|body| postcard::from_bytes(body).ok());
        Ok(Some(Self { directory, kept: kept.unwrap_or_default(), _lock: lock }))
    }

    /// Like [`Self::open`], if anything has ever been kept.
    pub fn existing(store: &Store, setup: &Setup) -> Result<Option<Self>> {
        let exists = setup
            .dependency_store
            .as_ref()
            .is_some_and(|name| store.dependencies().join(name).exists());
        if exists { Self::open(store, setup) } else { Ok(None) }
    }

    /// What a new guest gets in place of the host's own. It drops what is out of date.
    pub fn grafts(&mut self, workspace: &Path, setup: &mut Setup) -> Result<Grafts> {
        let bring_back = Patterns::from_flags(workspace, "--bring-back", &setup.bring_back)?;
        let ignores = Ignores::on_host(workspace, setup);
        self.kept.retain(|path, kept| {
            !has_changed(path, kept.since, kept.host_inode)
                && !ignores.is_tracked(path)
                && !is_brought_back(&bring_back, path, true)
        });
        drop(ignores);
        // This also marks it as used.
        self.save()?;
        let mut grafts = Grafts::default();
        for (path, kept) in &self.kept {
            let source = self.source(path, kept.slot);
            setup.grafts.insert(path.clone(), kept.version);
            grafts.0.insert(path.clone(), source.symlink_metadata().is_ok().then_some(source));
        }
        Ok(grafts)
    }

    /// The kept path at or above `path`, and the directory that holds it under its own name.
    /// `None` if it is out of date.
    pub fn find(&self, path: &Path) -> Option<(HostPath, PathBuf)> {
        let (root, kept) = path.ancestors().find_map(|path| self.kept.get_key_value(path))?;
        (!has_changed(root, kept.since, kept.host_inode))
            .then(|| (root.clone(), self.slot(kept.slot)))
    }

    /// Drops all that a run had a part in, and returns the paths.
    pub fn forget(&mut self, run_id: &str) -> Result<Vec<HostPath>> {
        let dropped = self.kept.extract_if(.., |_, kept| kept.runs.iter().any(|id| id == run_id));
        let dropped = dropped.map(|(path, _)| path).collect();
        self.save().map(|()| dropped)
    }

    fn slot(&self, slot: u64) -> PathBuf {
        self.directory.join(slot.to_string())
    }

    fn source(&self, path: &Path, slot: u64) -> PathBuf {
        self.slot(slot).join(path.file_name().unwrap_or_default())
    }

    fn store_list(&self) -> Result<()> {
        let path = self.directory.join("list");
        remove_any(&path)?;
        let bytes = postcard::to_extend(&self.kept, FORMAT.to_vec()).map_err(std::io::Error::other);
        bytes.and_then(|bytes| fs::write(&path, bytes)).during("write", &path)
    }

    /// Stores the list, and removes the directories that it does not name.
    fn save(&self) -> Result<()> {
        self.store_list()?;
        let mut slots: Vec<u64> = self.kept.values().map(|kept| kept.slot).collect();
        slots.sort_unstable();
        let all = names(&self.directory).into_iter().filter_map(|name| name.parse().ok());
        all.filter(|slot| slots.binary_search(slot).is_err())
            .try_for_each(|slot| remove_any(&self.slot(slot)))
    }
}

/// Whether the host has changed anything at or below `path`, which had this inode, since then.
fn has_changed(path: &Path, since: Time, inode: Option<u64>) -> bool {
    let stamp = rustix::fs::lstat(path).ok().map(|stat| Stamp::from(&stat));
    stamp.map(|stamp| stamp.inode) != inode
        || stamp.is_some_and(|stamp| is_newer(path, &stamp, since, 0))
        || !path.parent().is_some_and(Path::is_dir)
}

fn is_newer(path: &Path, stamp: &Stamp, since: Time, depth: usize) -> bool {
    if !stamp.is_directory() {
        // A link moves a file's ctime, and an archive may date it in the future.
        return stamp.ctime.min(stamp.attributes.mtime) >= since;
    }
    let Ok(directory) = fs::File::open(path) else { return false };
    let is_newer = |name: &std::ffi::OsString| {
        let stat = rustix::fs::statat(&directory, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW);
        stat.is_ok_and(|stat| is_newer(&path.join(name), &Stamp::from(&stat), since, depth + 1))
    };
    stamp.ctime >= since
        || depth < MAX_DEPTH
            && awf_changes::names_in(&directory).is_ok_and(|names| names.iter().any(is_newer))
}

impl Store {
    /// Removes the dependencies of workspaces that have not been used lately, or with `all` of
    /// every one. Returns how many.
    pub fn prune_dependencies(&self, all: bool) -> Result<usize> {
        let directories =
            names(&self.dependencies()).into_iter().map(|name| self.dependencies().join(name));
        let age = |directory: &Path| directory.metadata().ok()?.modified().ok()?.elapsed().ok();
        let mut by_age: Vec<_> =
            directories.map(|directory| (age(&directory).unwrap_or_default(), directory)).collect();
        by_age.sort();
        let mut removed = 0;
        for (rank, (age, directory)) in by_age.into_iter().enumerate() {
            if (all || rank >= MAX_WORKSPACES || age > MAX_AGE)
                && let Ok(Some(_lock)) = Lock::try_take(&directory, Duration::ZERO)
            {
                remove_any(&directory.join("list"))?;
                remove_any(&directory)?;
                removed += 1;
            }
        }
        Ok(removed)
    }
}
