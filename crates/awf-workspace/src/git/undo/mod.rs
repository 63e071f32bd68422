//! What undo must know about git: a ref may have been packed since, and half a repository is none.

mod check;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use awf_changes::{Attributes, Time};

pub(crate) use check::check_undo;

use super::{MAX_FILE_BYTES, is_git, refs, reftable};
use crate::apply::journal::{Journal, Remainder, histories};
use crate::apply::{Role, Step};
use crate::content::Files;
use crate::error::Result;
use crate::node::{Node, is_directory};
use crate::path::{HostPath, PathMap, bytes, take_subtree};
use crate::trees::Trees;

/// What `packed-refs` says now of the refs that these steps write or remove.
pub(crate) fn packed_values(trees: &Trees, steps: &PathMap<Step>) -> PathMap<Vec<u8>> {
    let mut values = PathMap::new();
    for (directory, names) in refs_among(steps.iter()) {
        let text = trees.read(&directory.join("packed-refs"), MAX_FILE_BYTES);
        let mut packed = packed_by_path(directory, &text.unwrap_or_default());
        values.extend(
            names.into_iter().filter_map(|name| Some((name.clone(), packed.remove(&name.0)?))),
        );
    }
    values
}

/// Corrects an undo that was worked out file by file.
pub(crate) fn amend_undo(
    files: &Files,
    journals: &[Journal],
    remainder: &mut Remainder,
) -> Result<()> {
    let histories = histories(journals);
    let mut undo = Undo { files, journals, histories: &histories, remainder };
    for (directory, names) in refs_among(histories.iter().map(|(path, steps)| (*path, steps[0]))) {
        // If the run wrote `packed-refs`, any later packing shows as an edit of that file.
        if !histories.contains_key(&HostPath(directory.join("packed-refs"))) {
            undo.restore_refs(directory, names)?;
        }
    }
    for (path, history) in &histories {
        let Some(directory) = path.parent() else { continue };
        if path.ends_with(reftable::LIST) && history[0].role.is_locked() {
            undo.keep_listed_tables(path, directory);
        } else if path.ends_with("packed-refs") && history[0].role == Role::PackedRefs {
            undo.note_unpacked(directory, history);
        } else if path.ends_with("HEAD") && history[0].before.is_none() && is_git(directory) {
            undo.keep_if_used(directory)?;
        }
    }
    Ok(())
}

/// The refs in the text of `packed-refs`, each by the path that it would have as a loose one.
fn packed_by_path(directory: &Path, text: &[u8]) -> BTreeMap<PathBuf, Vec<u8>> {
    let refs = refs::parse_packed(text).into_iter();
    refs.map(|(name, value)| {
        (refs::path_of(directory, &name), value.to_text().trim_ascii().to_vec())
    })
    .collect()
}

/// A loose ref stands before a packed one.
fn value_of(loose: Option<&[u8]>, packed: Option<&Vec<u8>>) -> Option<Vec<u8>> {
    loose.map(|text| text.trim_ascii().to_vec()).or_else(|| packed.cloned())
}

/// The loose refs among the steps, by git directory.
fn refs_among<'a>(
    steps: impl Iterator<Item = (&'a HostPath, &'a Step)>,
) -> BTreeMap<&'a Path, Vec<&'a HostPath>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (path, step) in steps.filter(|(_, step)| step.role == Role::Locked) {
        let holders = path.ancestors().skip(1).filter(|holder| holder.ends_with("refs"));
        if !is_directory(step.before.as_ref())
            && let Some(directory) = holders.filter_map(Path::parent).find(|path| is_git(path))
        {
            found.entry(directory).or_default().push(path);
        }
    }
    found
}

struct Undo<'a> {
    files: &'a Files,
    journals: &'a [Journal],
    histories: &'a BTreeMap<&'a HostPath, Vec<&'a Step>>,
    remainder: &'a mut Remainder,
}

