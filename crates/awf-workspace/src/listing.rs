//! A run as `awf runs` shows it.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use awf_changes::Time;

use crate::lock::Lock;
use crate::outcome::Counts;
use crate::record::{Part, Phase, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// An awf process is using the record.
    Running,
    /// The run ended before its changes were read; `awf recover` gets them.
    Recoverable,
    /// The command never started, or left nothing to recover.
    Abandoned,
    Unchanged,
    Discarded,
    Review,
    Conflict,
    /// An apply or an undo stopped half way.
    Interrupted,
    /// Some changes are withheld, or were not named to `awf apply`.
    PartlyApplied,
    Applied,
    Undone,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Recoverable => "recoverable",
            Self::Abandoned => "abandoned",
            Self::Unchanged => "unchanged",
            Self::Discarded => "discarded",
            Self::Review => "review",
            Self::Conflict => "conflict",
            Self::Interrupted => "interrupted",
            Self::PartlyApplied => "partly-applied",
            Self::Applied => "applied",
            Self::Undone => "undone",
        }
    }

    /// Whether the record holds work that is nowhere else.
    pub fn holds_work(self) -> bool {
        !matches!(
            self,
            Self::Abandoned | Self::Unchanged | Self::Discarded | Self::Applied | Self::Undone
        )
    }
}

#[derive(Clone, Debug)]
pub struct RunInfo {
    pub id: String,
    /// The run's record.
    pub dir: PathBuf,
    pub started: SystemTime,
    /// When its changes were last stored, applied or undone, or else when it started.
    pub changed: SystemTime,
    /// The guest wrote straight to the workspace.
    pub is_live: bool,
    pub workspace: PathBuf,
    pub command: Vec<String>,
    pub runtime: String,
    pub exit_code: Option<i32>,
    pub status: Status,
    /// Whether the record holds a change set.
    pub has_changes: bool,
    pub applied: Counts,
    pub unapplied: u64,
}

impl RunInfo {
    /// `held` is the record's lock, if the caller has it.
    pub(crate) fn of(record: &Record, held: Option<&Lock>) -> Self {
        let summary = &record.summary;
        let has_changes = record.has(Part::Changes);
        let status = match summary.phase {
            _ if held.is_none() && record.is_locked() => Status::Running,
            _ if record.is_interrupted() => Status::Interrupted,
            Phase::Started | Phase::Abandoned if has_changes => Status::Review,
            Phase::Started | Phase::Abandoned if record.has(Part::Scratch) => Status::Recoverable,
            Phase::Started | Phase::Abandoned => Status::Abandoned,
            Phase::Unchanged => Status::Unchanged,
            Phase::Discarded => Status::Discarded,
            Phase::Review => Status::Review,
            Phase::Conflict => Status::Conflict,
            Phase::Applied if summary.unapplied > 0 => Status::PartlyApplied,
            Phase::Applied => Status::Applied,
            Phase::Undoing => Status::Interrupted,
            Phase::Undone => Status::Undone,
        };
        let system_time = |time: Time| {
            SystemTime::UNIX_EPOCH + Duration::new(time.seconds.try_into().unwrap_or(0), time.nanos)
        };
        Self {
            id: record.id.clone(),
            dir: record.directory.clone(),
            started: system_time(summary.started),
            changed: system_time(summary.changed.unwrap_or(summary.started)),
            is_live: summary.is_live,
            workspace: record.workspace().to_owned(),
            command: summary.command.clone(),
            runtime: summary.runtime.clone(),
            exit_code: summary.exit_code,
            status,
            has_changes,
            applied: summary.applied,
            unapplied: summary.unapplied,
        }
    }
}
