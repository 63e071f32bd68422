//! Finds the past run that a command is meant for.

use crate::host::Host;
use crate::options::Options;
use anyhow::{Context, Result, ensure};
use awf_workspace::{Error, Run, RunInfo, Status, Store};
use std::cmp::Reverse;
use std::path::PathBuf;

/// A shorter first argument is always a path.
const SHORTEST_ID: usize = 4;

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// A run's id or the start of it, then any paths [default: all of the run in this workspace
    /// that the command fits best]
    #[arg(value_name = "RUN|PATH")]
    words: Vec<PathBuf>,
}

/// Decides which run is meant when none is named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Diff,
    Apply,
    Undo,
    Recover,
}

/// The caller's past runs.
pub struct Past<'a> {
    pub store: Store,
    pub host: &'a Host,
    pub options: &'a Options,
}

impl<'a> Past<'a> {
    pub fn open(host: &'a Host, options: &'a Options) -> Result<Self> {
        let store = host.store()?;
        if let Ok(workspace) = options.workspace.locate(host) {
            store.follow_rename(&workspace)?;
        }
        Ok(Self { store, host, options })
    }

    /// The runs in this workspace or else, as git would look, in the nearest directory above it.
    pub fn here(&self) -> Result<Vec<RunInfo>> {
        let (workspace, mut runs) = (self.options.workspace.locate(self.host)?, self.store.runs()?);
        let mut places = workspace.ancestors();
        let nearest = places.find(|place| runs.iter().any(|run| run.workspace == *place));
        runs.retain(|run| Some(&*run.workspace) == nearest);
        Ok(runs)
    }

    /// The ids of the runs that `selection` may mean, likeliest first, and its paths as typed.
    pub fn candidates<'s>(
        &self,
        Selection { words }: &'s Selection,
        purpose: Purpose,
    ) -> Result<(Vec<String>, &'s [PathBuf])> {
        let first = words.first().and_then(|word| word.to_str());
        match first.filter(|word| word.len() >= SHORTEST_ID).map(|word| self.store.resolve(word)) {
            None | Some(Err(Error::UnknownRun(_))) => {
                let runs = rank(self.here()?, purpose)?;
                Ok((runs.into_iter().map(|run| run.id).collect(), words))
            }
            Some(id) => Ok((vec![id?], &words[1..])),
        }
    }

    /// Calls `action` with the run that `selection` means, and its paths made absolute. With paths
    /// alone, that is the likeliest run that has them.
    pub fn with_run<T>(
        &self,
        selection: &Selection,
        purpose: Purpose,
        mut action: impl FnMut(&mut Run, Vec<PathBuf>) -> Result<T, Error>,
    ) -> Result<T> {
        let (ids, paths) = self.candidates(selection, purpose)?;
        let directory = std::env::current_dir().unwrap_or_default();
        let mut first_error = None;
        for id in ids {
            let mut run = self.store.run(&id)?;
            if purpose != Purpose::Diff && first_error.is_none() {
                self.confine_to(&run)?;
            }
            let paths = paths.iter().map(|path| run.locate(&directory, path)).collect();
            match action(&mut run, paths) {
                Err(error @ Error::NoSuchChange(_)) => first_error = first_error.or(Some(error)),
                Err(Error::WrongState { .. }) if first_error.is_some() => {}
                result => return Ok(result?),
            }
        }
        Err(first_error.context("no run was chosen")?.into())
    }

    /// What follows acts on a guest's bytes, so it may write only where that run could.
    fn confine_to(&self, run: &Run) -> Result<()> {
        let mut writable = [run.trees(), vec![self.host.state_dir.clone()]].concat();
        writable.retain(|path| path.exists());
        Ok(awf_sys::confine::restrict_files(&["/".into()], &writable)?)
    }
}

/// Keeps and orders those of a workspace's runs, given newest first, that suit `purpose`.
fn rank(mut runs: Vec<RunInfo>, purpose: Purpose) -> Result<Vec<RunInfo>> {
    let has_changes = |run: &RunInfo| run.has_changes || run.status == Status::Recoverable;
    let lack = match purpose {
        Purpose::Diff => {
            runs.retain(has_changes);
            "has changes"
        }
        Purpose::Apply => {
            runs.retain(has_changes);
            let urgency = |run: &RunInfo| match run.status {
                Status::Interrupted => 2,
                Status::Review
                | Status::Conflict
                | Status::PartlyApplied
                | Status::Recoverable
                | Status::Undone => 1,
                _ => 0,
            };
            runs.sort_by_key(|run| Reverse((urgency(run), run.changed)));
            "has changes"
        }
        Purpose::Undo => {
            let is_applied = |run: &RunInfo| {
                matches!(run.status, Status::Applied | Status::PartlyApplied | Status::Interrupted)
            };
            runs.retain(|run| is_applied(run) || run.is_live && run.status != Status::Abandoned);
            runs.sort_by_key(|run| Reverse((run.status == Status::Interrupted, run.changed)));
            if let Some(live) = runs.first().filter(|run| run.is_live) {
                anyhow::bail!(
                    "the latest run, {}, wrote straight to the workspace in live mode, so it cannot be undone; name an earlier run to undo that",
                    live.id
                );
            }
            runs.truncate(runs.iter().take_while(|run| !run.is_live).count());
            "has applied changes"
        }
        Purpose::Recover => {
            runs.retain(|run| run.status == Status::Recoverable);
            "has work to recover"
        }
    };
    ensure!(!runs.is_empty(), "no run in this workspace {lack}; `awf runs --all` lists every run");
    Ok(runs)
}
