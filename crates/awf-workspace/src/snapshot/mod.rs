//! The workspace as it was at launch. The guest works on it, and it is the base of every merge.

mod bound;
mod cache;
mod entry;
mod image;
mod layer;
mod scan;
mod source;
mod take;

use std::fs::File;
use std::path::{Path, PathBuf};

use awf_sys::Ids;
use serde::{Deserialize, Serialize};

pub(crate) use entry::{Entry, Held, Listing};
pub(crate) use scan::{Found, Rules, scan};
pub(crate) use source::Grafts;
pub(crate) use take::{Request, take};

use crate::content::Content;
use crate::error::Result;
use crate::ignores::Ignores;
use crate::path::HostPath;
use crate::record::{Part, Record, Setup};
use crate::trees::read_anywhere;

/// The form in which a guest gets the workspace. Its files seem to belong to `guest`.
#[derive(Clone, Copy, Debug)]
pub enum Medium {
    /// The real directory, with no snapshot.
    Live,
    /// Layers for an overlay.
    Directory { guest: Ids },
    /// An EROFS image for each tree, of at most this much data.
    Image { guest: Ids, limit_bytes: u64 },
}

impl Default for Medium {
    fn default() -> Self {
        Self::Directory { guest: Ids::current() }
    }
}

/// Where a run's snapshot is. While the record has this, the snapshot does not change.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pin {
    /// The directory that holds the listing.
    listing: HostPath,
    /// For each tree its directories, top first, or its image.
    pub layers: Vec<Vec<HostPath>>,
}

pub(crate) struct Snapshot {
    pub listing: Listing,
    layers: Vec<Vec<HostPath>>,
}

impl Snapshot {
    /// `None` if the run has none, or no longer has it.
    pub fn of(record: &Record) -> Option<Self> {
        let Pin { listing, layers } = record.load(Part::Snapshot).ok()?;
        let mut listing = cache::load_listing(&listing)?;
        // The workspace may have been renamed since.
        let launched = listing.trees[0].0.clone();
        for ((root, _), current) in listing.trees.iter_mut().zip(&record.summary.trees) {
            root.clone_from(current);
        }
        for directory in &mut listing.git_directories {
            if let Ok(inner) = directory.strip_prefix(&*launched) {
                *directory = HostPath(record.workspace().join(inner));
            }
        }
        Some(Self { listing, layers })
    }

    /// Lets later launches update the snapshot.
    pub fn release(record: &Record) -> Result<()> {
        record.remove(Part::Snapshot)?;
        record.remove(Part::Layers)
    }

    /// The file of its own that holds `path`, which an image does not have.
    pub fn file(&self, path: &Path) -> Option<PathBuf> {
        let (tree, inner) = self.listing.locate(path)?;
        self.layers[tree].iter().map(|layer| layer.join(inner)).find(|file| file.exists())
    }

    /// For a file that is linked, this is what the host has made of it since.
    pub fn content(&self, path: &Path) -> Option<Content<'static>> {
        let entry = self.listing.entry(path).filter(|entry| entry.is_file())?;
        match entry.held {
            Held::Copy { .. } | Held::Link => Content::of(File::open(self.file(path)?).ok()?).ok(),
            Held::Blocks { first, .. } => {
                let image = File::open(&*self.layers[self.listing.locate(path)?.0][0]).ok()?;
                Content::part_of(image, first * awf_erofs::BLOCK_BYTES, entry.size()).ok()
            }
            _ => None,
        }
    }

    /// The ignore rules of the launch.
    pub fn ignores<'a>(&'a self, setup: &'a Setup) -> Ignores<'a> {
        Ignores::new(&self.listing.trees[0].0, setup, |path, limit| {
            self.read_as_launched(path, limit)
        })
    }

    /// Like [`Self::read`], but the host gives what the guest was not shown.
    pub fn read_as_launched(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        let is_unseen = self.listing.entry(path).is_some_and(|entry| !entry.is_stored());
        if is_unseen || self.listing.locate(path).is_none() {
            return read_anywhere(path, limit);
        }
        self.read(path, limit)
    }

    pub fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        self.content(path).filter(|content| content.size() <= limit)?.to_vec().ok()
    }
}
