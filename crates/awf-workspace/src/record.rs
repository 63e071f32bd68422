//! A run's directory in the store: its parts and their format.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use awf_changes::Time;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::remove_any;
use crate::error::{During, Error, Result};
use crate::lock::Lock;
use crate::outcome::Counts;
use crate::path::{HostPath, PathMap};
use crate::trees::Trees;

/// Opens every encoded part. Raise the number whenever a stored type changes.
const FORMAT: &[u8] = b"awf-run 2\n";
/// Format 2 only added variants at the ends of enums, and fields at the ends of whole parts. An
/// empty field is encoded as zeros, so a part in format 1 reads as one that some zeros follow.
const FORMAT_1: &[u8] = b"awf-run 1\n";
const PADDING: [u8; 16] = [0; 16];

#[derive(Clone, Copy)]
pub(crate) enum Part {
    /// The [`Summary`].
    Summary,
    /// The [`Setup`].
    Setup,
    /// In format 1, how the trees stood at launch.
    Walk,
    /// Where the run's snapshot is, for as long as it needs that.
    Snapshot,
    /// The layers of the snapshot that serve this run alone.
    Layers,
    /// The share of the snapshot that the changes concern.
    Base,
    /// The validated change set.
    Changes,
    /// The bytes of the changed files.
    Pack,
    /// The steps of the run's nth apply.
    Journal(u32),
    /// The files that applying replaced or removed, and the bases of merges.
    Kept,
    /// The changed files that are not in the pack.
    Moved,
    /// Links to the objects that git had at launch, which the host may prune.
    Objects,
    /// A mark among the runtime's upper layers or disks, once those may hold work.
    Scratch,
}

/// What a listing needs to know about a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub started: Time,
    /// The workspace, then any git directory outside it.
    pub trees: Vec<HostPath>,
    pub command: Vec<String>,
    pub runtime: String,
    pub exit_code: Option<i32>,
    pub phase: Phase,
    /// The journals whose steps are in the workspace. If the next one exists, it was interrupted.
    pub journals: Range<u32>,
    pub applied: Counts,
    /// How many changes wait for `awf apply`.
    pub unapplied: u64,
    /// The room that [`Part::Kept`] and [`Part::Moved`] take.
    pub kept_bytes: u64,
    /// The workspace's inode and time of birth, by which it is known after a rename.
    pub identity: Option<(u64, Time)>,
    /// The guest wrote straight to the workspace.
    pub is_live: bool,
    /// When the run's changes were last stored, applied or undone.
    pub changed: Option<Time>,
}

impl Summary {
    /// That of a run which starts now.
    pub fn new(trees: Vec<HostPath>, command: Vec<String>, runtime: String) -> Self {
        Self {
            started: Time::now(),
            identity: crate::renames::identity(&trees[0]),
            trees,
            command,
            runtime,
            exit_code: None,
            phase: Phase::Started,
            journals: 0..0,
            applied: Counts::default(),
            unapplied: 0,
            kept_bytes: 0,
            is_live: false,
            changed: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Started,
    Abandoned,
    Unchanged,
    Discarded,
    Review,
    Conflict,
    Applied,
    Undoing,
    Undone,
}

/// How the guest's view differed from the host's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Setup {
    /// Files that the guest saw with other contents.
    pub overrides: Vec<(HostPath, serde_bytes::ByteBuf)>,
    pub hidden: BTreeSet<HostPath>,
    /// The roots of the host view, and what is masked in them.
    pub visible: Vec<HostPath>,
    pub masked: Vec<HostPath>,
    /// The workspace's own git directory, and the root of its work tree.
    pub repository: Option<(HostPath, HostPath)>,
    /// The git directories that had no `commondir` at launch.
    pub standalone: Vec<HostPath>,
    /// The root of the work tree of each index in which the guest may have seen `skip-worktree`
    /// marks of ours.
    pub marked_indexes: PathMap<HostPath>,
    /// What `~` means in git's settings.
    pub home: Option<HostPath>,
    /// What the caller's global git settings make git run or read as settings.
    pub run_globally: Vec<HostPath>,
    pub notes: Vec<String>,
    /// The ignore file that git reads unless a repository names another.
    pub global_excludes: Option<HostPath>,
    /// The patterns of `--bring-back`.
    pub bring_back: Vec<String>,
    /// The name under which the store keeps this workspace's dependencies, if it does.
    pub dependency_store: Option<String>,
    /// The version of each of those that the guest got in place of the host's.
    pub grafts: PathMap<u64>,
}

impl Setup {
    pub fn hides(&self, path: &Path) -> bool {
        !self.hidden.is_empty() && path.ancestors().any(|path| self.hidden.contains(path))
    }

