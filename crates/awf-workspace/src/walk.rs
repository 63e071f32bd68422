//! The background walk that records how the trees stood at launch.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use awf_changes::{MAX_DEPTH, Time, names_in};
use rustix::fs::{self, AtFlags, OFlags};
use serde::{Deserialize, Serialize};

use crate::error::{During, Result};
use crate::git;
use crate::node::{Kind, Stamp};
use crate::path::HostPath;
use crate::patterns::{Ignores, MAX_IGNORE_BYTES};
use crate::record::{Part, Record, Setup};
use crate::text::is_text;
use crate::trees::Trees;

/// Copies of the most recently changed text files are the merge bases that git does not have.
const COPIED_FILES: usize = 256;
const MAX_COPIED_FILE_BYTES: u64 = 256 * 1024;
const MAX_COPIED_BYTES: usize = 8 << 20;

/// After this much work, counted in entries and pages copied, the walk stands back for a moment.
/// A small tree is done by then, and a large one does not compete with the launch for the CPU.
const HEAD_START: u64 = 200;
const PAUSE: Duration = Duration::from_millis(50);

/// One frame of the walk's file. Each is a four-byte length, then this, then any contents.
#[derive(Serialize, Deserialize)]
pub(crate) enum Sighting {
    /// `fresh` entries changed between the launch and the walk.
    Entry {
        path: HostPath,
        stamp: Stamp,
        fresh: bool,
    },
    /// The contents of an earlier entry, which has not changed since the launch.
    Copy {
        path: HostPath,
        length: u64,
    },
    GitDirectory(HostPath),
    End,
}

/// What a finished walk learned about each tree, for making its image.
#[derive(Clone, Default)]
pub(crate) struct Census {
    /// The bytes in or below each entry of the root.
    pub sizes: Vec<(PathBuf, u64)>,
    pub unreadable: Vec<PathBuf>,
}

/// A walk in progress. Dropping it stops the walk without waiting.
pub(crate) struct Walk {
    thread: Option<JoinHandle<io::Result<Vec<Census>>>>,
    stop: Arc<AtomicBool>,
    path: PathBuf,
}

impl Walk {
    pub fn start(record: &Record, setup: Arc<Setup>) -> Result<Self> {
        let path = record.path(Part::Walk);
        let stop = Arc::new(AtomicBool::new(false));
        let walker = Walker {
            trees: record.trees()?,
            out: BufWriter::new(File::create(&path).during("create", &path)?),
            launch: record.summary.started,
            setup,
            stop: stop.clone(),
            effort: 0,
            ignores: Ignores::default(),
            newest: BinaryHeap::new(),
            census: Census::default(),
        };
        let thread = thread::Builder::new().name("walk".into()).spawn(|| walker.run());
        let thread = Some(thread.during("start a thread to write", &path)?);
        Ok(Self { thread, stop, path })
    }

