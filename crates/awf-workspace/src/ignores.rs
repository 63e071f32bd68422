//! Which paths git ignores: those that a rule matches and that the index does not have.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::git::{self, Index, Layout};
use crate::patterns::Patterns;
use crate::record::Setup;
use crate::trees::read_anywhere;

/// The largest ignore file that is read.
const MAX_IGNORE_BYTES: u64 = 4 << 20;

type Reader<'a> = Box<dyn Fn(&Path, u64) -> Option<Vec<u8>> + Sync + 'a>;

/// It reads a directory's rules when a path in there is first asked about.
pub(crate) struct Ignores<'a> {
    /// The highest directory whose rules count.
    top: PathBuf,
    setup: &'a Setup,
    read: Reader<'a>,
    levels: Mutex<HashMap<PathBuf, Arc<Level>>>,
}

/// The rules for the entries of one directory.
struct Level {
    /// Those that have the last word come first.
    patterns: Vec<Patterns>,
    /// `None` at the root of a work tree.
    parent: Option<Arc<Level>>,
    /// A rule matches the directory or one above it.
    is_excluded: bool,
    repository: Option<Arc<Repository>>,
}

struct Repository {
    layout: Layout,
    index: OnceLock<Option<Index>>,
}

impl<'a> Ignores<'a> {
    pub fn on_host(workspace: &Path, setup: &'a Setup) -> Self {
        Self::new(workspace, setup, read_anywhere)
    }

    /// `read` gives a file of at most some size.
    pub fn new(
        workspace: &Path,
        setup: &'a Setup,
        read: impl Fn(&Path, u64) -> Option<Vec<u8>> + Sync + 'a,
    ) -> Self {
        let top = setup.repository.as_ref().map_or(workspace, |(_, root)| root).to_owned();
        let mut ignores = Self { top, setup, read: Box::new(read), levels: Mutex::default() };
        // To a repository that ignores the whole workspace, nothing in it would matter.
        if ignores.top != workspace && ignores.ignores(workspace, true) {
            ignores.top = workspace.to_owned();
            ignores.levels = Mutex::default();
        }
        ignores
    }

    /// A directory that ignores all its entries, as a virtual environment does, counts too.
    pub fn ignores(&self, path: &Path, is_directory: bool) -> bool {
        let Some(level) = self.level_of(path) else { return false };
        let ignores_all = || {
            let inner = self.level(path);
            let names = [".gitignore", "any name"];
            inner.parent.is_some()
                && names.iter().all(|name| inner.excludes(&path.join(name), false))
        };
        let is_matched = level.excludes(path, is_directory) || is_directory && ignores_all();
        is_matched && !self.is_tracked(path) && !self.is_gits_own(path)
    }

    /// Whether the index has the path, or anything below it.
    pub fn is_tracked(&self, path: &Path) -> bool {
        let Some(level) = self.level_of(path) else { return false };
        let Some(Repository { layout, index }) = level.repository.as_deref() else { return false };
        let read = |file: &Path| (self.read)(file, git::MAX_FILE_BYTES);
        let index = index.get_or_init(|| git::read_index(layout, read));
        let inner = path.strip_prefix(&layout.work_tree).unwrap_or(path);
        index.as_ref().is_some_and(|index| index.has_at_or_below(inner))
    }

    /// No rule speaks of a `.git`, though one may of the directory that holds it.
    fn is_gits_own(&self, path: &Path) -> bool {
        let inner = path.ancestors().take_while(|path| *path != self.top);
        let holder = inner.filter(|path| path.ends_with(".git")).last().and_then(Path::parent);
        holder.is_some_and(|holder| !self.ignores(holder, true))
    }

    fn level_of(&self, path: &Path) -> Option<Arc<Level>> {
        path.parent()
            .filter(|parent| parent.starts_with(&self.top))
            .map(|parent| self.level(parent))
    }

    fn level(&self, directory: &Path) -> Arc<Level> {
        let levels = || self.levels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(level) = levels().get(directory) {
            return level.clone();
        }
        let level = Arc::new(self.load(directory));
        levels().insert(directory.to_owned(), level.clone());
        level
    }

    fn load(&self, directory: &Path) -> Level {
        let read = |file: &Path| {
            Some(Patterns::from_file(directory, &(self.read)(file, MAX_IGNORE_BYTES)?))
        };
        let parent = self.level_of(directory);
        let is_excluded = parent.as_ref().is_some_and(|parent| parent.excludes(directory, true));
        // A repository in an ignored directory is ignored with all that it has.
        let is_ignored = is_excluded && !self.is_tracked(directory);
        let mut patterns = Vec::new();
        if !is_ignored {
            patterns.extend(read(&directory.join(".gitignore")));
            if let Some(layout) = Layout::at(directory) {
                patterns.extend(read(&layout.common.join("info/exclude")));
                patterns
                    .extend(git::excludes_file(&layout, self.setup).and_then(|file| read(&file)));
                let repository = Some(Arc::new(Repository { layout, index: OnceLock::new() }));
                return Level { patterns, parent: None, is_excluded: false, repository };
            }
        }
        let repository = parent.as_ref().and_then(|parent| parent.repository.clone());
        Level { patterns, parent, is_excluded, repository }
    }
}

impl Level {
    fn excludes(&self, path: &Path, is_directory: bool) -> bool {
        let levels = std::iter::successors(Some(self), |level| level.parent.as_deref());
        let mut patterns = levels.flat_map(|level| &level.patterns);
        self.is_excluded
            || patterns.find_map(|patterns| patterns.verdict(path, is_directory)) == Some(true)
    }
}
