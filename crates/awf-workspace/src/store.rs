//! The directory of run records.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::apply::ApplyOptions;
use crate::disk::{free_bytes, names, remove_any};
use crate::error::{During, Error, Result};
use crate::listing::RunInfo;
use crate::lock::Lock;
use crate::receive::Limits;
use crate::record::{Part, Record, Setup, Summary};
use crate::run::Run;
use crate::snapshot::Medium;
use crate::transaction::Transaction;
use crate::{renames, view};

/// Held back for the day on which a guest fills the disk, so that its work can still be recorded.
const RESERVE_BYTES: u64 = 512 << 10;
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
    /// Patterns of dependencies that come back like any other ignored path.
    pub bring_back: Vec<String>,
    /// Runs that share a scope get each other's dependencies.
    pub scope: Scope,
    pub medium: Medium,
    /// Further directories to hide, literal and relative to the workspace.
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

#[derive(Clone, Debug, Default)]
pub enum Scope {
    #[default]
    Workspace,
    /// The workspace's runs in the CI job with this name.
    Job(String),
    /// This run alone.
    Run,
}

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the store, and creates it for this user alone if need be.
    pub fn open(state_dir: &Path) -> Result<Self> {
        for part in ["runs", "applying", "locks"] {
            let path = state_dir.join(part);
            DirBuilder::new().recursive(true).mode(0o700).create(&path).during("create", &path)?;
        }
        if fs::metadata(state_dir).during("look at", state_dir)?.mode() & 0o077 != 0 {
            let private = Permissions::from_mode(0o700);
            fs::set_permissions(state_dir, private).during("restrict access to", state_dir)?;
        }
        Ok(Self { root: state_dir.canonicalize().during("look at", state_dir)? })
    }

    /// Makes the run's record and its snapshot. It leaves no thread running. An interrupted apply or
    /// undo in the workspace is finished first.
    pub fn begin(&self, begin: Begin) -> Result<Transaction> {
        self.manage_room();
        let notes = self.finish_interrupted(&begin.workspace)?;
        let (trees, hiding, mut setup) = view::survey(&begin)?;
        setup.notes.extend(notes);
        let command = begin.command.iter().map(|word| word.to_string_lossy().into()).collect();
        let is_live = matches!(begin.medium, Medium::Live);
        let summary = Summary { is_live, ..Summary::new(trees, command, begin.runtime.clone()) };
        let mut run = self.create(&begin.run_id, summary, setup)?;
        let prepared = view::prepare(&mut run, &begin, &hiding)
            .and_then(|()| run.record.save(Part::Setup, &run.setup));
        if let Err(error) = prepared {
            remove_any(&run.record.directory)?;
            return Err(error);
        }
        Transaction::new(run, begin.limits)
    }

    /// Makes a record with only its summary.
    pub(crate) fn create(&self, run_id: &str, summary: Summary, setup: Setup) -> Result<Run> {
        let directory = self.directory(run_id)?;
        DirBuilder::new().mode(0o700).create(&directory).during("create", &directory)?;
        let lock = self.lock(run_id)?;
        let record = Record { id: run_id.to_owned(), directory, summary };
        record
            .save(Part::Summary, &record.summary)
            .inspect_err(|_| drop(remove_any(&record.directory)))?;
        Ok(Run::new(self.clone(), record, setup, lock))
    }

    /// On a disk that is nearly full, gives up the reserve and the caches. Otherwise it sees to it
    /// that there is a reserve. Whatever fails here only leaves less room.
    pub(crate) fn manage_room(&self) {
        let reserve = self.root.join("reserve");
        let free = free_bytes(&self.root);
        if free < RESERVE_BYTES {
            let _ = fs::remove_file(&reserve);
            let _ = self.prune_snapshots(true);
        } else if free > 8 * RESERVE_BYTES
            && let Ok(file) = fs::File::create_new(&reserve)
        {
            let _ =
                rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES);
        }
    }

    /// Reopens a run whose changes were never received, so that its scratch data can be exported.
    pub fn recover(&self, run_id: &str) -> Result<Transaction> {
        let run = self.run(run_id)?;
        if run.record.has(Part::Changes) || !run.record.has(Part::Scratch) {
            return Err(run.record.wrong_state("has nothing to recover"));
        }
        Transaction::new(run, Limits::default())
    }

    /// Opens a past run for this process alone.
    pub fn run(&self, run_id: &str) -> Result<Run> {
        let lock = self.lock(run_id)?;
        self.manage_room();
        let mut record = Record::read(self.directory(run_id)?)?;
        renames::follow_nearby(&mut record)?;
        let setup = record.load(Part::Setup)?;
        Ok(Run::new(self.clone(), record, setup, lock))
    }

    /// Every run that this version can read, newest first.
    pub fn runs(&self) -> Result<Vec<RunInfo>> {
        let mut runs: Vec<_> = self.records()?.map(|record| RunInfo::of(&record, None)).collect();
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

    fn ids(&self) -> Result<Vec<String>> {
        let directory = self.root.join("runs");
        fs::read_dir(&directory).during("list", &directory)?;
        Ok(names(&directory))
    }

    pub(crate) fn records(&self) -> Result<impl Iterator<Item = Record>> {
        Ok(self.ids()?.into_iter().flat_map(|id| Record::read(self.directory(&id)?)))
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

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    pub(crate) fn dependencies(&self) -> PathBuf {
        self.root.join("dependencies")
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
        for id in names(&self.root.join("applying")) {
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