    pub fn override_of(&self, path: &Path) -> Option<&[u8]> {
        let found = self.overrides.iter().find(|(overridden, _)| **overridden == *path);
        found.map(|(_, bytes)| bytes.as_slice())
    }
}

pub(crate) struct Record {
    pub id: String,
    pub directory: PathBuf,
    pub summary: Summary,
}

impl Record {
    pub fn read(directory: PathBuf) -> Result<Self> {
        let id = directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let summary = decode(&directory.join(Part::Summary.name()))?;
        Ok(Self { id, directory, summary })
    }

    pub fn path(&self, part: Part) -> PathBuf {
        self.directory.join(part.name())
    }

    pub fn has(&self, part: Part) -> bool {
        self.path(part).symlink_metadata().is_ok()
    }

    pub fn workspace(&self) -> &Path {
        &self.summary.trees[0]
    }

    pub fn trees(&self) -> Result<Trees> {
        Trees::open(self.summary.trees.iter().map(|path| &**path))
    }

    /// Whether some process has the record open.
    pub fn is_locked(&self) -> bool {
        matches!(Lock::try_take(&self.directory, Duration::ZERO), Ok(None))
    }

    /// Whether an apply or an undo stopped half way.
    pub fn is_interrupted(&self) -> bool {
        self.summary.phase == Phase::Undoing || self.has(Part::Journal(self.summary.journals.end))
    }

    pub fn load<T: DeserializeOwned>(&self, part: Part) -> Result<T> {
        decode(&self.path(part))
    }

    /// Replaces a part in one step, without waiting for the disk.
    pub fn save(&self, part: Part, value: &impl Serialize) -> Result<()> {
        self.write(part, value, false)
    }

    /// Replaces a part in one step that survives a power cut.
    pub fn commit(&self, part: Part, value: &impl Serialize) -> Result<()> {
        self.write(part, value, true)
    }

    fn write(&self, part: Part, value: &impl Serialize, durable: bool) -> Result<()> {
        let (path, draft) = (self.path(part), self.directory.join("draft"));
        let write = || -> io::Result<()> {
            let bytes = postcard::to_extend(value, FORMAT.to_vec()).map_err(io::Error::other)?;
            let mut file = File::create(&draft)?;
            file.write_all(&bytes)?;
            if durable {
                file.sync_data()?;
            }
            fs::rename(&draft, &path)?;
            if durable {
                File::open(&self.directory)?.sync_all()?;
            }
            Ok(())
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft))).during("write", &path)
    }

    pub fn remove(&self, part: Part) -> Result<()> {
        remove_any(&self.path(part))
    }

    pub fn wrong_state(&self, why: &'static str) -> Error {
        Error::WrongState { id: self.id.clone(), why }
    }
}

impl Part {
    fn name(self) -> String {
        match self {
            Self::Summary => "summary",
            Self::Setup => "setup",
            Self::Walk => "walk",
            Self::Base => "base",
            Self::Changes => "changes",
            Self::Pack => "pack",
            Self::Kept => "kept",
            Self::Snapshot => "snapshot",
            Self::Layers => "layers",
            Self::Moved => "moved",
            Self::Objects => "objects",
            Self::Scratch => "scratch/in-use",
            Self::Journal(number) => return format!("journal-{number}"),
        }
        .to_owned()
    }
}

fn decode<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = fs::read(path).during("read", path)?;
    let format = if bytes.starts_with(FORMAT_1) { FORMAT_1 } else { FORMAT };
    if format == FORMAT_1 {
        bytes.extend(PADDING);
    }
    let value = bytes.strip_prefix(format).and_then(|body| postcard::from_bytes(body).ok());
    value.ok_or_else(|| Error::Damaged(path.to_owned()))
}
