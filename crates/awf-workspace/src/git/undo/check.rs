//! An undo must leave a sound repository, though the user may have pruned or switched since.

use std::collections::BTreeSet;
use std::path::Path;

use awf_changes::{Attributes, Time};

use crate::apply::journal::Remainder;
use crate::apply::{Role, Step};
use crate::baseline::Base;
use crate::content::Files;
use crate::error::Result;
use crate::git::fetch::Supply;
use crate::git::index::hash_bytes;
use crate::git::objects::{Id, loose_path, parse_id};
use crate::git::pointers::Reach;
use crate::git::refs::{self, Refs, Value};
use crate::git::{File, Index, MAX_FILE_BYTES, reftable};
use crate::node::Node;
use crate::path::{HostPath, below, take_subtree};

pub(crate) fn check_undo(files: &Files, base: &Base, remainder: &mut Remainder) -> Result<()> {
    for directory in &base.git_directories {
        if below(&remainder.steps, directory).next().is_some()
            && files.trees.stamp(&directory.join("HEAD"))?.is_some()
        {
            let common = Reach::Within(&files.trees).common_directory(directory);
            check_head(files, base, directory, &common, remainder);
            restore_objects(files, directory, &common, remainder)?;
        }
    }
    Ok(())
}

/// The run's files and index belong to the branch that it left checked out.
fn check_head(
    files: &Files,
    base: &Base,
    directory: &Path,
    common: &Path,
    remainder: &mut Remainder,
) {
    let head = directory.join("HEAD");
    let branch = |text: &[u8]| match Value::parse(text) {
        Value::Symbolic(name) => Some(refs::path_of(common, &name)),
        _ => None,
    };
    let (Some(at_launch), Some(now)) = (base.copy(&head), files.trees.read(&head, MAX_FILE_BYTES))
    else {
        return;
    };
    if at_launch == now || remainder.steps.contains_key(&*head) {
        return;
    }
    if branch(at_launch).is_some_and(|branch| remainder.steps.contains_key(&*branch)) {
        remainder.note_edit(&head);
    }
    if let Some(branch) = branch(&now).filter(|branch| remainder.steps.contains_key(&**branch)) {
        // Its directories stay with it.
        remainder.steps.retain(|path, step| {
            !(branch.starts_with(&**path) && (**path == branch || step.after.is_none()))
        });
        remainder.note_edit(&branch);
    }
}

/// Puts back the objects that the restored files name. A file that needs a lost one stays as it is.
fn restore_objects(
    files: &Files,
    directory: &Path,
    common: &Path,
    remainder: &mut Remainder,
) -> Result<()> {
    let hash_bytes =
        hash_bytes(&files.trees.read(&common.join("config"), MAX_FILE_BYTES).unwrap_or_default());
    let mut supply = Supply::open(files, common, hash_bytes);
    let mut lost = Vec::new();
    for (path, step) in below(&remainder.steps, directory) {
        let file = File::at(path.strip_prefix(directory).unwrap_or(path));
        let Some(node) = step.after.as_ref().filter(|_| file.is_inspected()) else { continue };
        let Some(text) = files.bytes(path, node, MAX_FILE_BYTES)? else { continue };
        let named = named_objects(files, path, file, &text, hash_bytes);
        if !named.iter().all(|id| supply.provide(id, &BTreeSet::new(), false)) {
            lost.push((path.clone(), file));
        }
    }
    for (path, file) in lost {
        let stack = directory.join(reftable::DIRECTORY);
        take_subtree(&mut remainder.steps, if file == File::Reftable { &stack } else { &path });
        if file != File::Log {
            remainder.note_edit(&path);
        }
    }
    for (id, node) in supply.take_restored() {
        let path = loose_path(&common.join("objects"), &id);
        let new = |after| Step {
            before: None,
            after: Some(after),
            stamp: None,
            role: Role::Object,
            from_base: false,
        };
        if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
            remainder.steps.insert(
                parent.into(),
                new(Node::Directory(Attributes { mode: 0o755, mtime: Time::now() })),
            );
        }
        remainder.steps.insert(HostPath(path), new(node));
    }
    Ok(())
}

fn named_objects(
    files: &Files,
    path: &Path,
    file: File,
    text: &[u8],
    hash_bytes: usize,
) -> BTreeSet<Id> {
    match file {
        File::Index => {
            let beside = |name: &str| files.trees.read(&path.with_file_name(name), MAX_FILE_BYTES);
            let current =
                beside("index").and_then(|bytes| Index::parse_whole(&bytes, hash_bytes, beside));
            let restored = Index::parse(text, hash_bytes);
            restored
                .iter()
                .flat_map(|index| index.objects_beyond(current.as_ref()))
                .map(Vec::from)
                .collect()
        }
        File::Reftable => {
            let mut refs = Refs::new();
            reftable::read_table(text, &mut refs);
            refs.into_values()
                .filter_map(|value| if let Value::Object(id) = value { Some(id) } else { None })
                .collect()
        }
        File::Head | File::Ref | File::PackedRefs | File::Log => {
            let lines = text.split(|&byte| byte == b'\n');
            let words = lines.flat_map(|line| line.split(|&byte| byte == b' ').take(2));
            words
                .filter_map(|word| parse_id(word, hash_bytes))
                .filter(|id| id.iter().any(|&byte| byte != 0))
                .collect()
        }
        _ => BTreeSet::new(),
    }
}
