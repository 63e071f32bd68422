//! Git's files, read and written without running git.

mod config;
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
mod split;
mod undo;

use std::path::Path;

pub(crate) use index::Index;
pub(crate) use layout::{Layout, is_git, reads_work_tree_config, with_inner_directories};
pub(crate) use objects::staged_contents;
pub(crate) use pointers::{MAX_POINTER_BYTES, pointer};
pub(crate) use reconcile::{reconcile, same_index};
pub(crate) use repositories::{Repositories, is_sign};
pub use settings::guest_git_config;
pub(crate) use settings::{files_run_by, files_run_globally, is_plain_config};
pub(crate) use shield::shield;
pub(crate) use undo::{amend_undo, packed_values};

use crate::path::bytes;

/// The largest index, list of refs or settings file that is read.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// Git's own test, given a way to ask whether the directory has an entry.
pub(crate) fn is_git_directory(mut has: impl FnMut(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}

/// What a path in a git directory is to git.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum File {
    Config,
    Hook,
    /// Names the directory whose settings and hooks a linked work tree uses.
    CommonDir,
    /// Names a linked work tree.
    WorkTreeLink,
    Alternates,
    /// The script of a rebase or cherry-pick in progress.
    Todo,
    /// Names a merge strategy, which git runs as `git-merge-NAME`.
    Strategy,
    /// A remote in the format that came before settings.
    OldRemote,
    Index,
    SharedIndex,
    Head,
    /// A table of refs, or the list of those tables.
    Reftable,
    Ref,
    PackedRefs,
    Log,
    Object,
    Lock,
    Bookkeeping,
    Other,
}

impl File {
    /// Classifies a path relative to the git directory. Case is ignored, as some filesystems do.
    pub fn at(inner: &Path) -> Self {
        let lower = bytes(inner).to_ascii_lowercase();
        let mut names = lower.split(|&byte| byte == b'/');
        let names = [(); 3].map(|()| names.next().unwrap_or_default());
        match names {
            [b"hooks", name, b""] if name.ends_with(b".sample") => Self::Other,
            [b"hooks", ..] => Self::Hook,
            [b"remotes" | b"branches", ..] => Self::OldRemote,
            [b"modules" | b"worktrees", ..] => Self::Other,
            _ if lower.ends_with(b".lock") => Self::Lock,
            [b"config" | b"config.worktree", b"", _] => Self::Config,
            [b"commondir", b"", _] => Self::CommonDir,
            [b"gitdir", b"", _] => Self::WorkTreeLink,
            [b"objects", b"info", b"alternates" | b"http-alternates"] => Self::Alternates,
            [b"rebase-merge", b"git-rebase-todo", _] | [b"sequencer", b"todo", _] => Self::Todo,
            [b"rebase-merge" | b"rebase-apply", b"strategy", _] | [b"sequencer", b"opts", _] => {
                Self::Strategy
            }
            [b"index", b"", _] => Self::Index,
            [name, b"", _] if name.starts_with(b"sharedindex.") => Self::SharedIndex,
            [b"head", b"", _] => Self::Head,
            [b"reftable", ..] => Self::Reftable,
            [b"packed-refs", b"", _] => Self::PackedRefs,
            [b"refs", ..] => Self::Ref,
            [b"logs", ..] => Self::Log,
            [b"objects", ..] => Self::Object,
            [
                b"commit_editmsg" | b"orig_head" | b"fetch_head" | b"auto_merge" | b"gc.log"
                | b"gc.pid",
                ..,
            ]
            | [b"info", b"refs", _] => Self::Bookkeeping,
            _ => Self::Other,
        }
    }

    /// Whether a plan reads the guest's version.
    pub fn is_inspected(self) -> bool {
        !matches!(
            self,
            Self::Hook
                | Self::OldRemote
                | Self::Object
                | Self::Lock
                | Self::Bookkeeping
                | Self::Other
        )
    }

    /// Whether what the file says counts, not its bytes, so that the walk must keep a copy.
    pub fn is_compared_by_value(self) -> bool {
        matches!(
            self,
            Self::Config
                | Self::Index
                | Self::SharedIndex
                | Self::Head
                | Self::Reftable
                | Self::Ref
                | Self::PackedRefs
        )
    }
}
