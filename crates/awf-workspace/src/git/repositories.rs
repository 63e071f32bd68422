//! Which directories are git's, before or after a change set.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::index::hash_bytes;
use super::pointers::Reach;
use super::refs::{self, Name, Value};
use super::settings::MAX_CONFIG_BYTES;
use super::{File, MAX_FILE_BYTES, MAX_POINTER_BYTES, is_git_directory, pointer, reftable};
use crate::apply::plan::{Draft, Inputs};
use crate::error::Result;
use crate::path::{HostPath, PathMap, from_bytes};
use crate::record::Setup;
use crate::trees::Trees;

/// The names by which git knows one of its directories.
const SIGNS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];

pub(crate) fn is_sign(path: &Path) -> bool {
    path.file_name().is_some_and(|name| SIGNS.iter().any(|sign| name.eq_ignore_ascii_case(sign)))
}

pub(crate) struct Repositories {
    /// Each git directory, and whether the host has it as one already.
    directories: PathMap<bool>,
    /// The answers of [`Self::hash_bytes`], by settings file, so that each is read once.
    hash_bytes: RefCell<PathMap<usize>>,
}

impl Repositories {
    /// Goes by what is in a directory, as git does, and counts what either side has there: a bare
    /// repository can have any name, and can be put together over several runs.
    pub fn find(draft: &Draft<'_>) -> Result<Self> {
        let trees = &draft.inputs.files.trees;
        let mut candidates = BTreeMap::<&Path, Vec<&str>>::new();
        candidates.extend(trees.roots().map(|root| (root, Vec::new())));
        candidates
            .extend(draft.inputs.base.git_directories.iter().map(|path| (&**path, Vec::new())));
        // The host may have added work trees since the launch.
        let holders =
            draft.inputs.base.git_directories.iter().map(|directory| directory.join("worktrees"));
        let added = holders.flat_map(|holder| {
            trees.names(&holder).unwrap_or_default().into_iter().map(move |name| holder.join(name))
        });
        let added: Vec<_> = added.collect();
        candidates.extend(added.iter().map(|path| (path.as_path(), Vec::new())));
        for (path, change) in &draft.changes {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            let sign = SIGNS.into_iter().find(|sign| name.eq_ignore_ascii_case(sign));
            candidates.entry(parent).or_default().extend(sign.filter(|_| change.after.is_some()));
        }
        let mut directories = PathMap::new();
        for (directory, added) in candidates {
            let on_host = |name: &str| !matches!(trees.stamp(&directory.join(name)), Ok(None));
            let named = directory.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git"));
            if !named && !is_git_directory(|name| added.contains(&name) || on_host(name)) {
                continue;
            }
            // Signs among another git directory's refs or objects are files of that one.
            let mut outer = directory.ancestors().filter(|outer| directories.contains_key(*outer));
            let inner = outer.find_map(|outer| directory.strip_prefix(outer).ok());
            let is_on_host = is_git_directory(on_host);
            if named
                || inner.is_none_or(|inner| matches!(File::at(inner), File::Inner | File::Unknown))
            {
                directories.insert(directory.into(), is_on_host);
            }
        }
        Ok(Self { directories, hash_bytes: RefCell::default() })
    }

    pub fn all(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.directories.iter().map(|(path, on_host)| (&**path, *on_host))
    }

    pub fn contains(&self, directory: &Path) -> bool {
        self.directories.contains_key(directory)
    }

    /// Whether the host had the git directory at launch and has it still, and the guest did not
    /// replace it.
    pub fn survives(&self, inputs: Inputs<'_>, directory: &Path) -> bool {
        let is_cleared =
            |path: &Path| inputs.set.entries.get(path).is_some_and(|entry| entry.clears);
        self.directories.get(directory) == Some(&true)
            && inputs.base.git_directories.contains(directory)
            && !directory.ancestors().any(is_cleared)
    }

