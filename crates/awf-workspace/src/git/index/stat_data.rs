//! The stat data by which git takes a file for unchanged without reading it. It holds only on the
//! side that wrote it. An entry without any makes git read that file once.

use std::path::Path;

use awf_changes::Time;
use awf_sys::Ids;

use super::{Entry, Index, STAT_BYTES};
use crate::node::Stamp;
use crate::path::from_bytes;

/// What a guest will see of a file, where that differs from the host's.
pub(crate) struct StatData {
    pub inode: u64,
    pub ctime: Time,
    pub owner: Ids,
}

impl Index {
    /// Describes the guest's copy of each file that git on the host takes for unchanged. `look_up`
    /// gives a path's stamp on the host and its copy, and `written` is the index's own mtime.
    pub fn translate_stat_data(
        &mut self,
        written: Time,
        look_up: impl Fn(&Path) -> Option<(Stamp, StatData)>,
    ) {
        for entry in &mut self.entries {
            match look_up(from_bytes(&entry.path)) {
                Some((stamp, copy)) if entry.describes(&stamp) && !entry.is_racy(written) => {
                    entry.set_word(0, copy.ctime.seconds.cast_unsigned());
                    entry.set_word(1, copy.ctime.nanos.into());
                    entry.set_word(5, copy.inode);
                    entry.set_word(7, copy.owner.uid.into());
                    entry.set_word(8, copy.owner.gid.into());
                }
                _ => entry.clear_stat_data(),
            }
        }
    }

    /// Replaces all stat data by what the host's index, with its mtime, has for the same entry.
    pub fn adopt_stat_data(&mut self, host: Option<(&Self, Time)>) {
        for entry in &mut self.entries {
            let trusted = host.and_then(|(host, written)| {
                host.twin_of(entry)
                    .filter(|twin| twin.value() == entry.value() && !twin.is_racy(written))
            });
            match trusted {
                Some(twin) => entry.stat = twin.stat,
                None => entry.clear_stat_data(),
            }
        }
    }
}

/// The words are the ctime and the mtime with their nanoseconds, the device, the inode, the mode,
/// the owner, the group and the size. Each holds the low half of its number.
impl Entry {
    fn describes(&self, stamp: &Stamp) -> bool {
        let has = |index, number: u64| u64::from(self.word(index)) == number & u64::from(u32::MAX);
        let has_time = |index, time: Time| {
            has(index, time.seconds.cast_unsigned())
                && [0, time.nanos].contains(&self.word(index + 1))
        };
        has_time(0, stamp.ctime)
            && has_time(2, stamp.attributes.mtime)
            && has(5, stamp.inode)
            && has(9, stamp.size)
    }

    /// The file could have changed again within the second in which the index was written.
    fn is_racy(&self, written: Time) -> bool {
        i64::from(self.word(2)) >= written.seconds
    }

    fn set_word(&mut self, index: usize, number: u64) {
        self.stat[index * 4..][..4].copy_from_slice(&number.to_be_bytes()[4..]);
    }

    fn clear_stat_data(&mut self) {
        let mode = self.word(6);
        self.stat = [0; STAT_BYTES];
        self.set_word(6, mode.into());
    }
}
