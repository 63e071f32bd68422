//! Whether a work tree on the host still stands where the guest's started.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::apply::plan::{Draft, Inputs};
use crate::git::layout::configured_work_tree;
use crate::git::pointers::Reach;
use crate::git::refs::{HEAD, Name, Refs, Side, Value};
use crate::git::repositories::rebased_branch;
use crate::git::{Repositories, reftable};
use crate::node::is_directory;
use crate::path::below;

/// What shows that an operation is under way, which would sweep away or take in a file of ours.
const UNDER_WAY: [&str; 6] =
    ["rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"];

pub(super) struct Checkout {
    pub directory: PathBuf,
    pub common: PathBuf,
    pub root: PathBuf,
    /// Both sides moved, so the guest's `HEAD`, index and files do not belong on the host's.
    pub is_diverged: bool,
    /// The host has started an operation that is still under way.
    is_busy: bool,
    /// The branches that must not move under the host.
    pub pinned: BTreeSet<Name>,
}

impl Checkout {
    /// `None` for a bare repository.
    pub fn of(inputs: Inputs<'_>, repositories: &Repositories, directory: &Path) -> Option<Self> {
        let Inputs { files, base, set, .. } = inputs;
        let common = repositories.holder_of(directory).unwrap_or(directory);
        let is_new = |name: &&str| {
            let path = directory.join(name);
            matches!(files.trees.stamp(&path), Ok(Some(_))) && !base.entries.contains_key(&*path)
        };
        let mut checkout = Self {
            directory: directory.to_owned(),
            common: common.to_owned(),
            root: root_of(inputs, directory)?,
            is_diverged: false,
            is_busy: UNDER_WAY.iter().any(is_new),
            pinned: BTreeSet::new(),
        };
        let has_refs = |directory: &Path| {
            ["HEAD", "refs", "packed-refs", reftable::DIRECTORY]
                .iter()
                .any(|name| set.concerns(&directory.join(name)))
        };
        if has_refs(directory) || has_refs(common) {
            checkout.compare(inputs);
        }
        Some(checkout)
    }

    fn compare(&mut self, inputs: Inputs<'_>) {
        let read = |side: Side| {
            let branches = side.refs(inputs, &self.common)?;
            let own = if self.directory == self.common {
                None
            } else {
                Some(side.refs(inputs, &self.directory)?)
            };
            Some(Position { head: own.as_ref().unwrap_or(&branches).get(HEAD).cloned(), branches })
        };
        let (Some(launch), Some(guest), Some(host)) =
            (read(Side::Launch), read(Side::Guest), read(Side::Host))
        else {
            return;
        };
        let host_moved = self.is_busy || !host.is_at(&launch);
        // The guest may have switched to a branch that the host has moved.
        let target_moved = guest.branch().is_some_and(|name| {
            let [launch, guest, host] =
                [&launch, &guest, &host].map(|side| side.branches.get(name));
            host != launch && host != guest
        });
        let agree = guest.is_at(&host) && !self.is_busy;
        self.is_diverged = !guest.is_at(&launch) && !agree && (host_moved || target_moved);
        if self.is_diverged || host_moved {
            self.pinned.extend(launch.branch().into_iter().chain(host.branch()).cloned());
            self.pinned.extend(rebased_branch(&inputs.files.trees, &self.directory));
        }
    }
}

struct Position {
    head: Option<Value>,
    branches: Refs,
}

impl Position {
    fn branch(&self) -> Option<&Name> {
        if let Some(Value::Symbolic(name)) = &self.head { Some(name) } else { None }
    }

    fn is_at(&self, other: &Self) -> bool {
        self.head == other.head
            && self.branch().is_none_or(|name| self.branches.get(name) == other.branches.get(name))
    }
}

fn root_of(inputs: Inputs<'_>, directory: &Path) -> Option<PathBuf> {
    match &inputs.setup.repository {
        Some((own, root)) if **own == *directory => Some(root.to_path_buf()),
        _ if directory.ends_with(".git") => directory.parent().map(Path::to_owned),
        _ => match Reach::Within(&inputs.files.trees).follow(&directory.join("gitdir"), "") {
            Some(dot_git) => dot_git.parent().map(Path::to_owned),
            None => configured_work_tree(directory),
        },
    }
}

/// Leaves pending the changes to the files of each work tree that the host has taken elsewhere.
pub(super) fn hold_back(draft: &mut Draft<'_>, checkouts: &[Checkout], git_directories: &[&Path]) {
    let Inputs { options, is_repeated, .. } = draft.inputs;
    for checkout in checkouts {
        let is_held = checkout.is_busy || checkout.is_diverged && !is_repeated;
        if !is_held || options.take.is_some() || !options.paths.is_empty() {
            continue;
        }
        let inner_roots = checkouts.iter().map(|other| other.root.as_path());
        let inner_roots =
            inner_roots.filter(|root| root.starts_with(&checkout.root) && *root != checkout.root);
        let others: Vec<_> = inner_roots.chain(git_directories.iter().copied()).collect();
        let own = below(&draft.changes, &checkout.root)
            .filter(|(path, _)| !others.iter().any(|other| path.starts_with(other)));
        let paths: Vec<_> = own.map(|(path, _)| path.clone()).collect();
        let earlier = draft.plan.pending;
        for path in paths.iter().rev() {
            if below(&draft.changes, path).next().is_none() {
                draft.plan.pending += u64::from(!is_directory(draft.changes[path].after.as_ref()));
                draft.postpone(path);
            }
        }
        if !checkout.is_diverged {
            // What the guest staged goes with its files.
            draft.postpone(&checkout.directory.join("index"));
        }
        if draft.plan.pending > earlier {
            let why = if checkout.is_busy {
                "git on the host is in the middle of a rebase or merge"
            } else {
                "the host's HEAD has moved too"
            };
            draft.plan.why_pending = Some(why);
        }
    }
}