    /// Each git directory above `path`, nearest first, with what `path` is to it.
    pub fn above<'a>(&self, path: &'a Path) -> impl Iterator<Item = (&'a Path, File)> {
        let directories = path.ancestors().skip(1).filter(|directory| self.contains(directory));
        directories
            .filter_map(|directory| Some((directory, File::at(path.strip_prefix(directory).ok()?))))
    }

    /// The git directory in whose `worktrees` this one stands.
    pub fn holder_of<'a>(&self, directory: &'a Path) -> Option<&'a Path> {
        let parent = directory.parent().filter(|parent| parent.ends_with("worktrees"))?;
        parent.parent().filter(|holder| self.contains(holder))
    }

    /// The length of object ids in a repository. Only a new one gets it from the guest.
    pub fn hash_bytes(&self, draft: &Draft<'_>, directory: &Path) -> usize {
        let files = draft.inputs.files;
        let path = self.holder_of(directory).unwrap_or(directory).join("config");
        let from_guest = || {
            files.bytes(&path, draft.changes.get(&*path)?.after.as_ref()?, MAX_CONFIG_BYTES).ok()?
        };
        *self.hash_bytes.borrow_mut().entry(HostPath(path.clone())).or_insert_with(|| {
            let text = files.trees.read(&path, MAX_CONFIG_BYTES).or_else(from_guest);
            hash_bytes(&text.unwrap_or_default())
        })
    }

    /// The parts of git directories that belong to work trees outside the workspace, and the
    /// refs that those have checked out, each by the path that it would have as a file.
    pub fn siblings(&self, trees: &Trees, setup: &Setup) -> (Vec<PathBuf>, BTreeSet<HostPath>) {
        let own = setup.repository.as_ref().map(|(directory, _)| &**directory);
        let (mut parts, mut branches) = (Vec::new(), BTreeSet::new());
        for (directory, _) in
            self.all().filter(|&(directory, on_host)| on_host && Some(directory) != own)
        {
            let common = Reach::Within(trees).common_directory(directory);
            if common != directory {
                let work_tree = Reach::Within(trees).follow(&directory.join("gitdir"), "");
                if work_tree.is_some_and(|path| path.starts_with(trees.workspace())) {
                    continue;
                }
                parts.push(directory.to_owned());
            } else if own.is_some_and(|own| Reach::Within(trees).common_directory(own) == directory)
            {
                let names = ["HEAD", "index", "config.worktree", "logs/HEAD", "modules"];
                parts.extend(names.map(|name| directory.join(name)));
                branches.insert(HostPath(directory.join("HEAD")));
                if !directory.ends_with(".git") {
                    continue;
                }
            } else {
                continue;
            }
            let head = trees.read(&directory.join("HEAD"), MAX_POINTER_BYTES).unwrap_or_default();
            branches.extend(pointer(&head, "ref: ").map(|branch| HostPath(common.join(branch))));
            let stack = directory.join(reftable::DIRECTORY);
            let refs = reftable::read(|name| trees.read(&stack.join(name), MAX_FILE_BYTES));
            let head = refs.and_then(|mut refs| refs.remove(refs::HEAD));
            let branch = head
                .and_then(|head| if let Value::Symbolic(name) = head { Some(name) } else { None });
            for name in branch.into_iter().chain(rebased_branch(trees, directory)) {
                branches.insert(HostPath(common.join(from_bytes(&name))));
            }
        }
        (parts, branches)
    }
}

/// The branch that a rebase in this git directory will move when it ends, or put back.
pub(super) fn rebased_branch(trees: &Trees, directory: &Path) -> Option<Name> {
    let read =
        |state: &str| trees.read(&directory.join(state).join("head-name"), MAX_POINTER_BYTES);
    Some(read("rebase-merge").or_else(|| read("rebase-apply"))?.trim_ascii().to_vec())
}

/// The git directory and the root of the work tree that `path` is in.
pub(super) fn work_tree_of(
    trees: &Trees,
    setup: &Setup,
    path: &Path,
) -> Option<(PathBuf, PathBuf)> {
    let nested =
        path.ancestors().skip(1).take_while(|root| trees.contains(root)).find_map(|root| {
            let dot_git = root.join(".git");
            let directory = match trees.stamp(&dot_git).ok()??.is_directory() {
                true => dot_git,
                false => Reach::Within(trees).follow(&dot_git, "gitdir: ")?,
            };
            Some((directory, root.to_owned()))
        });
    nested.or_else(|| setup.repository.clone().map(|(directory, root)| (directory.0, root.0)))
}
