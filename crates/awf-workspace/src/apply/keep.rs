//! The changes that stay in the record because the host is better off without them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Role;
use super::plan::{Draft, Inputs};
use crate::node::{Node, is_directory};
use crate::path::{HostPath, below, bytes, from_bytes, take_subtree};
use crate::text::Size;

/// The directory of the workspace to which the supervisor copies what was written beside it.
pub const STRAYS: &str = ".awf-outside";
/// File sizes, with holes and once for each hard link, that come back unasked.
const MAX_APPARENT_BYTES: u64 = 4 << 40;
/// A database keeps part of its state in files whose names add these to its own.
const COMPANIONS: [&str; 5] = ["-wal", "-shm", "-journal", ".wal", "-lock"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Dependency,
    /// An ignored path, which stays whole as the host has it.
    BothChanged,
    Open,
    Stray,
}

impl Reason {
    pub fn text(self) -> &'static str {
        match self {
            Self::Dependency => "dependencies stay on the guest's side",
            Self::BothChanged => "git ignores this, and the host changed it too",
            Self::Open => "a program on the host is using this file",
            Self::Stray => "the command wrote this outside the workspace",
        }
    }
}

pub(crate) struct Kept {
    pub reason: Reason,
    pub changes: Vec<(HostPath, Option<Node>)>,
    /// It cannot be made again, so the record must stay.
    pub is_precious: bool,
}

impl Draft<'_> {
    pub(super) fn keep(
        &mut self,
        root: &Path,
        reason: Reason,
        changes: impl IntoIterator<Item = (HostPath, Option<Node>)>,
    ) {
        let Inputs { files, base, .. } = self.inputs;
        let is_precious = match reason {
            Reason::Dependency | Reason::BothChanged => false,
            Reason::Open => base.ignored_root(root).is_none(),
            // Beside such a workspace lie all the command's temporary files.
            Reason::Stray => !["/tmp", "/var/tmp"]
                .iter()
                .any(|tmp| files.trees.workspace().parent() == Some(tmp.as_ref())),
        };
        let kept = self.plan.kept.entry(root.into()).or_insert(Kept {
            reason,
            changes: Vec::new(),
            is_precious,
        });
        kept.changes.extend(changes);
    }

    fn keep_subtree(&mut self, root: &Path, reason: Reason) {
        let changes = take_subtree(&mut self.changes, root);
        if !changes.is_empty() {
            self.keep(root, reason, changes.into_iter().map(|(path, change)| (path, change.after)));
        }
    }

    pub(super) fn keep_dependencies_and_strays(&mut self) {
        let Inputs { files, base, setup, options, .. } = self.inputs;
        let is_named = |root: &Path| options.paths.iter().any(|named| named.starts_with(root));
        for root in &base.dependencies {
            // Changes to what an earlier guest left make no sense on the host's own.
            if !is_named(root) || setup.grafts.contains_key(root) {
                self.keep_subtree(root, Reason::Dependency);
            }
        }
        let strays = files.trees.workspace().join(STRAYS);
        if !is_named(&strays)
            && self.changes.get(&*strays).is_some_and(|change| change.after.is_some())
        {
            self.keep_subtree(&strays, Reason::Stray);
        }
    }

    /// Holes and hard links cost a guest nothing, and could fill the disk of whoever copies them.
    pub(super) fn withhold_huge_files(&mut self) {
        let size = |after: &Option<Node>| {
            if let Some(Node::File { size, .. }) = after { *size } else { 0 }
        };
        let mut total: u128 =
            self.changes.values().map(|change| u128::from(size(&change.after))).sum();
        if total <= MAX_APPARENT_BYTES.into() {
            return;
        }
        let mut files: Vec<_> =
            self.changes.iter().map(|(path, change)| (size(&change.after), path.clone())).collect();
        files.sort();
        while let Some((size, path)) = files.pop_if(|_| total > MAX_APPARENT_BYTES.into()) {
            total -= u128::from(size);
            self.withhold(
                &path,
                format!("with this, the files pass {}, holes included", Size(MAX_APPARENT_BYTES)),
            );
        }
    }

    /// A program that has a file open would go on writing to the one that was replaced.
    pub(super) fn keep_open_files(&mut self) {
        let Inputs { files, base, options, launch, .. } = self.inputs;
        let is_written = |path: &Path| {
            !self.changes.contains_key(path)
                && matches!(files.trees.stamp(path), Ok(Some(stamp)) if stamp.attributes.mtime > launch)
        };
        let mut in_use = BTreeSet::new();
        for (path, change) in self.changes.iter().filter(|(_, change)| change.role == Role::Plain) {
            let main = main_file(path);
            let may_exist =
                base.entries.contains_key(path) || options.take.is_some() || main.is_some();
            if is_directory(change.after.as_ref()) || !may_exist {
                continue;
            }
            // A log of changes belongs to one version of its database.
            let is_in_use = files.trees.has_writer(path)
                || main.is_some_and(|main| files.trees.has_writer(main) || is_written(main))
                || is_database(path)
                    && family(path).skip(1).any(|companion| is_written(&companion));
            if is_in_use {
                in_use.insert(main.unwrap_or(path).to_owned());
            }
        }
        for path in in_use.iter().flat_map(|main| family(main)) {
            if below(&self.changes, &path).next().is_none() {
                self.keep_subtree(&path, Reason::Open);
            }
        }
    }
}

fn is_database(path: &Path) -> bool {
    path.extension().is_some_and(|found| {
        ["db", "sqlite", "sqlite3", "duckdb"].iter().any(|known| found == *known)
    })
}

/// The file that this one is a companion of.
pub(crate) fn main_file(path: &Path) -> Option<&Path> {
    let main = COMPANIONS.iter().find_map(|ending| bytes(path).strip_suffix(ending.as_bytes()))?;
    (!main.ends_with(b"/")).then(|| from_bytes(main))
}

/// The file and then its companions.
pub(crate) fn family(main: &Path) -> impl Iterator<Item = PathBuf> {
    let endings = [""].into_iter().chain(COMPANIONS);
    endings.map(|ending| from_bytes(&[bytes(main), ending.as_bytes()].concat()).to_owned())
}
