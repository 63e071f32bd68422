//! The index is merged entry by entry, without the marks that were set for the guest.

use std::path::Path;

use super::Reconciler;
use crate::apply::Role;
use crate::apply::plan::{Change, Inputs, Standing};
use crate::content::Files;
use crate::error::Result;
use crate::git::fetch::Fetch;
use crate::git::layout::own_setting;
use crate::git::objects::shared_index;
use crate::git::shield::is_out_of_sight;
use crate::git::{Index, MAX_FILE_BYTES};
use crate::node::Node;
use crate::path::HostPath;
use crate::planted;
use crate::text::list;

const UNREADABLE: &str = "the index that this would replace cannot be read";

/// Whether two versions of a file are indexes that differ only in stat data.
pub(crate) fn same_index(files: &Files, path: &Path, one: &Node, other: &Node) -> Result<bool> {
    if !path.ends_with("index") {
        return Ok(false);
    }
    let both =
        files.bytes(path, one, MAX_FILE_BYTES)?.zip(files.bytes(path, other, MAX_FILE_BYTES)?);
    Ok(both.is_some_and(|(one, other)| {
        let beside = |name: &str| files.trees.read(&path.with_file_name(name), MAX_FILE_BYTES);
        let parse = |bytes, length| Index::parse_whole(bytes, length, beside);
        let mut parsed = [20, 32]
            .into_iter()
            .filter_map(|length| parse(&one, length).zip(parse(&other, length)));
        parsed.any(|(one, other)| one.same_value(&other))
    }))
}

impl Reconciler<'_, '_> {
    /// The guest's own bytes come back only by name, as git would commit a cached tree in them unseen.
    pub(super) fn index(&mut self, path: &HostPath, fetch: &mut Fetch) -> Result<()> {
        if let Some(reason) = self.encode_index(path, fetch)? {
            self.draft.withhold(path, reason);
        }
        Ok(())
    }

