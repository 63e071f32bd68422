//! Keeps a snapshot's copies within a bound on size.

use std::cmp::Reverse;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::entry::{Entry, Held, Listing};
use crate::error::{Error, Result};
use crate::text::{Shown, Size};

/// What a listing's changes amount to.
#[derive(Default)]
pub(super) struct Tally {
    entries: u64,
    bytes: u64,
    changed_entries: u64,
    changed_bytes: u64,
    /// A whiteout in a delta would cover the real file too.
    has_new_in_place: bool,
}

impl Tally {
    pub fn of(listing: &mut Listing) -> Self {
        let mut tally = Self::default();
        for (_, root) in &mut listing.trees {
            root.raise_changes();
            root.for_each(&mut |entry| {
                let bytes = if entry.is_file() && !entry.is_shared { entry.bytes } else { 0 };
                tally.entries += 1;
                tally.bytes += bytes;
                if entry.is_changed {
                    tally.changed_entries += 1;
                    tally.changed_bytes += bytes;
                    tally.has_new_in_place |= entry.held == Held::InPlace;
                }
            });
        }
        tally
    }

    pub fn is_empty(&self) -> bool {
        self.changed_entries == 0
    }

    /// Whether writing them for each run costs little beside a new snapshot.
    pub fn suits_a_delta(&self) -> bool {
        self.changed_entries <= (self.entries / 8).max(1000)
            && self.changed_bytes <= (self.bytes / 8).max(64 << 20)
            && !self.has_new_in_place
    }
}

/// The files that did not fit.
#[derive(Clone, Copy)]
pub(super) struct Overflow {
    /// Each has at least this size.
    pub large_bytes: u64,
    pub files: u64,
    pub in_place: u64,
}

/// Decides which files are too large to copy into `cache`, if all copies may take `bound` bytes.
pub(super) fn fit(listing: &mut Listing, cache: &Path, bound: u64) -> Overflow {
    let can_link: Vec<_> =
        listing.trees.iter().map(|(root, _)| is_same_mount(root, cache)).collect();
    let mut sizes = Vec::new();
    for ((_, root), &can_link) in listing.trees.iter_mut().zip(&can_link) {
        root.for_each(&mut |entry| {
            if needs_room(entry, can_link) {
                sizes.push(entry.bytes);
            }
        });
    }
    let mut overflow = Overflow { large_bytes: u64::MAX, files: 0, in_place: 0 };
    listing.bytes = sizes.iter().sum();
    if listing.bytes > bound {
        sizes.sort_unstable();
        while let Some(size) = sizes.pop_if(|_| listing.bytes > bound) {
            listing.bytes -= size;
            overflow.large_bytes = size;
        }
    }
    for ((_, root), &can_link) in listing.trees.iter_mut().zip(&can_link) {
        root.for_each(&mut |entry| {
            if needs_room(entry, can_link) {
                place(entry, can_link, &mut overflow);
            }
        });
    }
    overflow
}

fn needs_room(entry: &Entry, can_link: bool) -> bool {
    entry.is_file() && entry.is_visible() && entry.given.is_none() && !(entry.is_shared && can_link)
}

fn place(entry: &mut Entry, can_link: bool, overflow: &mut Overflow) {
    if entry.bytes < overflow.large_bytes {
        if entry.held == Held::InPlace || entry.held == Held::Link && !entry.is_shared {
            entry.make_due();
        }
        return;
    }
    overflow.files += 1;
    if !can_link {
        overflow.in_place += 1;
        entry.is_changed |= entry.held != Held::InPlace;
        entry.held = Held::InPlace;
    } else if entry.held != Held::Link {
        entry.make_due();
    }
}

fn is_same_mount(one: &Path, other: &Path) -> bool {
    let mount = |path| statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok();
    let identity = |path| mount(path).map(|it| (it.stx_mnt_id, it.stx_dev_major, it.stx_dev_minor));
    identity(one) == identity(other)
}

/// An image holds every file, so a tree past the limit is refused.
pub(super) fn check_image(listing: &mut Listing, limit: u64) -> Result<()> {
    listing.bytes = 0;
    for (_, root) in &mut listing.trees {
        let mut parts = Vec::new();
        for child in &mut root.children {
            let mut size = 0u64;
            child.for_each(&mut |entry| {
                if entry.is_file() && entry.is_visible() {
                    size = size.saturating_add(entry.stamp.size);
                    listing.bytes += entry.bytes;
                }
            });
            parts.push((child.name(), size));
        }
        let size = parts.iter().fold(0, |total, (_, size)| size.saturating_add(total));
        if size > limit {
            parts.sort_by_key(|&(_, size)| Reverse(size));
            let largest = parts.iter().take(5).filter(|(_, size)| *size > 0);
            let largest: Vec<_> = largest
                .map(|(name, size)| format!("{} ({})", Shown::path(name), Size(*size)))
                .collect();
            return Err(Error::WorkspaceTooLarge { size, limit, largest: largest.join(", ") });
        }
    }
    Ok(())
}
