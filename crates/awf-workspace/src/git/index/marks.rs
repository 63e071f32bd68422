//! The marks that make git overlook a tracked file: `skip-worktree` and `assume-unchanged`.

use std::path::Path;

use super::{Index, STAGE};
use crate::path::from_bytes;

/// Among the extended flags.
const SKIP_WORKTREE: u16 = 0x4000;
const ASSUME_UNCHANGED: u16 = 0x8000;

impl Index {
    /// Marks entries `skip-worktree`, and says whether any was not marked before.
    pub fn skip_where(&mut self, is_skipped: impl Fn(&Path) -> bool) -> bool {
        let mut marked = false;
        for entry in self.entries.iter_mut().filter(|entry| entry.flags & STAGE == 0) {
            if entry.extended & SKIP_WORKTREE == 0 && is_skipped(from_bytes(&entry.path)) {
                entry.extended |= SKIP_WORKTREE;
                marked = true;
            }
        }
        marked
    }

    /// Gives the entries that `was_skipped` picks the `skip-worktree` mark that they have in `real`.
    pub fn unskip_where(&mut self, real: &Self, was_skipped: impl Fn(&Path) -> bool) {
        for entry in self.entries.iter_mut().filter(|entry| was_skipped(from_bytes(&entry.path))) {
            let mark = real.twin_of(entry).map_or(0, |twin| twin.extended & SKIP_WORKTREE);
            entry.extended = entry.extended & !SKIP_WORKTREE | mark;
        }
    }

    /// Takes off the marks that `base` does not have, unless `may_skip` says that the file is
    /// rightly absent. Returns the paths that lost one.
    pub fn drop_new_marks(
        &mut self,
        base: Option<&Self>,
        may_skip: impl Fn(&Path) -> bool,
    ) -> Vec<&Path> {
        let mut dropped = Vec::new();
        for entry in &mut self.entries {
            let twin = base.and_then(|base| base.twin_of(entry));
            let new_skip = entry.extended & SKIP_WORKTREE & !twin.map_or(0, |twin| twin.extended);
            let new_skip =
                if new_skip != 0 && may_skip(from_bytes(&entry.path)) { 0 } else { new_skip };
            let new_assumption =
                entry.flags & ASSUME_UNCHANGED & !twin.map_or(0, |twin| twin.flags);
            entry.extended &= !new_skip;
            entry.flags &= !new_assumption;
            if new_skip | new_assumption != 0 {
                dropped.push(from_bytes(&entry.path));
            }
        }
        dropped
    }
}
