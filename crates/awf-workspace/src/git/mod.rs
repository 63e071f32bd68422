//! Git's files, read and written without running git.

mod config;
mod fetch;
mod file;
mod index;
mod layout;
mod objects;
mod pointers;
mod reconcile;
mod refs;
mod reftable;
mod repositories;
mod settings;
mod shield;
mod undo;

pub(crate) use file::File;
pub(crate) use index::{Index, StatData};
pub(crate) use layout::{Layout, is_git, reads_work_tree_config, with_inner_directories};
pub(crate) use objects::staged_contents;
pub(crate) use pointers::{MAX_POINTER_BYTES, pointer};
pub(crate) use reconcile::{reconcile, same_index};
pub(crate) use repositories::{Repositories, is_sign};
pub use settings::guest_git_config;
pub(crate) use settings::{
    excludes_file, files_run_by, files_run_globally, global_excludes_file, is_plain_config,
};
pub(crate) use shield::{index_with_marks, note_partly_seen, read_index, shield, work_trees};
pub(crate) use undo::{amend_undo, check_undo, packed_values};

/// The largest index, list of refs or settings file that is read.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// Git's own test, given a way to ask whether the directory has an entry.
pub(crate) fn is_git_directory(mut has: impl FnMut(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}
