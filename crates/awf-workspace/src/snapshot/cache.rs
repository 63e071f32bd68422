//! The snapshots that the store keeps for later runs.
//!
//! A workspace has one cache for each medium. A cache has one generation, or more while runs that
//! overlap need different ones. A generation that a run uses never changes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::entry::Listing;
use crate::disk::{names, remove_any, short_digest};
use crate::error::{During, Result};
use crate::lock::Lock;
use crate::path::{bytes, from_bytes};
use crate::record::{Part, Record};
use crate::store::Store;

/// Snapshots are not synced to disk, so a listing counts only until the machine restarts.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// Raise the number whenever a [`Listing`] changes.
const FORMAT: &[u8] = b"awf-snapshot 1\n";
const MAX_AGE: Duration = Duration::from_hours(14 * 24);
const MAX_TOTAL_BYTES: u64 = 16 << 30;
/// An image only grows as it is updated, though its holes take no room. A warm guest's disk ends
/// at twice this.
const MAX_IMAGE_BYTES: u64 = 1 << 39;

pub(super) struct Cache<'a> {
    store: &'a Store,
    pub directory: PathBuf,
    _lock: Lock,
}

#[derive(Clone)]
pub(super) struct Generation {
    pub directory: PathBuf,
    pub is_in_use: bool,
}

impl<'a> Cache<'a> {
    /// Waits for any other launch that is using it. `kind` tells a workspace's caches apart.
    pub fn open(store: &'a Store, workspace: &Path, kind: &str) -> Result<Self> {
        let directory = store.snapshots().join(short_digest(&[bytes(workspace), kind.as_bytes()]));
        let lock = Lock::take_directory(&directory)?;
        let label = directory.join("workspace");
        if !label.exists() {
            fs::write(&label, bytes(workspace)).during("write", &label)?;
        }
        Ok(Self { store, directory, _lock: lock })
    }

    /// The latest generation that is not in use, or else the latest of all, with its listing.
    pub fn best(&self) -> Result<(Generation, Listing)> {
        let mut generations = self.generations();
        generations.sort_by_key(|generation| generation.is_in_use);
        let mut best = None;
        let mut spares = 0;
        for generation in generations {
            if best.is_none()
                && let Some(listing) = generation.listing()
            {
                best = Some((generation, listing));
            } else if !generation.is_in_use {
                // One spare serves the next run that overlaps.
                spares += 1;
                if best.is_none() || spares > 1 {
                    generation.remove()?;
                }
            }
        }
        best.map_or_else(|| Ok((self.create()?, Listing::default())), Ok)
    }

    pub fn create(&self) -> Result<Generation> {
        let directory = self.directory.join(format!("{:016x}", fastrand::u64(..)));
        fs::create_dir_all(directory.join("users")).during("create", &directory)?;
        Ok(Generation { directory, is_in_use: false })
    }

    /// The most recently used first.
    fn generations(&self) -> Vec<Generation> {
        let directories = names(&self.directory).into_iter().map(|name| self.directory.join(name));
        let mut generations: Vec<_> = directories
            .filter(|directory| directory.is_dir())
            .map(|directory| Generation { is_in_use: self.is_in_use(&directory), directory })
            .collect();
        generations.sort_by_cached_key(|generation| std::cmp::Reverse(generation.last_used()));
        generations
    }

    fn is_in_use(&self, generation: &Path) -> bool {
        let users = generation.join("users");
        let mut is_in_use = false;
        for id in names(&users) {
            let record = self.store.directory(&id).and_then(Record::read);
            let needs_it = |record: Record| {
                record.has(Part::Snapshot)
                    && (record.has(Part::Scratch)
                        || record.has(Part::Changes)
                        || record.is_locked())
            };
            if record.is_ok_and(needs_it) {
                is_in_use = true;
            } else {
                // If it stays, the next launch asks again.
                let _ = fs::remove_file(users.join(id));
            }
        }
        is_in_use
    }
}

