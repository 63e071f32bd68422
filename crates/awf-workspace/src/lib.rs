//! The workspace as a transaction: snapshot, checks, apply and undo.
//!
//! [`Store::begin`] makes a run's record and the snapshot that the guest works on. The [`Transaction`]
//! receives the guest's changes, and finishing it checks them and applies them under a journal.
//! A [`Run`] reopens the record later, to show, apply or undo them.

#![forbid(unsafe_code)]

mod apply;
mod baseline;
mod changes;
mod content;
mod dependencies;
mod diff;
mod disk;
mod error;
mod git;
mod ignores;
mod listing;
mod live;
mod lock;
mod node;
mod outcome;
mod path;
mod patterns;
mod planted;
mod receive;
mod record;
mod renames;
mod report;
mod retention;
mod run;
mod snapshot;
mod store;
mod text;
mod threads;
mod transaction;
mod trees;
mod view;

pub use apply::keep::STRAYS;
pub use apply::{ApplyOptions, Side};
pub use diff::{Diff, Difference, State, Style};
pub use error::{Error, Result};
pub use git::guest_git_config;
pub use listing::{RunInfo, Status};
pub use live::protected_paths;
pub use outcome::{Counts, Disposition, Finding, Outcome};
pub use receive::Limits;
pub use retention::Retention;
pub use run::Run;
pub use snapshot::Medium;
pub use store::{Begin, Scope, Store};
pub use text::{Shown, Size};
pub use transaction::{CopyBack, Transaction};
pub use view::Tree;
