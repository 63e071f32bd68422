//! What the guest sees: which trees, and what is hidden or replaced in them.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use crate::error::Result;
use crate::git;
use crate::path::{HostPath, normalize};
use crate::patterns::Patterns;
use crate::record::Setup;
use crate::search::{Sight, search};
use crate::store::Begin;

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
pub(crate) fn survey(begin: &Begin, memory: &Path) -> Result<(Vec<PathBuf>, Setup)> {
    let workspace = &begin.workspace;
    let host_paths = |paths: &[PathBuf]| paths.iter().cloned().map(HostPath).collect();
    let mut setup = Setup {
        visible: host_paths(&begin.visible),
        masked: host_paths(&begin.masked),
        home: begin.home.clone().map(HostPath),
        ..Setup::default()
    };
    let literal = begin.hide_paths.iter().map(|path| normalize(&workspace.join(path)));
    setup.hidden.extend(
        literal.filter(|path| path.starts_with(workspace) && path != workspace).map(HostPath),
    );

    let mut git_directories = hide(begin, memory, &mut setup.hidden)?;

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
    if let Some(home) = &begin.home {
        setup.run_globally =
            host_paths(&git::files_run_globally(home, begin.xdg_config_home.as_deref()));
    }

    let nested =
        setup.hidden.iter().filter(|path| path.parent().is_some_and(|parent| setup.hides(parent)));
    for path in nested.cloned().collect::<Vec<_>>() {
        setup.hidden.remove(&path);
    }
    Ok((roots, setup))
}

/// Adds what `--hide` matches to the hidden paths, and returns the git directories.
fn hide(begin: &Begin, memory: &Path, hidden: &mut BTreeSet<HostPath>) -> Result<Vec<PathBuf>> {
    let mut search_with = |root: &Path, flags: &[String]| -> Result<_> {
        let patterns = Patterns::from_flags(&begin.workspace, flags)?;
        let sight = if flags.is_empty() { Sight::Directories(memory) } else { Sight::Everything };
        let found = search(root, sight, &|path, is_directory| {
            hidden.contains(path)
                || !flags.is_empty() && patterns.verdict(path, is_directory) == Some(true)
        })?;
        hidden.extend(found.hidden.into_iter().map(HostPath));
        Ok(found.git_directories)
    };
    let git_directories = search_with(&begin.workspace, &begin.hide)?;
    // `--hide logs` does not mean git's reflogs.
    let about_git: Vec<_> =
        begin.hide.iter().filter(|flag| flag.contains(".git/")).cloned().collect();
    for directory in git_directories.iter().filter(|_| !about_git.is_empty()) {
        search_with(directory, &about_git)?;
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