    /// Returns why it could not.
    fn encode_index(&mut self, path: &HostPath, fetch: &mut Fetch) -> Result<Option<&'static str>> {
        let Inputs { files, setup, .. } = self.draft.inputs;
        let Some(versions) = self.versions(path, MAX_FILE_BYTES)? else {
            return Ok(Some(UNREADABLE));
        };
        let hash_bytes = self.repositories.hash_bytes(self.draft, self.directory);
        let whole =
            Index::parse_whole(&versions.guest, hash_bytes, |it| self.as_the_guest_left(it));
        let passes = |index: &Index| index.stays_in_work_tree() || self.draft.is_released(path);
        let Some(mut guest) = whole.filter(passes) else { return Ok(Some(planted::BAD_INDEX)) };
        let inputs = self.draft.inputs;
        let beside = |name: &str| shared_index(inputs, &self.directory.join(name));
        let base = versions.base.as_deref();
        let mut base = base.and_then(|bytes| Index::parse_whole(bytes, hash_bytes, beside));
        let host = Index::parse(&versions.host, hash_bytes);
        let shared_file = host.as_ref().and_then(Index::shared_file);
        let host = host.and_then(|index| index.joined(beside));
        if let (Some(work_tree), Some(host)) = (setup.marked_indexes.get(path), &host) {
            let was_skipped = |file: &Path| {
                is_out_of_sight(&work_tree.join(file), files.trees.workspace(), setup)
            };
            base.iter_mut()
                .chain([&mut guest])
                .for_each(|index| index.unskip_where(host, was_skipped));
        }
        self.drop_new_marks(&mut guest, base.as_ref());
        let is_old =
            |index: &Option<Index>| index.as_ref().is_some_and(|index| index.same_value(&guest));
        if is_old(&base) || is_old(&host) {
            self.drop_change(path);
            return Ok(None);
        }
        if let Some(base) = &base {
            self.note_stale_files(path, base, &guest);
        }
        let known = host.as_ref().filter(|_| self.survives);
        if !guest.objects_beyond(known).all(|id| fetch.has_blob(id)) {
            self.draft.refuse(path, "this index names objects that did not come back");
            return Ok(None);
        }
        let untouched = self.draft.inputs.base.is_untouched(path, versions.stamp.as_ref());
        let (mut index, conflict) = match (&base, &host) {
            (Some(base), Some(host)) if !base.same_value(host) => Index::merge(base, host, &guest),
            _ => {
                let agrees = untouched
                    || base.zip(host.as_ref()).is_some_and(|(base, host)| base.same_value(host));
                (guest, !agrees)
            }
        };
        index
            .adopt_stat_data(host.as_ref().zip(versions.stamp.map(|stamp| stamp.attributes.mtime)));
        let bytes = index.to_bytes();
        if !index.is_plain(&bytes) && !self.draft.is_released(path) {
            return Ok(Some(planted::BAD_INDEX));
        }
        self.rewrite(path, bytes, versions.stamp, conflict);
        // Git would let the unused file expire. Removed here, it is kept for an undo.
        if let Some(name) = shared_file.filter(|_| !conflict) {
            let shared = HostPath(self.directory.join(name));
            let standing = Standing::Reconciled(files.trees.stamp(&shared)?);
            self.draft.changes.insert(shared, Change { after: None, standing, role: Role::Plain });
            if let Some(index) = self.draft.changes.get_mut(path) {
                index.role = Role::PackedRefs;
            }
        }
        Ok(None)
    }

    /// A mark would hide a changed file from git. Only a sparse checkout may set one, on a file that
    /// is not there.
    fn drop_new_marks(&mut self, guest: &mut Index, base: Option<&Index>) {
        let is_on = |directory| {
            own_setting(directory, "core", "sparsecheckout")
                .is_some_and(|setting| setting.text() != b"false")
        };
        let is_sparse = !self.survives || is_on(self.directory) || is_on(self.common);
        let root =
            self.checkout().map(|checkout| checkout.root.as_path()).or(self.directory.parent());
        let is_absent = |file: &Path| match self.draft.changes.get(file) {
            Some(change) => change.after.is_none(),
            None => !matches!(self.draft.inputs.files.trees.stamp(file), Ok(Some(_))),
        };
        let dropped = guest.drop_new_marks(base, |file| {
            is_sparse && root.is_some_and(|root| is_absent(&root.join(file)))
        });
        if !dropped.is_empty() {
            let paths: Vec<_> = dropped.into_iter().map(Path::to_owned).collect();
            self.draft.plan.notes.insert(format!(
                "The command told git to overlook these files, which was not carried over: {}.",
                list(&paths)
            ));
        }
    }

    /// A file of the git directory, unless the guest's version of it is withheld.
    fn as_the_guest_left(&self, name: &str) -> Option<Vec<u8>> {
        let Inputs { files, set, .. } = self.draft.inputs;
        let path = self.directory.join(name);
        match set.entries.get(&*path) {
            _ if self.draft.plan.withheld.contains_key(&*path) => None,
            Some(entry) => files.bytes(&path, entry.node.as_ref()?, MAX_FILE_BYTES).ok()?,
            None => shared_index(self.draft.inputs, &path),
        }
    }

    /// A merge or checkout stages files that the guest cannot see, and so cannot update.
    fn note_stale_files(&mut self, path: &Path, base: &Index, guest: &Index) {
        let Inputs { files, setup, .. } = self.draft.inputs;
        let own = setup.repository.as_ref().filter(|(directory, _)| **directory == *self.directory);
        let root = setup.marked_indexes.get(path).or(own.map(|(_, root)| root));
        let Some(root) = root else { return };
        let stale: Vec<_> = base
            .differences(guest)
            .into_iter()
            .filter(|file| is_out_of_sight(&root.join(file), files.trees.workspace(), setup))
            .map(Path::to_owned)
            .collect();
        if !stale.is_empty() {
            self.draft.plan.notes.insert(format!(
                "The command changed git's index for files that it could not see, so these are out of date in {}: {}. Run `git restore` on them there, and remove any that git no longer tracks.",
                root.display(),
                list(&stale)
            ));
        }
    }
}