impl Generation {
    fn listing(&self) -> Option<Listing> {
        let is_overgrown = |name: &String| {
            fs::metadata(self.directory.join(name)).is_ok_and(|it| it.size() > MAX_IMAGE_BYTES)
        };
        let file = fs::read(self.directory.join("listing")).ok()?;
        let body = file.strip_prefix(&header()[..])?;
        postcard::from_bytes(body).ok().filter(|_| !names(&self.directory).iter().any(is_overgrown))
    }

    /// From here on until its listing is stored, no launch trusts it.
    pub fn begin_update(&self) -> Result<()> {
        remove_any(&self.directory.join("listing"))
    }

    pub fn add_user(&self, run_id: &str) -> Result<()> {
        let mark = self.directory.join("users").join(run_id);
        fs::write(&mark, "").during("create", &mark)
    }

    pub fn remove(&self) -> Result<()> {
        self.begin_update()?;
        remove_any(&self.directory)
    }

    fn last_used(&self) -> SystemTime {
        let users = fs::metadata(self.directory.join("users"));
        users.and_then(|users| users.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    fn bytes(&self) -> u64 {
        let text = fs::read_to_string(self.directory.join("bytes"));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }
}

fn header() -> Vec<u8> {
    [FORMAT, &fs::read(BOOT_ID).unwrap_or_default()].concat()
}

pub(super) fn store_listing(directory: &Path, listing: &Listing) -> Result<()> {
    let path = directory.join("listing");
    let draft = directory.join("draft");
    let store = || {
        fs::write(&draft, postcard::to_extend(listing, header()).map_err(std::io::Error::other)?)?;
        // Some file systems write a file out at once if it replaces another or was truncated.
        for old in [&path, &directory.join("bytes")] {
            let _ = fs::remove_file(old);
        }
        fs::write(directory.join("bytes"), listing.bytes.to_string())?;
        fs::rename(&draft, &path)
    };
    store().during("write", &path)
}

/// The listing that a run started with, which holds after a restart too.
pub(super) fn load_listing(directory: &Path) -> Option<Listing> {
    let file = fs::read(directory.join("listing")).ok()?;
    postcard::from_bytes(file.strip_prefix(FORMAT)?.splitn(2, |&byte| byte == b'\n').nth(1)?).ok()
}

impl Store {
    /// Removes the snapshots that are old, past the bound, or of a workspace that is gone; or with
    /// `all`, each one that is not in use. Returns how many.
    pub fn prune_snapshots(&self, all: bool) -> Result<usize> {
        let mut caches = Vec::new();
        for name in names(&self.snapshots()) {
            let directory = self.snapshots().join(name);
            if let Ok(Some(lock)) = Lock::try_take(&directory, Duration::ZERO) {
                let cache = Cache { store: self, directory, _lock: lock };
                caches.push((cache.generations(), cache));
            }
        }
        let latest = |generations: &[Generation]| generations.first().map(Generation::last_used);
        caches.sort_by_cached_key(|(generations, _)| std::cmp::Reverse(latest(generations)));
        let mut total = 0;
        let mut removed = 0;
        for (generations, cache) in caches {
            let workspace = fs::read(cache.directory.join("workspace")).unwrap_or_default();
            let mut is_empty = true;
            for generation in generations {
                let is_old = generation.last_used().elapsed().is_ok_and(|age| age > MAX_AGE);
                let is_past_bound = total > 0 && total + generation.bytes() > MAX_TOTAL_BYTES;
                let is_unwanted =
                    all || is_old || is_past_bound || !from_bytes(&workspace).exists();
                if is_unwanted && !generation.is_in_use {
                    generation.remove()?;
                    removed += 1;
                } else {
                    total += generation.bytes();
                    is_empty = false;
                }
            }
            if is_empty {
                remove_any(&cache.directory)?;
            }
        }
        Ok(removed)
    }
}
