//! Turns the updates of a merge into changes to the files that the host keeps its refs in.

use std::collections::BTreeSet;

use super::Reconciler;
use super::refs::Merge;
use crate::apply::Role;
use crate::apply::plan::Standing;
use crate::error::Result;
use crate::git::refs::{PACKED, Side, packed_without, parse_packed, path_of};
use crate::git::reftable;
use crate::node::Node;
use crate::path::take_subtree;

impl Reconciler<'_, '_> {
    pub(super) fn write_ref_files(&mut self, merge: &Merge) -> Result<()> {
        let inputs = self.draft.inputs;
        self.drop_guests_ref_files();
        let mut deleted = BTreeSet::new();
        for (name, _) in merge.updates.iter().filter(|(_, value)| value.is_none()) {
            self.draft.put(&path_of(self.directory, name), None, Role::Locked)?;
            deleted.insert(&name[..]);
        }
        for (name, value) in &merge.updates {
            if let Some(value) = value {
                self.draft.put(
                    &path_of(self.directory, name),
                    Some(Node::text(value.to_text())),
                    Role::Locked,
                )?;
            }
        }
        let packed = self.directory.join(PACKED);
        let text = Side::Host.read(inputs, &packed).unwrap_or_default();
        if parse_packed(&text).keys().any(|name| deleted.contains(&name[..])) {
            self.draft.put(
                &packed,
                Some(Node::text(packed_without(&text, &deleted))),
                Role::PackedRefs,
            )?;
        }
        Ok(())
    }

    fn drop_guests_ref_files(&mut self) {
        for name in ["HEAD", "refs", PACKED, reftable::DIRECTORY] {
            take_subtree(&mut self.draft.changes, &self.directory.join(name));
        }
    }

    /// The guest's own tables have its reflogs, so they come back whole if nothing speaks against it.
    pub(super) fn write_reftables(&mut self, merge: &Merge, hash_bytes: usize) -> Result<()> {
        let inputs = self.draft.inputs;
        let stack = self.directory.join(reftable::DIRECTORY);
        let list_path = stack.join(reftable::LIST);
        let mut list = Side::Host.read(inputs, &list_path).unwrap_or_default();
        let is_whole = !merge.is_partial
            && Side::Launch.read(inputs, &list_path).as_ref() == Some(&list)
            && !inputs
                .set
                .entries
                .keys()
                .any(|path| path.starts_with(&stack) && self.draft.was_settled(path));
        let guests = take_subtree(&mut self.draft.changes, &stack);
        self.drop_guests_ref_files();
        take_subtree(&mut self.draft.changes, &self.directory.join("logs"));
        if is_whole {
            for (path, mut change) in guests {
                // The old tables go only once the list no longer names them.
                if change.role == Role::Locked {
                    change.role = Role::PackedRefs;
                    change.standing = Standing::Reconciled(inputs.files.trees.stamp(&path)?);
                }
                self.draft.changes.insert(path, change);
            }
            return Ok(());
        }
        if merge.updates.is_empty() {
            return Ok(());
        }
        let newest = reftable::tables(&list)
            .and_then(|tables| Side::Host.read(inputs, &stack.join(tables.last()?)));
        let number = newest.and_then(|table| reftable::last_update(&table)).unwrap_or(0) + 1;
        let Some((name, table)) = reftable::write(&merge.updates, number, hash_bytes) else {
            self.draft
                .plan
                .withheld
                .insert(stack.as_path().into(), (None, "too many refs for one table".into()));
            return Ok(());
        };
        list.extend(format!("{name}\n").bytes());
        self.draft.put(&stack.join(name), Some(Node::text(table)), Role::PackedRefs)?;
        self.draft.put(&list_path, Some(Node::text(list)), Role::PackedRefs)
    }
}
