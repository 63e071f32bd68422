//! Git's files are not merged by path: each kind has its own rule.

mod index;
mod settings;
mod stack;

use std::path::Path;

pub(crate) use index::same_index;

use super::{File, MAX_FILE_BYTES, Repositories, refs};
use crate::apply::Role;
use crate::apply::plan::{BOTH_CHANGED, Draft, Inputs, Standing};
use crate::error::Result;
use crate::node::{Node, Stamp, is_directory};
use crate::path::{HostPath, take_subtree};

pub(crate) fn reconcile(draft: &mut Draft<'_>, repositories: &Repositories) -> Result<()> {
    let Inputs { files, setup, set, .. } = draft.inputs;
    let (sibling_parts, sibling_branches) = repositories.siblings(&files.trees, setup);
    for part in sibling_parts {
        // Git in the guest cannot see the other work trees, and so prunes them.
        take_subtree(&mut draft.changes, &part);
    }
    settings::keep_shielded(draft);
    let survives = |directory: &Path| {
        let replaced = directory
            .ancestors()
            .any(|path| set.entries.get(path).is_some_and(|entry| entry.clears));
        !replaced && draft.inputs.base.git_directories.contains(directory)
    };
    let surviving: Vec<_> = repositories
        .all()
        .filter(|&(path, on_host)| on_host && survives(path))
        .map(|(path, _)| path)
        .collect();
    for branch in &sibling_branches {
        let by_value = surviving.iter().any(|directory| {
            branch.starts_with(directory.join("refs")) && refs::are_known(draft, directory)
        });
        if !by_value && draft.changes.get(branch).is_some_and(|change| change.after.is_some()) {
            draft.withhold(branch, refs::CHECKED_OUT);
        }
    }
    let inside = draft.changes.keys().filter(|path| repositories.above(path).next().is_some());
    for path in inside.cloned().collect::<Vec<_>>() {
        if let Some((directory, file)) = repositories.above(&path).next() {
            let survives = surviving.binary_search(&directory).is_ok();
            let has_siblings = sibling_branches.iter().any(|branch| branch.starts_with(directory));
            Reconciler { draft, repositories, directory, path: &path, has_siblings }
                .file(file, survives)?;
        }
    }
    for directory in surviving {
        refs::reconcile(draft, directory, &sibling_branches)?;
        stack::reconcile(draft, directory, &sibling_branches)?;
    }
    Ok(())
}

struct Reconciler<'a, 'b> {
    draft: &'a mut Draft<'b>,
    repositories: &'a Repositories,
    directory: &'a Path,
    path: &'a HostPath,
    /// Work trees outside the workspace have their refs in this directory.
    has_siblings: bool,
}

/// A file as the guest left it, as the guest first saw it, and as the host has it now.
struct Versions {
    guest: Vec<u8>,
    /// `None` if unknown. A file that did not exist is empty.
    base: Option<Vec<u8>>,
    host: Vec<u8>,
    stamp: Option<Stamp>,
}

impl Reconciler<'_, '_> {
    fn file(&mut self, file: File, survives: bool) -> Result<()> {
        let trees = &self.draft.inputs.files.trees;
        let Some(change) = self.draft.changes.get_mut(self.path) else { return Ok(()) };
        let (is_directory, is_file) =
            (is_directory(change.after.as_ref()), matches!(change.after, Some(Node::File { .. })));
        change.role = match file {
            File::Object if survives => Role::Object,
            _ if is_directory => Role::Plain,
            File::PackedRefs if survives => Role::PackedRefs,
            File::Config | File::Index | File::Head | File::Reftable | File::Ref => Role::Locked,
            File::Log | File::Bookkeeping => Role::Bookkeeping,
            _ => Role::Plain,
        };
        match file {
            File::Lock if is_file => self.drop_change(),
            // Objects only add: the host's refs may need any that it has.
            File::Object if survives => {
                let current = trees.stamp(self.path)?;
                if change.after.is_none()
                    || current.is_some_and(|stamp| !(is_directory && stamp.is_directory()))
                {
                    take_subtree(&mut self.draft.changes, self.path);
                } else if !is_directory {
                    change.standing = Standing::Reconciled(None);
                }
            }
            // The guest's index comes back in one piece, and the host's may still need its own.
            File::SharedIndex
                if survives && !matches!(change.standing, Standing::Reconciled(_)) =>
            {
                take_subtree(&mut self.draft.changes, self.path);
            }
            _ if !is_file => {}
            File::Index if change.standing == Standing::Retouch => self.drop_change(),
            _ if change.standing == Standing::Retouch => {}
            File::Config => self.config()?,
            File::Index => self.index()?,
            File::Log => self.log()?,
            _ => {}
        }
        Ok(())
    }

    fn versions(&self, limit: u64) -> Result<Option<Versions>> {
        let Inputs { files, base, setup, .. } = self.draft.inputs;
        let stamp = files.trees.stamp(self.path)?;
        let after = self.draft.changes.get(self.path).and_then(|change| change.after.as_ref());
        let guest = after.map_or(Ok(None), |node| files.bytes(self.path, node, limit))?;
        let host =
            if stamp.is_some() { files.trees.read(self.path, limit) } else { Some(Vec::new()) };
        let seen = setup.override_of(self.path).or(base.copy(self.path)).map(<[u8]>::to_vec);
        let base = seen.or_else(|| (!base.entries.contains_key(self.path)).then(Vec::new));
        Ok(guest.zip(host).map(|(guest, host)| Versions { guest, base, host, stamp }))
    }

    fn drop_change(&mut self) {
        self.draft.changes.remove(self.path);
    }

    /// Replaces the guest's version by one that takes in the host's.
    fn rewrite(&mut self, bytes: Vec<u8>, stamp: Option<Stamp>, conflict: bool) {
        if let Some(change) = self.draft.changes.get_mut(self.path)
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

    /// Puts the lines that the guest added to a reflog after those that the host added.
    fn log(&mut self) -> Result<()> {
        let base = self.draft.inputs.base;
        let Some(Versions { guest, mut host, stamp, .. }) = self.versions(MAX_FILE_BYTES)? else {
            return Ok(());
        };
        let old_size = base.entries.get(self.path).map_or(0, |seen| seen.stamp.size);
        let shared = usize::try_from(old_size).ok().and_then(|size| guest.split_at_checked(size));
        if let Some((old, added)) = shared
            && !base.is_untouched(self.path, stamp.as_ref())
            && host.starts_with(old)
            && !host.ends_with(added)
        {
            host.extend(added);
            self.rewrite(host, stamp, false);
        }
        Ok(())
    }
}
