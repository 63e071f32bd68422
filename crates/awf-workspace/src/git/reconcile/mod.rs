//! Git's files are not merged by path: each kind has its own rule.

mod checkout;
mod index;
mod logs;
mod new_refs;
mod refs;
mod settings;
mod write_refs;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub(crate) use index::same_index;

use super::fetch::Fetch;
use super::refs::{Name, Value};
use super::{File, Repositories};
use crate::apply::Role;
use crate::apply::plan::{BOTH_CHANGED, Draft, Inputs, Standing};
use crate::error::Result;
use crate::node::{Node, Stamp, is_directory};
use crate::path::{HostPath, below, take_subtree};
use checkout::Checkout;

pub(crate) fn reconcile(draft: &mut Draft<'_>, repositories: &Repositories) -> Result<()> {
    let Inputs { files, setup, .. } = draft.inputs;
    let (sibling_parts, sibling_branches) = repositories.siblings(&files.trees, setup);
    for part in &sibling_parts {
        // Git in the guest cannot see the other work trees, and so prunes them.
        take_subtree(&mut draft.changes, part);
    }
    settings::keep_shielded(draft);
    let surviving: Vec<_> = repositories
        .all()
        .map(|(path, _)| path)
        .filter(|path| repositories.survives(draft.inputs, path))
        .collect();
    let own = surviving.iter().filter(|directory| {
        !sibling_parts.iter().any(|part| part == *directory || *part == directory.join("HEAD"))
    });
    let checkouts: Vec<_> =
        own.filter_map(|directory| Checkout::of(draft.inputs, repositories, directory)).collect();
    checkout::hold_back(draft, &checkouts, &surviving);

    for (common, _) in
        repositories.all().filter(|(directory, _)| repositories.holder_of(directory).is_none())
    {
        let members = repositories.all().map(|(path, _)| path);
        let members = members
            .filter(|directory| repositories.holder_of(directory).unwrap_or(directory) == common);
        let members: Vec<_> =
            members.filter(|directory| below(&draft.changes, directory).next().is_some()).collect();
        let mut fetch = None;
        if members.iter().any(|directory| needs_objects(draft, directory)) {
            let hash_bytes = repositories.hash_bytes(draft, common);
            fetch = Some(Fetch::check(draft, common, surviving.contains(&common), hash_bytes));
        }
        // The common directory goes last, as its work trees may have branches to add to it.
        let mut shared_updates = BTreeMap::new();
        for directory in members.into_iter().rev() {
            let survives = surviving.contains(&directory);
            let mut reconciler = Reconciler {
                draft,
                repositories,
                directory,
                common,
                survives,
                checkouts: &checkouts,
                sibling_branches: &sibling_branches,
                shared_updates: &mut shared_updates,
            };
            reconciler.run(fetch.as_mut())?;
        }
        fetch.map(|fetch| fetch.finish(draft)).transpose()?;
    }
    Ok(())
}

/// Whether any of a git directory's changes is an object, or may name one.
fn needs_objects(draft: &Draft<'_>, directory: &Path) -> bool {
    use File::*;
    below(&draft.changes, directory).any(|(path, change)| {
        let file = File::at(path.strip_prefix(directory).unwrap_or(path));
        let is_passed_through = is_directory(change.after.as_ref()) && file != Reftable;
        matches!(
            file,
            Object | LfsObject | Shallow | Index | Head | Ref | PackedRefs | Reftable | Log
        ) && !is_passed_through
    })
}

/// Goes through the changes to one git directory.
struct Reconciler<'a, 'b> {
    draft: &'a mut Draft<'b>,
    repositories: &'a Repositories,
    directory: &'a Path,
    /// Holds its objects and branches.
    common: &'a Path,
    /// The host has it, and the guest did not replace it.
    survives: bool,
    checkouts: &'a [Checkout],
    /// The refs that work trees outside the workspace have checked out, by their paths.
    sibling_branches: &'a BTreeSet<HostPath>,
    /// The refs that a linked work tree needs in the common directory.
    shared_updates: &'a mut BTreeMap<Name, Option<Value>>,
}

