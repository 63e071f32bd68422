//! A workspace's runs follow it when it is renamed.

use std::fs;
use std::path::Path;

use awf_changes::Time;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::apply::journal::Journal;
use crate::baseline::Base;
use crate::changes::ChangeSet;
use crate::error::Result;
use crate::path::with_rename;
use crate::record::{Part, Record, Setup, Summary};
use crate::snapshot::Pin;
use crate::store::Store;

/// An inode's number may be used again, but not with the same time of birth.
pub(crate) fn identity(directory: &Path) -> Option<(u64, Time)> {
    let found =
        statx(CWD, directory, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::INO | StatxFlags::BTIME)
            .ok()?;
    let has_birth = found.stx_mask & StatxFlags::BTIME.bits() != 0;
    has_birth.then(|| (found.stx_ino, Time::new(found.stx_btime.tv_sec, found.stx_btime.tv_nsec)))
}

impl Store {
    /// Points at their workspace the runs of one that is now `directory`, or lies above it.
    pub fn follow_rename(&self, directory: &Path) -> Result<()> {
        let places: Vec<_> =
            directory.ancestors().filter_map(|place| Some((identity(place)?, place))).collect();
        for mut record in self.records()?.filter(has_moved) {
            let place =
                places.iter().find(|(identity, _)| Some(*identity) == record.summary.identity);
            if let Some((_, place)) = place
                && let Ok(Some(_lock)) =
                    crate::lock::Lock::try_take(&record.directory, std::time::Duration::ZERO)
            {
                relocate(&mut record, place)?;
            }
        }
        Ok(())
    }
}

fn has_moved(record: &Record) -> bool {
    record.summary.identity.is_some() && identity(record.workspace()) != record.summary.identity
}

/// Looks for a workspace that has moved among the entries of its old parent.
pub(crate) fn follow_nearby(record: &mut Record) -> Result<()> {
    let Some(parent) = record.workspace().parent().filter(|_| has_moved(record)) else {
        return Ok(());
    };
    let mut siblings =
        fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    let place = siblings.find(|path| identity(path) == record.summary.identity);
    place.map_or(Ok(()), |place| relocate(record, &place))
}

/// The summary goes last, so if this is killed it is done again.
fn relocate(record: &mut Record, place: &Path) -> Result<()> {
    fn rewrite<T: Serialize + DeserializeOwned>(
        record: &Record,
        part: Part,
        place: &Path,
    ) -> Result<()> {
        if !record.has(part) {
            return Ok(());
        }
        record.commit(part, &with_rename(record.workspace(), place, || record.load::<T>(part))?)
    }
    rewrite::<Setup>(record, Part::Setup, place)?;
    rewrite::<Pin>(record, Part::Snapshot, place)?;
    rewrite::<Base>(record, Part::Base, place)?;
    rewrite::<ChangeSet>(record, Part::Changes, place)?;
    for number in record.summary.journals.start..=record.summary.journals.end {
        rewrite::<Journal>(record, Part::Journal(number), place)?;
    }
    rewrite::<Summary>(record, Part::Summary, place)?;
    record.summary = record.load(Part::Summary)?;
    Ok(())
}
