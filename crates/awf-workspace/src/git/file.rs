//! Every file that git reads in a git directory, after `gitrepository-layout(5)` and git's source.

use std::path::Path;

use crate::path::bytes;

/// The state of a merge, rebase, cherry-pick, revert or bisection that is under way.
const OPERATION: &str = "merge_head merge_mode merge_msg merge_rr merge_autostash squash_msg \
    cherry_pick_head revert_head rebase_head notes_merge_partial notes_merge_ref \
    bisect_log bisect_start bisect_terms bisect_names bisect_head bisect_expected_rev \
    bisect_ancestors_ok bisect_first_parent bisect_run";
const OPERATION_DIRECTORIES: &str = "rebase-merge rebase-apply sequencer notes_merge_worktree";
const BOOKKEEPING: &str = "orig_head fetch_head auto_merge commit_editmsg tag_editmsg notes_editmsg \
    edit_description";
/// A `*` ends a prefix.
const CACHES: &str = "gc.log gc.log.old gc.pid rr-cache fsmonitor--daemon* index.stash.* next-index-* \
    addp-hunk-edit.diff add_edit.patch shallow_* lost-found";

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
    /// The rest of the state of an operation in progress.
    Operation,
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
    /// Anything below `objects`. Only loose objects and packs come back.
    Object,
    LfsObject,
    /// The commits whose parents the repository lacks.
    Shallow,
    /// Hides files from `git status`.
    Exclude,
    /// Says which tracked files are left out of the work tree.
    Sparse,
    /// Changes what git shows of commits or files.
    Disguise,
    Lock,
    /// Git makes it again, and believes it unchecked.
    Cache,
    /// A note that git rewrites all the time.
    Bookkeeping,
    /// It has no effect on what git runs or shows.
    Harmless,
    /// A directory that holds several of these kinds.
    Container,
    /// It belongs to a submodule or a linked work tree, or lies on the way to one.
    Inner,
    Unknown,
}

impl File {
    /// Classifies a path relative to the git directory. Case is ignored, as some filesystems do.
    pub fn at(inner: &Path) -> Self {
        let lower = bytes(inner).to_ascii_lowercase();
        let mut names = lower.split(|&byte| byte == b'/');
        let names = [(); 3].map(|()| names.next().unwrap_or_default());
        match names {
            [b"hooks", name, b""] if name.ends_with(b".sample") => Self::Harmless,
            [b"hooks", ..] => Self::Hook,
            [b"remotes" | b"branches", ..] => Self::OldRemote,
            [b"modules" | b"worktrees", ..] => Self::Inner,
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
            [b"shallow", b"", _] => Self::Shallow,
            [b"info" | b"lfs", b"", _] => Self::Container,
            [b"lfs", b"objects", _] => Self::LfsObject,
            [b"lfs", ..] | [b"info", b"refs", b""] => Self::Cache,
            [b"info", b"exclude", b""] => Self::Exclude,
            [b"info", b"sparse-checkout", b""] => Self::Sparse,
            [b"info", b"grafts" | b"attributes", _] => Self::Disguise,
            [b"description" | b"locked", b"", _] => Self::Harmless,
            [name, b"", _] if is_among(name, OPERATION) => Self::Operation,
            [name, ..] if is_among(name, OPERATION_DIRECTORIES) => Self::Operation,
            [name, b"", _] if is_among(name, BOOKKEEPING) => Self::Bookkeeping,
            [name, ..] if is_among(name, CACHES) => Self::Cache,
            _ => Self::Unknown,
        }
    }

    /// Whether a plan reads the guest's version into memory.
    pub fn is_inspected(self) -> bool {
        use File::*;
        self.is_compared_by_value()
            || matches!(self, CommonDir | WorkTreeLink | Alternates | Todo | Strategy | Log)
    }

    /// Whether what the file says counts, not its bytes, so that the base must have a copy.
    pub fn is_compared_by_value(self) -> bool {
        use File::*;
        matches!(self, Config | Index | SharedIndex | Head | Reftable | Ref | PackedRefs | Shallow)
    }

    /// Whether git would find it strange to meet a directory in its place.
    pub fn is_single_file(self) -> bool {
        use File::*;
        matches!(
            self,
            Config
                | CommonDir
                | WorkTreeLink
                | Alternates
                | Index
                | Head
                | PackedRefs
                | Shallow
                | Exclude
                | Sparse
                | Disguise
                | Bookkeeping
        )
    }

    /// Whether it says where a work tree stands, so that it goes with that tree's files.
    pub fn is_of_work_tree(self) -> bool {
        use File::*;
        matches!(self, Index | SharedIndex | Operation | Todo | Strategy | Bookkeeping | Sparse)
    }
}

fn is_among(name: &[u8], words: &str) -> bool {
    words.split(' ').any(|word| match word.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix.as_bytes()),
        None => name == word.as_bytes(),
    })
}
