//! What can go wrong with a transaction.

use std::io;
use std::path::{Path, PathBuf};

use crate::text::{Shown, Size, list};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", Shown::path(path))]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot write the diff")]
    Output(#[source] io::Error),
    #[error("cannot read the command's changes")]
    Stream(#[from] awf_changes::Error),
    #[error("the command's changes were refused: the stream {0}")]
    Invalid(&'static str),
    #[error(
        "the command's changes were refused: they hold more than {limit} {unit}; `awf recover RUN PATH` gets some of them"
    )]
    PastLimit { limit: u64, unit: &'static str },
    #[error("the command's changes do not fit on the disk that holds {}; free some space, then run `awf recover`", Shown::path(.0))]
    NoRoom(PathBuf),
    #[error(
        "the workspace holds {}, past the limit of {} for a VM; its largest parts are {largest}. Leave some out with --hide, or raise --max-workspace-size",
        Size(*size), Size(*limit)
    )]
    WorkspaceTooLarge { size: u64, limit: u64, largest: String },
    #[error(
        "the workspace is past the {} that its snapshot may take, and --hide cannot guard files that are read where they lie; hide the large ones too, or point XDG_STATE_HOME at the workspace's own file system",
        Size(*.0)
    )]
    NoRoomToHide(u64),
    #[error("{} {} is not a pattern for paths in the workspace; write it as a line of .gitignore", .0, Shown::text(.1))]
    BadPattern(&'static str, String),
    #[error(
        "the workspace of run {id}, {}, is gone; if it was moved to another disk, move it back",
        Shown::path(path)
    )]
    WorkspaceGone { id: String, path: PathBuf },
    #[error("{} is damaged, or was written by another version of awf", Shown::path(.0))]
    Damaged(PathBuf),
    #[error("there is no run named {}; `awf runs` lists them", Shown::text(.0))]
    UnknownRun(String),
    #[error("more than one run starts with {}; give more of its name", Shown::text(.0))]
    AmbiguousRun(String),
    #[error("run {0} is in use by another awf process; wait for it to end")]
    Busy(String),
    #[error("run {id} {why}")]
    WrongState { id: String, why: &'static str },
    #[error("the run has no change at {}, or has applied it already; `awf diff --stat` lists its changes", Shown::path(.0))]
    NoSuchChange(PathBuf),
    #[error(
        "nothing was changed, because these were edited after the run: {}. Pass {option} to leave them as they are",
        list(paths)
    )]
    EditedLater { paths: Vec<PathBuf>, option: &'static str },
    #[error("nothing was changed, because a program has these open for writing: {}", list(.0))]
    OpenForWriting(Vec<PathBuf>),
    #[error("{} was edited while awf was about to replace it", Shown::path(.0))]
    EditedMeanwhile(PathBuf),
    #[error("git holds {}; if no git command is running, delete that file", Shown::path(.0))]
    GitLocked(PathBuf),
    #[error(
        "the changes of run {id} were not applied; they are kept, and `awf apply {id}` tries again"
    )]
    NotApplied { id: String, source: Box<Error> },
    #[error(
        "run {id} is only partly in the workspace; `awf apply {id}` finishes it and `awf undo {id}` rolls it back"
    )]
    Interrupted { id: String, source: Box<Error> },
}

impl Error {
    pub(crate) fn is_out_of_room(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { source, .. } if matches!(source.kind(), StorageFull | QuotaExceeded))
    }
}

/// Says what was being done to which path when an operating-system call failed.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io { action, path: path.to_owned(), source: error.into() })
    }
}
