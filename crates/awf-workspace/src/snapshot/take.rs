//! Takes a run's snapshot: scans the host, writes what differs, and checks that git held still.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use awf_sys::Ids;
use serde_bytes::ByteBuf;

use super::bound::{self, Overflow, Tally};
use super::cache::{Cache, Generation, store_listing};
use super::entry::{Entry, Given, Held, Listing};
use super::image::Image;
use super::layer::{Layer, write_fence};
use super::scan::{Found, Rules, scan};
use super::source::{Grafts, Sources};
use super::{Medium, Pin};
use crate::disk::{free_bytes, remove_any, short_digest};
use crate::error::{During, Error, Result};
use crate::git::{self, Layout, StatData};
use crate::ignores::Ignores;
use crate::node::Stamp;
use crate::path::HostPath;
use crate::patterns::Hiding;
use crate::record::{Part, Record, Setup};
use crate::store::Store;
use crate::text::{Size, list};

/// A host that changes git's files all the time gets the last of this many snapshots.
const ATTEMPTS: u32 = 5;

pub(crate) struct Request<'a> {
    pub record: &'a Record,
    pub medium: Medium,
    pub hiding: &'a Hiding,
    pub grafts: &'a Grafts,
    /// The most that the copies may take.
    pub bound_bytes: u64,
}

/// Returns `setup` with what the guest's view hides and replaces.
pub(crate) fn take(store: &Store, request: &Request<'_>, setup: &Setup) -> Result<Setup> {
    let Request { record, medium, .. } = *request;
    let kind = match medium {
        Medium::Image { guest, .. } => format!("image {guest:?} {:?}", record.summary.trees),
        medium => format!("{medium:?} {:?}", record.summary.trees),
    };
    let cache = Cache::open(store, record.workspace(), &kind)?;
    let mut attempts = 1;
    loop {
        let (generation, listing) = cache.best()?;
        let mut attempt = Attempt {
            request,
            setup: setup.clone(),
            generation,
            listing,
            sources: Sources {
                grafts: request.grafts,
                given: Default::default(),
                is_stale: AtomicBool::new(false),
            },
        };
        match attempt.run(&cache) {
            Ok((_, false)) if attempts < ATTEMPTS => attempts += 1,
            Ok((pin, _)) => {
                record.save(Part::Snapshot, &pin)?;
                attempt.generation.add_user(&record.id)?;
                return Ok(attempt.setup);
            }
            Err(error) => {
                if !attempt.generation.is_in_use
                    && !attempt.generation.directory.join("listing").exists()
                {
                    attempt.generation.remove()?;
                }
                if !error.is_out_of_room() || store.prune_snapshots(true)? == 0 {
                    return Err(error);
                }
            }
        }
    }
}

struct Attempt<'a> {
    request: &'a Request<'a>,
    setup: Setup,
    generation: Generation,
    listing: Listing,
    sources: Sources<'a>,
}

