//! What the guest sees: which trees, and what is hidden or replaced in them.

use std::collections::VecDeque;
use std::fs;
use std::path::{Component, Path, PathBuf};

use awf_changes::MAX_DEPTH;

use crate::error::{During, Result};
use crate::git;
use crate::path::{HostPath, normalize};
use crate::patterns::Patterns;
use crate::record::Setup;
use crate::store::Begin;

/// How many directory entries the search for nested repositories reads, nearest the root first,
/// unless it is told to cover the whole tree. This keeps the launch time flat.
const QUICK_SEARCH_ENTRIES: usize = 512;

/// A directory that the guest sees at its host path and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree {
    pub path: PathBuf,
    /// Files that the guest sees with other contents, by relative path.
    pub overrides: Vec<(PathBuf, Vec<u8>)>,
    /// Relative paths that the guest does not see. None lies below another.
    pub hidden: Vec<PathBuf>,
}

/// The roots of a run's trees, and how the guest's view of them differs from the host's.
pub(crate) fn survey(begin: &Begin) -> Result<(Vec<PathBuf>, Setup)> {
    let workspace = &begin.workspace;
    let host_paths = |paths: &[PathBuf]| paths.iter().cloned().map(HostPath).collect();
    let mut setup = Setup {
        visible: host_paths(&begin.visible),
        masked: host_paths(&begin.masked),
        ..Setup::default()
    };
    let literal = begin.hide_paths.iter().map(|path| normalize(&workspace.join(path)));
    setup.hidden.extend(
        literal.filter(|path| path.starts_with(workspace) && path != workspace).map(HostPath),
    );

    let patterns = Patterns::from_flags(workspace, &begin.hide)?;
    let whole = begin.search_whole_tree || !begin.hide.is_empty();
    let mut git_directories = search(workspace, whole, Some(&patterns), &mut setup)?;

    let mut roots = vec![workspace.clone()];
    if !setup.hides(&workspace.join(".git"))
        && let Some(repository) =
            git::Layout::discover(workspace, begin.home.as_deref(), &mut setup.notes)
    {
        if !repository.common.starts_with(workspace) {
            roots.push(repository.common.clone());
        }
        git_directories.push(repository.common);
        setup.repository = Some((HostPath(repository.directory), HostPath(repository.work_tree)));
    }
    git::shield(&roots, git_directories, &mut setup);
    setup.global_hooks = begin.home.as_deref().and_then(git::global_hooks_path).map(HostPath);

    let nested =
        setup.hidden.iter().filter(|path| path.parent().is_some_and(|parent| setup.hides(parent)));
    for path in nested.cloned().collect::<Vec<_>>() {
        setup.hidden.remove(&path);
    }
    Ok((roots, setup))
}

/// Hides what `patterns` match, and returns the `.git` directories on the way.
pub(crate) fn search(
    workspace: &Path,
    whole: bool,
    patterns: Option<&Patterns>,
    setup: &mut Setup,
) -> Result<Vec<PathBuf>> {
    let mut budget = if whole { usize::MAX } else { QUICK_SEARCH_ENTRIES };
    let mut git_directories = Vec::new();
    let mut queue = VecDeque::from([(workspace.to_owned(), 0)]);
    while let Some((directory, depth)) = queue.pop_front() {
        let dot_git = directory.join(".git");
        if dot_git.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            git_directories.push(dot_git);
        }
        if budget == 0 || depth > MAX_DEPTH {
            continue;
        }
        let entries = match fs::read_dir(&directory) {
            Err(error) if depth == 0 => return Err(error).during("list", workspace),
            entries => entries.into_iter().flatten().flatten(),
        };
        for entry in entries.take(budget) {
            budget -= 1;
            let path = entry.path();
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if patterns.is_some_and(|patterns| {
                whole && patterns.verdict(&path, is_directory) == Some(true)
            }) {
                setup.hidden.insert(HostPath(path));
            } else if is_directory
                && entry.file_name() != ".git"
                && !setup.hidden.contains(path.as_path())
            {
                queue.push_back((path, depth + 1));
            }
        }
    }
    Ok(git_directories)
}

pub(crate) fn trees(roots: &[HostPath], setup: &Setup) -> Vec<Tree> {
    let tree = |root: &HostPath| {
        let inside = |path: &HostPath| {
            let relative = path.strip_prefix(&**root).ok()?;
            matches!(relative.components().next()?, Component::Normal(_))
                .then(|| relative.to_owned())
        };
        let overrides = setup.overrides.iter();
        Tree {
            path: root.to_path_buf(),
            overrides: overrides
                .filter_map(|(path, bytes)| Some((inside(path)?, bytes.to_vec())))
                .collect(),
            hidden: setup.hidden.iter().filter_map(inside).collect(),
        }
    };
    roots.iter().map(tree).collect()
}
