//! The directory of run records.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use awf_changes::Time;

use crate::apply::ApplyOptions;
use crate::error::{During, Error, Result};
use crate::listing::RunInfo;
use crate::lock::Lock;
use crate::path::HostPath;
use crate::receive::Limits;
use crate::record::{Part, Phase, Record, Summary, remove_any};
use crate::run::Run;
use crate::transaction::Transaction;
use crate::view;

/// Long enough for a listing, or a dying run's keeper, to let go of a record.
const PATIENCE: Duration = Duration::from_secs(2);

/// What a run is about to do.
#[derive(Clone, Debug, Default)]
pub struct Begin {
    /// Becomes a file name.
    pub run_id: String,
    /// Canonical.
    pub workspace: PathBuf,
    pub command: Vec<OsString>,
    pub runtime: String,
    /// Patterns, as in `.gitignore`, of workspace paths that the guest must not see.
    pub hide: Vec<String>,
    /// Further paths to hide, literal and relative to the workspace.
    pub hide_paths: Vec<PathBuf>,
    /// The roots of the host view. A new symlink may point into them.
    pub visible: Vec<PathBuf>,
    /// What the host view masks below those roots. A new symlink may not point there.
    pub masked: Vec<PathBuf>,
    /// The caller's home. A repository there or above is never shared with the guest.
    pub home: Option<PathBuf>,
    /// The caller's `$XDG_CONFIG_HOME`, where git finds global settings.
    pub xdg_config_home: Option<PathBuf>,
    pub limits: Limits,
}

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the store, and creates it for this user alone if need be.
    pub fn open(state_dir: &Path) -> Result<Self> {
        for part in ["runs", "applying", "locks", "searches"] {
            let path = state_dir.join(part);
            DirBuilder::new().recursive(true).mode(0o700).create(&path).during("create", &path)?;
        }
        if fs::metadata(state_dir).during("look at", state_dir)?.mode() & 0o077 != 0 {
            let private = Permissions::from_mode(0o700);
            fs::set_permissions(state_dir, private).during("restrict access to", state_dir)?;
        }
        Ok(Self { root: state_dir.to_owned() })
    }

    /// Makes the run's record. It leaves no thread running. An interrupted apply or undo in the
    /// workspace is finished first.
    pub fn begin(&self, begin: Begin) -> Result<Transaction> {
        let notes = self.finish_interrupted(&begin.workspace)?;
        let started = Time::now();
        let (trees, mut setup) = view::survey(&begin, &self.searches())?;
        setup.notes.extend(notes);
        let directory = self.directory(&begin.run_id)?;
        DirBuilder::new().mode(0o700).create(&directory).during("create", &directory)?;
        let lock = self.lock(&begin.run_id)?;
        let summary = Summary {
            started,
            trees: trees.into_iter().map(HostPath).collect(),
            command: begin.command.iter().map(|word| word.to_string_lossy().into()).collect(),
            runtime: begin.runtime,
            exit_code: None,
            phase: Phase::Started,
            journals: 0..0,
            applied: Default::default(),
            unapplied: 0,
            kept_bytes: 0,
        };
        let record = Record { id: begin.run_id, directory, summary };
        record.save(Part::Setup, &setup)?;
        record.save(Part::Summary, &record.summary)?;
        Ok(Transaction::new(Run::new(self.clone(), record, setup, lock), begin.limits))
    }

    /// Reopens a run whose changes were never received, so that its scratch data can be exported.
    pub fn recover(&self, run_id: &str) -> Result<Transaction> {
        let run = self.run(run_id)?;
        if run.record.has(Part::Changes) || !run.record.has(Part::Scratch) {
            return Err(run.record.wrong_state("has nothing to recover"));
        }
        Ok(Transaction::new(run, Limits::default()))
    }

    /// Opens a past run for this process alone.
    pub fn run(&self, run_id: &str) -> Result<Run> {
        let lock = self.lock(run_id)?;
        let record = Record::read(self.directory(run_id)?)?;
        let setup = record.load(Part::Setup)?;
        Ok(Run::new(self.clone(), record, setup, lock))
    }

    /// Every run that this version can read, newest first.
    pub fn runs(&self) -> Result<Vec<RunInfo>> {
        let records = self.ids()?.into_iter().map(|id| Record::read(self.directory(&id)?));
        let mut runs: Vec<_> = records.flatten().map(|record| RunInfo::of(&record, None)).collect();
        runs.sort_by(|one, other| (other.started, &other.id).cmp(&(one.started, &one.id)));
        Ok(runs)
    }

    /// The full id of the one run whose id is, or starts with, `prefix`.
    pub fn resolve(&self, prefix: &str) -> Result<String> {
        let mut ids = self.ids()?;
        ids.retain(|id| !prefix.is_empty() && id.starts_with(prefix));
        match ids.as_slice() {
            _ if ids.iter().any(|id| id == prefix) => Ok(prefix.to_owned()),
            [id] => Ok(id.clone()),
            [] => Err(Error::UnknownRun(prefix.to_owned())),
            _ => Err(Error::AmbiguousRun(prefix.to_owned())),
        }
    }

    /// Deletes a run's record with all the work in it.
    pub fn remove(&self, run_id: &str) -> Result<()> {
        let _lock = self.lock(run_id)?;
        let directory = self.directory(run_id)?;
        if let Ok(record) = Record::read(directory.clone())
            && record.is_interrupted()
            && record.workspace().exists()
        {
            return Err(
                record.wrong_state("is partly applied; run `awf apply` or `awf undo` first")
            );
        }
        remove_any(&directory)?;
        remove_any(&self.marker(run_id))
    }

    pub(crate) fn ids(&self) -> Result<Vec<String>> {
        names(&self.root.join("runs"))
    }

    pub(crate) fn directory(&self, run_id: &str) -> Result<PathBuf> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.');
        if run_id.is_empty() || run_id.starts_with('.') || !run_id.bytes().all(plain) {
            return Err(Error::UnknownRun(run_id.to_owned()));
        }
        Ok(self.root.join("runs").join(run_id))
    }

    fn lock(&self, run_id: &str) -> Result<Lock> {
        let directory = self.directory(run_id)?;
        if !directory.exists() {
            return Err(Error::UnknownRun(run_id.to_owned()));
        }
        Lock::try_take(&directory, PATIENCE)?.ok_or_else(|| Error::Busy(run_id.to_owned()))
    }

    pub(crate) fn searches(&self) -> PathBuf {
        self.root.join("searches")
    }

    /// Exists while the run writes to its workspace, so that `begin` need not read every record.
    pub(crate) fn marker(&self, run_id: &str) -> PathBuf {
        self.root.join("applying").join(run_id)
    }

    /// Keeps two runs from applying to one workspace at once. Workspaces share a few lock files.
    pub(crate) fn lock_workspace(&self, workspace: &Path) -> Result<Lock> {
        let inode = fs::metadata(workspace).during("open", workspace)?.ino();
        Lock::take(&self.root.join("locks").join((inode % 61).to_string()))
    }

    fn finish_interrupted(&self, workspace: &Path) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for id in names(&self.root.join("applying"))? {
            let record = self.directory(&id).and_then(Record::read);
            if !record.is_ok_and(|record| record.workspace() == workspace) {
                continue;
            }
            // If that run is still applying, this waits for it.
            drop(self.lock_workspace(workspace)?);
            if !self.marker(&id).exists() {
                continue;
            }
            match self.run(&id) {
                Err(Error::Busy(_)) => {}
                run => notes.extend(run?.resume(&ApplyOptions::default())?),
            }
        }
        Ok(notes)
    }
}

fn names(directory: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(directory).during("list", directory)?;
    Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}