impl Attempt<'_> {
    /// Also says whether the snapshot shows the host as it was at one moment.
    fn run(&mut self, cache: &Cache<'_>) -> Result<(Pin, bool)> {
        let Request { record, medium, .. } = *self.request;
        let found = self.scan()?;
        self.shield(&found);
        let overflow = self.fit(&cache.directory)?;
        let tally = Tally::of(&mut self.listing);
        let is_image = matches!(medium, Medium::Image { .. });
        let own = record.path(Part::Layers);
        remove_any(&own)?;

        let mut is_delta = false;
        if self.generation.is_in_use && !tally.is_empty() {
            is_delta = !is_image && tally.suits_a_delta();
            if !is_delta {
                self.generation = cache.create()?;
                self.listing.trees.iter_mut().for_each(|(_, root)| root.for_each(&mut start_over));
            }
        }
        let target = if is_delta { own.clone() } else { self.generation.directory.clone() };
        let busy: Vec<_> = (found.git_directories.iter())
            .filter(|directory| self.listing.entry(directory).is_some_and(|entry| entry.is_changed))
            .collect();
        if tally.is_empty() {
            self.note_unreadable();
        } else {
            if is_delta {
                std::fs::create_dir(&own).during("create", &own)?;
            } else {
                self.generation.begin_update()?;
            }
            self.write(&target, is_delta, overflow, &found)?;
        }
        if !tally.is_empty() || found.has_read && !self.generation.is_in_use {
            store_listing(&target, &self.listing)?;
        }
        git::note_partly_seen(record.workspace(), &mut self.setup);

        let mut layers = Vec::new();
        for (number, (root, entry)) in self.listing.trees.iter().enumerate() {
            let name = number.to_string();
            let mut stack = Vec::from_iter(is_delta.then(|| own.join(&name)));
            stack.push(self.generation.directory.join(&name));
            let fence = own.join(format!("fence-{number}"));
            if overflow.in_place > 0 && write_fence(entry, &fence)? {
                stack.extend([fence, root.to_path_buf()]);
            }
            layers.push(stack.into_iter().map(HostPath).collect());
        }
        let is_current = |directory: &&PathBuf| {
            self.listing.entry(directory).is_none_or(|entry| is_current(entry, directory))
        };
        let held_still = !*self.sources.is_stale.get_mut() && busy.iter().all(is_current);
        Ok((Pin { listing: HostPath(target), layers }, held_still))
    }

    fn scan(&mut self) -> Result<Found> {
        let Request { record, hiding, grafts, .. } = *self.request;
        let roots = &record.summary.trees;
        if self.listing.trees.is_empty() {
            self.listing.trees =
                roots.iter().map(|root| (root.clone(), Entry::default())).collect();
        }
        let ignores = Ignores::on_host(record.workspace(), &self.setup);
        let rules = Rules { hiding, ignores: Some(&ignores), grafts };
        let mut found = Found::default();
        for (root, entry) in &mut self.listing.trees {
            found = scan(root, entry, &rules, found);
            if !entry.is_visible() {
                return Err(rustix::io::Errno::ACCESS).during("list", root);
            }
        }
        drop(ignores);
        if !found.too_deep.is_empty() {
            let starts = found.too_deep.iter().map(|path| {
                path.strip_prefix(record.workspace()).unwrap_or(path).components().take(3).collect()
            });
            let starts = list(&starts.collect::<Vec<_>>());
            self.setup.notes.push(format!(
                "The command did not see the directories that nest too deeply below {starts}."
            ));
        }
        self.listing.git_directories =
            found.git_directories.iter().cloned().map(HostPath).collect();
        Ok(found)
    }

    /// Puts git's settings, as they were read for their credentials, in place of the host's files.
    fn shield(&mut self, found: &Found) {
        self.setup.hidden.extend(found.hidden.iter().cloned().map(HostPath));
        let settings = git::shield(
            &self.request.record.summary.trees,
            found.git_directories.clone(),
            &mut self.setup,
        );
        for path in std::mem::take(&mut self.listing.given) {
            if !settings.contains_key(&path)
                && let Some(entry) =
                    self.listing.entry_mut(&path).filter(|entry| entry.given.is_some())
            {
                entry.given = None;
                entry.make_due();
            }
        }
        for path in &self.setup.hidden {
            if let Some(entry) = self.listing.entry_mut(path) {
                entry.leave_out(Held::Hidden);
            }
        }
        for (path, bytes) in settings {
            self.listing.given.push(path.clone());
            self.give(path, bytes);
        }
    }

    fn give(&mut self, path: HostPath, bytes: Vec<u8>) {
        let Some(entry) =
            self.listing.entry_mut(&path).filter(|entry| entry.is_file() && entry.is_visible())
        else {
            return;
        };
        let given =
            Given { size: bytes.len() as u64, digest: ByteBuf::from(short_digest(&[&bytes])) };
        if entry.given.as_deref() != Some(&given) {
            entry.given = Some(Box::new(given));
            entry.make_due();
        }
        self.sources.given.insert(path, bytes);
    }

    fn fit(&mut self, cache: &Path) -> Result<Overflow> {
        if let Medium::Image { limit_bytes, .. } = self.request.medium {
            bound::check_image(&mut self.listing, limit_bytes)?;
            return Ok(Overflow { large_bytes: u64::MAX, files: 0, in_place: 0 });
        }
        let room = free_bytes(cache).saturating_add(self.listing.bytes) / 2;
        let bound = self.request.bound_bytes.min(room);
        let overflow = bound::fit(&mut self.listing, cache, bound);
        if overflow.in_place > 0 && self.request.hiding.has_patterns() {
            // A file that the host makes beside one of these would show through, whatever its name.
            return Err(Error::NoRoomToHide(bound));
        }
        if overflow.files > 0 {
            self.setup.notes.push(format!(
                "The workspace is past the {} that its snapshot may take, so {} of its largest files were read where they lie.",
                Size(bound),
                overflow.files
            ));
        }
        Ok(overflow)
    }

    /// The indexes go in a second round, as they describe the copies of the first.
    fn write(
        &mut self,
        target: &Path,
        is_delta: bool,
        overflow: Overflow,
        found: &Found,
    ) -> Result<()> {
        let paths: Vec<_> =
            (0..self.listing.trees.len()).map(|number| target.join(number.to_string())).collect();
        match self.request.medium {
            Medium::Image { guest, .. } => {
                let trees = paths.iter().zip(&mut self.listing.trees);
                let images = trees.map(|(path, (_, entry))| Image::open(path, entry, guest));
                let images = images.collect::<Result<Vec<_>>>()?;
                self.write_twice(found, guest, |number, root, entry, sources| {
                    images[number].write(root, entry, sources)
                })?;
                let mut trees = images.into_iter().zip(&mut self.listing.trees);
                trees.try_for_each(|(image, (_, entry))| image.seal(entry))
            }
            Medium::Directory { guest } => {
                let workspace = self.request.record.workspace();
                let owner = Ids::owner_of(&workspace.metadata().during("look at", workspace)?);
                let owner = (Ids::current().uid == 0 && owner != Ids::current()).then_some(owner);
                self.write_twice(found, guest, |number, root, entry, sources| {
                    let layer = Layer {
                        directory: &paths[number],
                        is_delta,
                        owner,
                        large_bytes: overflow.large_bytes,
                    };
                    layer.write(root, entry, sources)
                })
            }
            Medium::Live => Ok(()),
        }
    }

    fn write_twice(
        &mut self,
        found: &Found,
        guest: Ids,
        write: impl Fn(usize, &Path, &mut Entry, &Sources<'_>) -> Result<()>,
    ) -> Result<()> {
        let write_all = |this: &mut Self| {
            let mut trees = this.listing.trees.iter_mut().enumerate();
            trees.try_for_each(|(number, (root, entry))| write(number, root, entry, &this.sources))
        };
        write_all(self)?;
        self.note_unreadable();
        let workspace = self.request.record.workspace();
        for layout in git::work_trees(workspace, &found.work_trees, &self.setup) {
            if let Some(bytes) = self.index_for_guest(&layout, guest) {
                self.give(HostPath(layout.directory.join("index")), bytes);
            }
        }
        write_all(self)
    }

    fn index_for_guest(&self, layout: &Layout, guest: Ids) -> Option<Vec<u8>> {
        let written = self.listing.entry(&layout.directory.join("index"))?.stamp.attributes.mtime;
        let workspace = self.request.record.workspace();
        let (mut index, _) = git::index_with_marks(layout, workspace, &self.setup)?;
        // The work tree may lie above the workspace, or in it.
        let way_in = workspace.strip_prefix(&layout.work_tree).unwrap_or("".as_ref());
        let root = self.listing.entry(&layout.work_tree).unwrap_or(&self.listing.trees[0].1);
        index.translate_stat_data(written, |path| {
            let entry = root
                .below(path.strip_prefix(way_in).ok()?)
                .filter(|entry| entry.given.is_none())?;
            let (inode, ctime) = match entry.held {
                Held::Copy { inode, ctime } => (inode, ctime),
                Held::Blocks { inode, .. } => (inode, entry.stamp.attributes.mtime),
                _ => return None,
            };
            Some((entry.stamp, StatData { inode, ctime, owner: guest }))
        });
        Some(index.to_bytes_with_tree())
    }

    /// What the guest cannot be given is hidden, so that it is not taken for deleted.
    fn note_unreadable(&mut self) {
        for (root, entry) in &self.listing.trees {
            entry.find(root, &|entry| entry.held == Held::Unreadable, &mut |path, _| {
                self.setup.hidden.insert(path.into());
            });
        }
    }
}

fn start_over(entry: &mut Entry) {
    entry.gone.clear();
    entry.is_changed = false;
    if entry.is_stored() {
        entry.make_due();
    }
}

/// Whether nothing in this part of a git directory has changed since the scan.
fn is_current(entry: &Entry, path: &Path) -> bool {
    if !entry.is_visible() || entry.is_shared && !entry.stamp.is_directory() {
        return true;
    }
    rustix::fs::lstat(path).is_ok_and(|stat| Stamp::from(&stat) == entry.stamp)
        && entry.children.iter().all(|child| is_current(child, &path.join(child.name())))
}