    pub fn wait(mut self) -> Result<Vec<Census>> {
        match self.thread.take().inspect(|thread| thread.thread().unpark()).map(JoinHandle::join) {
            Some(Ok(result)) => result,
            _ => Err(io::Error::other("the walk of the workspace crashed")),
        }
        .during("write", &self.path)
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

struct Walker {
    trees: Trees,
    out: BufWriter<File>,
    launch: Time,
    setup: Arc<Setup>,
    stop: Arc<AtomicBool>,
    effort: u64,
    ignores: Ignores,
    newest: BinaryHeap<Reverse<(Time, PathBuf)>>,
    census: Census,
}

impl Walker {
    fn run(mut self) -> io::Result<Vec<Census>> {
        let roots: Vec<_> = self.trees.roots().map(Path::to_owned).collect();
        let mut censuses = Vec::new();
        // Git directories go first: an editor may rewrite the index at any moment.
        for root in roots.iter().rev() {
            self.directory(root, None, 0)?;
            censuses.insert(0, std::mem::take(&mut self.census));
        }
        let mut room = MAX_COPIED_BYTES;
        for Reverse((ctime, path)) in std::mem::take(&mut self.newest).into_sorted_vec() {
            self.pace(1)?;
            if let Some(bytes) = self.trees.read(&path, MAX_COPIED_FILE_BYTES.min(room as u64))
                && is_text(&bytes)
            {
                room -= bytes.len();
                self.copy(&path, &bytes, ctime)?;
            }
        }
        self.write(&Sighting::End)?;
        self.out.flush()?;
        Ok(censuses)
    }

    /// Records everything below `path`, and returns the size of it.
    fn directory(&mut self, path: &Path, git_root: Option<&Path>, depth: usize) -> io::Result<u64> {
        let opened = self.trees.open_at(path, OFlags::RDONLY | OFlags::DIRECTORY);
        let listed = opened.map_err(io::Error::from).and_then(|fd| Ok((names_in(&fd)?, fd)));
        let Ok((mut names, directory)) = listed else {
            self.census.unreadable.push(path.to_owned());
            return Ok(0);
        };
        let has =
            |wanted: &str| names.binary_search_by(|name| (**name).cmp(wanted.as_ref())).is_ok();
        let git_root = if git::is_git_directory(has) {
            self.write(&Sighting::GitDirectory(path.into()))?;
            Some(path)
        } else {
            git_root
        };
        if has(".gitignore") || has(".git") {
            self.ignores.enter(path, |file| self.trees.read(file, MAX_IGNORE_BYTES));
        }
        names.sort_by_key(|name| (name != ".git", git_root.is_some() && name == "objects"));
        let mut total = 0;
        for name in names {
            self.pace(1)?;
            let Ok(stat) = fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW) else {
                continue;
            };
            let (path, stamp) = (path.join(&name), Stamp::from(&stat));
            // A ctime in the future tells of a wrong clock, not of an edit.
            let fresh = stamp.ctime > self.launch && stamp.ctime.seconds <= Time::now().seconds + 1;
            self.write(&Sighting::Entry { path: HostPath(path.clone()), stamp, fresh })?;
            let size = match stamp.kind {
                _ if self.setup.hidden.contains(path.as_path()) => 0,
                Kind::Directory if depth < MAX_DEPTH => {
                    self.ignores.ignores(&path, true);
                    self.directory(&path, git_root, depth + 1)?
                }
                Kind::File => {
                    if !fresh {
                        self.consider_copying(&path, &stamp, git_root)?;
                    }
                    stamp.size
                }
                _ => 0,
            };
            let doubtful = stamp.kind == Kind::File && stamp.attributes.mode & 0o444 != 0o444;
            if doubtful
                && fs::accessat(&directory, &name, fs::Access::READ_OK, AtFlags::EACCESS).is_err()
            {
                self.census.unreadable.push(path);
            }
            if depth == 0 {
                self.census.sizes.push((name.into(), size));
            }
            total = size.saturating_add(total);
        }
        Ok(total)
    }

    fn consider_copying(
        &mut self,
        path: &Path,
        stamp: &Stamp,
        git_root: Option<&Path>,
    ) -> io::Result<()> {
        if let Some(inner) = git_root.and_then(|root| path.strip_prefix(root).ok()) {
            let file = git::File::at(inner);
            // Settings with credentials need no second home: the guest's version is their base.
            let is_shielded = file == git::File::Config && self.setup.override_of(path).is_some();
            if file.is_compared_by_value() && !is_shielded {
                self.pace(stamp.size / 4096)?;
                if let Some(bytes) = self.trees.read(path, git::MAX_FILE_BYTES) {
                    self.copy(path, &bytes, stamp.ctime)?;
                }
            }
            return Ok(());
        }
        let full = self.newest.len() == COPIED_FILES;
        let too_old =
            full && self.newest.peek().is_some_and(|Reverse(oldest)| oldest.0 >= stamp.ctime);
        if !too_old && stamp.size <= MAX_COPIED_FILE_BYTES && !self.ignores.ignores(path, false) {
            if full {
                self.newest.pop();
            }
            self.newest.push(Reverse((stamp.ctime, path.to_owned())));
        }
        Ok(())
    }

    /// Stores the file's contents, if it still has the ctime that the walk saw.
    fn copy(&mut self, path: &Path, bytes: &[u8], ctime: Time) -> io::Result<()> {
        if matches!(self.trees.stamp(path), Ok(Some(stamp)) if stamp.ctime == ctime) {
            self.write(&Sighting::Copy { path: path.into(), length: bytes.len() as u64 })?;
            self.out.write_all(bytes)?;
        }
        Ok(())
    }

    fn write(&mut self, sighting: &Sighting) -> io::Result<()> {
        let frame = postcard::to_stdvec(sighting).map_err(io::Error::other)?;
        let length = u32::try_from(frame.len()).map_err(io::Error::other)?;
        self.out.write_all(&length.to_le_bytes())?;
        self.out.write_all(&frame)
    }

    /// Fails if the walk is no longer wanted.
    fn pace(&mut self, effort: u64) -> io::Result<()> {
        if (self.effort..self.effort.saturating_add(effort)).contains(&HEAD_START) {
            thread::park_timeout(PAUSE);
        }
        self.effort = self.effort.saturating_add(effort);
        match self.stop.load(Ordering::Relaxed) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    }
}