impl Undo<'_> {
    /// Goes by value for the refs that have been packed since the apply.
    fn restore_refs(&mut self, directory: &Path, names: Vec<&HostPath>) -> Result<()> {
        let (files, packed) = (self.files, directory.join("packed-refs"));
        let packed_entry = files.trees.current(&packed)?;
        let text = files.trees.read(&packed, MAX_FILE_BYTES).unwrap_or_default();
        let (values, mut deleted) = (packed_by_path(directory, &text), BTreeSet::new());
        for name in names {
            let journal = self.journals.iter().find(|journal| journal.steps.contains_key(name));
            let packed_then = journal.and_then(|journal| journal.packed_refs.get(name));
            let packed_now = values.get(&name.0);
            let (stamp, current) = files.trees.current(name)?.unzip();
            if packed_now == packed_then && (current.is_some() || packed_now.is_none()) {
                continue;
            }
            let value = |node: &Option<Node>, packed| -> Result<_> {
                let read = |node| files.bytes(name, node, MAX_FILE_BYTES);
                Ok(value_of(node.as_ref().map_or(Ok(None), read)?.as_deref(), packed))
            };
            let history = &self.histories[name];
            let (first, last) = (history[0], history[history.len() - 1]);
            // An interrupted apply may not have kept the old file yet.
            let Ok(original) = value(&first.before, packed_then) else { continue };
            let present = value(&current, packed_now)?;
            self.remainder.steps.remove(name);
            self.remainder.edited.retain(|path| path != name);
            if present == original {
                continue;
            } else if present != value(&last.after, None)? || is_directory(current.as_ref()) {
                self.note_edit(name);
                continue;
            }
            let after = first
                .before
                .clone()
                .or_else(|| original.as_deref().map(|value| Node::text([value, b"\n"].concat())));
            if after.is_some() {
                self.keep_parents(name)?;
            } else {
                deleted.insert(bytes(name.strip_prefix(directory).unwrap_or(name)));
            }
            if after.is_some() || current.is_some() {
                let step = Step { before: current, after, stamp, ..first.clone() };
                self.remainder.steps.insert(name.clone(), step);
            }
        }
        if let Some((stamp, before)) = packed_entry.filter(|_| !deleted.is_empty()) {
            let attributes = Attributes { mtime: Time::now(), ..stamp.attributes };
            let after = Some(Node::inline(attributes, refs::packed_without(&text, &deleted)));
            let (before, stamp) = (Some(before), Some(stamp));
            let step = Step { before, after, stamp, role: Role::PackedRefs, from_base: false };
            self.remainder.steps.insert(HostPath(packed), step);
        }
        Ok(())
    }

    /// A ref that the run packed and the user then moved is a new loose file, which no step names.
    fn note_unpacked(&mut self, directory: &Path, history: &[&Step]) {
        let (files, packed) = (self.files, directory.join("packed-refs"));
        let [before, after] = [&history[0].before, &history[history.len() - 1].after].map(|node| {
            let text =
                node.as_ref().and_then(|node| files.bytes(&packed, node, MAX_FILE_BYTES).ok()?);
            packed_by_path(directory, &text.unwrap_or_default())
        });
        for (name, value) in after.iter().filter(|(name, value)| before.get(*name) != Some(value)) {
            let loose = files.trees.read(name, MAX_FILE_BYTES);
            if loose.is_some_and(|text| text.trim_ascii() != value)
                && !self.histories.contains_key(&HostPath(name.clone()))
            {
                self.note_edit(name);
            }
        }
    }

    /// A list of reftables that the user has changed may name any of the run's tables.
    fn keep_listed_tables(&mut self, list: &HostPath, stack: &Path) {
        if self.remainder.edited.binary_search(list).is_ok() {
            take_subtree(&mut self.remainder.steps, stack);
        }
    }

    /// Leaves the whole of a git directory that the run made, if the user has edited or added to it.
    fn keep_if_used(&mut self, directory: &Path) -> Result<()> {
        let is_edited = self.remainder.edited.iter().any(|path| path.starts_with(directory));
        let has_additions = self.remainder.steps.get(directory).is_some_and(|step| {
            let history = &self.histories[&HostPath::from(directory)];
            is_directory(step.after.as_ref()) && !is_directory(history[0].before.as_ref())
        });
        if is_edited || has_additions {
            take_subtree(&mut self.remainder.steps, directory);
            self.keep_parents(directory)?;
            self.note_edit(directory);
        }
        Ok(())
    }

    /// Sees to it that the directories above `path` are there after the undo.
    fn keep_parents(&mut self, path: &Path) -> Result<()> {
        let trees = &self.files.trees;
        for parent in path.ancestors().skip(1).take_while(|parent| trees.contains(parent)) {
            let planned = self.remainder.steps.get(parent).map(|step| &step.after);
            if planned.is_some_and(|after| is_directory(after.as_ref())) {
                continue;
            }
            if self.remainder.steps.remove(parent).is_some_and(|step| step.after.is_some()) {
                self.note_edit(parent);
            }
            if trees.stamp(parent)?.is_none() {
                let after = Some(Node::Directory(Attributes { mode: 0o755, mtime: Time::now() }));
                let step =
                    Step { before: None, after, stamp: None, role: Role::Plain, from_base: false };
                self.remainder.steps.insert(parent.into(), step);
            }
        }
        Ok(())
    }

    fn note_edit(&mut self, path: &Path) {
        self.remainder.note_edit(path);
    }
}
