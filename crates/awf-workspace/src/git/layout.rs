//! Where a workspace's repository keeps its files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::config::Setting;
use super::pointers::Reach;
use super::settings::MAX_CONFIG_BYTES;
use super::{config, is_git_directory};
use crate::path::from_bytes;
use crate::trees::read_anywhere;

/// How deep submodule names may nest below `modules`.
const MAX_INNER_DEPTH: usize = 16;

pub(crate) struct Layout {
    pub work_tree: PathBuf,
    /// Holds the work tree's `HEAD` and index.
    pub directory: PathBuf,
    /// Holds the objects, refs and settings. It is `directory`, or lies above it.
    pub common: PathBuf,
}

impl Layout {
    /// The repository that git would find from `workspace`, if it may be shared with the guest.
    pub fn discover(
        workspace: &Path,
        home: Option<&Path>,
        notes: &mut Vec<String>,
    ) -> Option<Self> {
        let is_private = |directory: &Path| {
            directory.parent().is_none() || home.is_some_and(|home| home.starts_with(directory))
        };
        let mut candidates = workspace.ancestors().take_while(|directory| !is_private(directory));
        let work_tree =
            candidates.find(|directory| directory.join(".git").symlink_metadata().is_ok())?;
        match Self::at(work_tree).filter(|layout| layout.may_be_shared_with(workspace)) {
            None if work_tree.join(".git").is_file() => {
                notes.push(format!(
                    "Git could not use the repository of {}: its git directory is missing, does not name that work tree as its own, or contains it.",
                    work_tree.display()
                ));
                None
            }
            layout => layout,
        }
    }

    pub fn at(work_tree: &Path) -> Option<Self> {
        let dot_git = work_tree.join(".git");
        let directory = match dot_git.symlink_metadata().ok()?.is_dir() {
            true => dot_git,
            false => Reach::Anywhere
                .follow(&dot_git, "gitdir: ")
                .or_else(|| dot_git.canonicalize().ok())?,
        };
        let common = Reach::Anywhere.common_directory(&directory);
        let valid = is_git(&directory) && is_git(&common) && directory.starts_with(&common);
        valid.then(|| Self { work_tree: work_tree.to_owned(), directory, common })
    }

    /// A `.git` file can name any repository on the host, so the repository must name it back.
    fn may_be_shared_with(&self, workspace: &Path) -> bool {
        if self.common.starts_with(workspace) {
            return true;
        }
        let dot_git = self.work_tree.join(".git");
        let owner = |path: &Path| path.metadata().ok().map(|metadata| metadata.uid());
        let names_back = self.common == dot_git
            || Reach::Anywhere
                .follow(&self.directory.join("gitdir"), "")
                .is_some_and(|path| path == dot_git)
            || configured_work_tree(&self.directory).is_some_and(|path| path == self.work_tree);
        names_back
            && owner(&self.common) == owner(workspace)
            && !workspace.starts_with(&self.common)
    }
}

/// The value that a git directory's own settings give this key.
pub(super) fn own_setting(directory: &Path, section: &str, name: &str) -> Option<Setting> {
    let files = ["config.worktree", "config"].into_iter();
    let texts = files.filter_map(|file| read_anywhere(&directory.join(file), MAX_CONFIG_BYTES));
    let mut settings = texts.filter_map(|text| config::parse(&text));
    settings
        .find_map(|settings| settings.into_iter().rfind(|setting| setting.key.is(section, name)))
}

pub(super) fn configured_work_tree(directory: &Path) -> Option<PathBuf> {
    directory
        .join(from_bytes(own_setting(directory, "core", "worktree")?.text()))
        .canonicalize()
        .ok()
}

/// Whether git reads a `config.worktree` in this git directory.
pub(crate) fn reads_work_tree_config(directory: &Path) -> bool {
    let common = Reach::Anywhere.common_directory(directory);
    let settings = read_anywhere(&common.join("config"), MAX_CONFIG_BYTES)
        .and_then(|text| config::parse(&text));
    settings.into_iter().flatten().any(|setting| setting.key.is("extensions", "worktreeconfig"))
}

pub(crate) fn is_git(directory: &Path) -> bool {
    is_git_directory(|name| directory.join(name).symlink_metadata().is_ok())
}

/// These git directories, and those of their submodules and linked work trees.
pub(crate) fn with_inner_directories(mut directories: Vec<PathBuf>) -> Vec<PathBuf> {
    directories.sort();
    directories.dedup();
    let inner = |directory: &Path, depth| {
        ["modules", "worktrees"].map(|name| (directory.join(name), depth))
    };
    let mut queue: Vec<_> = directories.iter().flat_map(|directory| inner(directory, 0)).collect();
    while let Some((holder, depth)) = queue.pop() {
        for entry in fs::read_dir(holder).into_iter().flatten().flatten() {
            let path = entry.path();
            if depth > MAX_INNER_DEPTH || !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                continue;
            }
            if is_git(&path) {
                queue.extend(inner(&path, depth + 1));
                directories.push(path);
            } else {
                queue.push((path, depth + 1));
            }
        }
    }
    directories
}