/// A file as the guest left it, as the guest first saw it, and as the host has it now.
struct Versions {
    guest: Vec<u8>,
    /// `None` if unknown. A file that did not exist is empty.
    base: Option<Vec<u8>>,
    host: Vec<u8>,
    stamp: Option<Stamp>,
}

impl<'a> Reconciler<'a, '_> {
    fn run(&mut self, mut fetch: Option<&mut Fetch>) -> Result<()> {
        let paths: Vec<_> =
            below(&self.draft.changes, self.directory).map(|(path, _)| path.clone()).collect();
        for path in paths {
            if let Some((nearest, file)) = self.repositories.above(&path).next()
                && nearest == self.directory
            {
                self.file(&path, file, fetch.as_deref_mut())?;
            }
        }
        match fetch {
            Some(fetch) if self.survives => self.merge_refs(fetch),
            Some(fetch) => self.check_new_refs(fetch),
            None => Ok(()),
        }
    }

    fn checkout(&self) -> Option<&'a Checkout> {
        self.checkouts.iter().find(|checkout| checkout.directory == self.directory)
    }

    fn file(&mut self, path: &HostPath, file: File, fetch: Option<&mut Fetch>) -> Result<()> {
        let is_diverged = self.checkout().is_some_and(|checkout| checkout.is_diverged);
        let Some(change) = self.draft.changes.get_mut(path) else { return Ok(()) };
        let is_file = matches!(change.after, Some(Node::File { .. }));
        change.role = match file {
            _ if is_directory(change.after.as_ref()) => Role::Plain,
            File::Config | File::Index | File::Head | File::Reftable | File::Ref => Role::Locked,
            File::Log | File::Bookkeeping => Role::Bookkeeping,
            _ => Role::Plain,
        };
        match file {
            _ if is_diverged && file.is_of_work_tree() => self.draft.postpone(path),
            // Where the guest removed the whole repository, these go with it.
            File::Lock | File::Cache if change.after.is_some() || self.survives => {
                take_subtree(&mut self.draft.changes, path);
            }
            // The guest's index comes back in one piece, and the host's may still need its own.
            File::SharedIndex
                if self.survives && !matches!(change.standing, Standing::Reconciled(_)) =>
            {
                take_subtree(&mut self.draft.changes, path);
            }
            _ if !is_file => {}
            File::Index if change.standing == Standing::Retouch => self.drop_change(path),
            _ if change.standing == Standing::Retouch => {}
            File::Config => self.config(path)?,
            File::Index if let Some(fetch) = fetch => self.index(path, fetch)?,
            _ => {}
        }
        Ok(())
    }

    fn versions(&self, path: &Path, limit: u64) -> Result<Option<Versions>> {
        let Inputs { files, base, setup, .. } = self.draft.inputs;
        let stamp = files.trees.stamp(path)?;
        let after = self.draft.changes.get(path).and_then(|change| change.after.as_ref());
        let guest = after.map_or(Ok(None), |node| files.bytes(path, node, limit))?;
        let host = if stamp.is_some() { files.trees.read(path, limit) } else { Some(Vec::new()) };
        let seen = setup.override_of(path).or(base.copy(path)).map(<[u8]>::to_vec);
        let base = seen.or_else(|| (!base.entries.contains_key(path)).then(Vec::new));
        Ok(guest.zip(host).map(|(guest, host)| Versions { guest, base, host, stamp }))
    }

    fn drop_change(&mut self, path: &Path) {
        self.draft.changes.remove(path);
    }

    /// Replaces the guest's version by one that takes in the host's.
    fn rewrite(&mut self, path: &Path, bytes: Vec<u8>, stamp: Option<Stamp>, conflict: bool) {
        if let Some(change) = self.draft.changes.get_mut(path)
            && let Some(guest) = &change.after
        {
            let mut attributes = guest.attributes();
            attributes.mode = stamp.map_or(attributes.mode, |stamp| stamp.attributes.mode);
            change.after = Some(Node::inline(attributes, bytes));
            change.standing = if conflict {
                Standing::Conflict(BOTH_CHANGED)
            } else {
                Standing::Reconciled(stamp)
            };
        }
    }
}
