//! Live mode, where there is no change set to check: what git would run is made read-only instead.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::apply::keep::STRAYS;
use crate::disk::remove_any;
use crate::error::{During, Result};
use crate::git::{self, Layout};
use crate::patterns::Hiding;
use crate::record::Setup;
use crate::view::search;

/// The absolute paths that live mode must mount read-only, in the workspace and in its git
/// directory: hooks, settings, and the files that lead git to them. All of them exist.
///
/// What git would read but is missing is made empty, so that the guest cannot make its own.
pub fn protected_paths(
    workspace: &Path,
    home: Option<&Path>,
    xdg_config_home: Option<&Path>,
) -> Result<Vec<PathBuf>> {
    let global = home.map(|home| git::files_run_globally(home, xdg_config_home));
    let layout = Layout::discover(workspace, None, &mut Vec::new());
    let found = search(&[workspace.into()], &Hiding::new(workspace, &[], Default::default())?);
    let mut directories = found.git_directories;
    directories.extend(layout.iter().map(|layout| layout.common.clone()));
    let mut paths = Vec::new();
    if workspace.join(".git").is_file() {
        paths.push(workspace.join(".git"));
    }
    for directory in git::with_inner_directories(directories) {
        let hooks = directory.join("hooks");
        if directory.join("objects").is_dir() {
            ensure(&hooks, |path| fs::create_dir(path))?;
        }
        if git::reads_work_tree_config(&directory) {
            ensure(&directory.join("config.worktree"), |path| fs::write(path, ""))?;
        }
        paths.extend(
            fs::read_dir(&hooks)
                .into_iter()
                .flatten()
                .flatten()
                .filter(|hook| hook.path().is_symlink())
                .map(|hook| hook.path()),
        );
        paths.extend(
            ["hooks", "config", "config.worktree", "commondir", "gitdir"]
                .map(|name| directory.join(name)),
        );
        let work_tree =
            directory.parent().filter(|_| directory.ends_with(".git")).unwrap_or(workspace);
        let run = git::files_run_by(&directory, home);
        paths.extend(run.iter().chain(global.iter().flatten()).map(|path| work_tree.join(path)));
    }
    let is_shared = |path: &PathBuf| {
        path != workspace
            && (path.starts_with(workspace)
                || layout.as_ref().is_some_and(|layout| path.starts_with(&layout.common)))
    };
    let mut paths: Vec<_> = paths.iter().flat_map(fs::canonicalize).filter(is_shared).collect();
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    Ok(paths)
}

/// Makes an entry, if it is missing, for the owner of its directory.
fn ensure(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    if path.symlink_metadata().is_err() {
        make(path).during("create", path)?;
        if let Some(Ok(parent)) = path.parent().map(fs::metadata) {
            // Only root can give it away, and only root needs to.
            let _ = lchown(path, Some(parent.uid()), Some(parent.gid()));
        }
    }
    Ok(())
}

/// Sets aside any `commondir` that has appeared in a git directory, and says so.
///
/// That file would send git to other hooks and settings. No mount can stand in its place during
/// the run, since git cannot read an empty one.
pub(crate) fn disarm(workspace: &Path, setup: &Setup) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for directory in &setup.standalone {
        let (path, aside) = (directory.join("commondir"), directory.join("commondir.withheld"));
        if path.symlink_metadata().is_ok() {
            remove_any(&aside)?;
            fs::rename(&path, &aside).during("set aside", &path)?;
            notes.push(format!(
                "Withheld {}, which would have sent git to other hooks and settings.",
                path.display()
            ));
        }
    }
    if workspace.join(STRAYS).exists() {
        notes.push(format!("What was written beside the workspace is in {STRAYS}."));
    }
    Ok(notes)
}
