//! Refs are compared by value, since either side may have packed or unpacked them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use awf_changes::{Attributes, Time};

use super::MAX_FILE_BYTES;
use crate::apply::plan::{Change, Draft, Inputs, Standing};
use crate::apply::{Role, Side};
use crate::error::Result;
use crate::node::{Node, is_directory};
use crate::path::{HostPath, below, from_bytes};

pub(super) type Values = BTreeMap<PathBuf, Vec<u8>>;

pub(super) const CHECKED_OUT: &str = "this branch is checked out in another work tree";

/// Whether the walk saw which refs were packed at launch.
pub(super) fn are_known(draft: &Draft<'_>, directory: &Path) -> bool {
    let (base, packed) = (draft.inputs.base, directory.join("packed-refs"));
    !base.entries.contains_key(&*packed) || base.copy(&packed).is_some()
}

/// Where the host has touched the same refs as the guest, or the guest has moved a branch that is
/// `checked_out` elsewhere, replaces the guest's changes to ref files by those that give each ref
/// its right value.
pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    directory: &Path,
    checked_out: &BTreeSet<HostPath>,
) -> Result<()> {
    let Inputs { files, base, options, .. } = draft.inputs;
    let (loose, packed) = (directory.join("refs"), directory.join("packed-refs"));
    if !are_known(draft, directory) {
        return Ok(());
    }
    let base_packed = unpack(directory, base.copy(&packed).unwrap_or_default());
    let guest_packed =
        guest_file(draft, &packed)?.map(|text| unpack(directory, &text.unwrap_or_default()));
    let guest_packed = guest_packed.as_ref().unwrap_or(&base_packed);

    let changed =
        below(&draft.changes, &loose).filter(|(_, change)| !is_directory(change.after.as_ref()));
    let mut names: BTreeSet<_> = changed.map(|(path, _)| path.to_path_buf()).collect();
    let repacked = base_packed.keys().chain(guest_packed.keys());
    names
        .extend(repacked.filter(|name| base_packed.get(*name) != guest_packed.get(*name)).cloned());
    let mut moved = BTreeMap::new();
    for branch in checked_out.iter().filter(|branch| branch.starts_with(&loose)) {
        if names.contains(&branch.0) || draft.changes.contains_key(branch) {
            let guest = final_value(draft, directory, branch)?;
            if guest != value(base.copy(branch), base_packed.get(&branch.0)) {
                names.insert(branch.0.clone());
                moved.insert(&branch.0, guest);
            }
        }
    }
    let mut touched = !moved.is_empty();
    for path in names.iter().chain([&packed]) {
        touched |= !base.is_untouched(path, files.trees.stamp(path)?.as_ref());
    }
    if names.is_empty() || !touched {
        return Ok(());
    }

    let packed_now = files.trees.stamp(&packed)?;
    let host_text = files.trees.read(&packed, MAX_FILE_BYTES).unwrap_or_default();
    let host_packed = unpack(directory, &host_text);
    let (mut updates, mut deleted) = (Vec::new(), BTreeSet::new());
    for name in &names {
        let base_loose = base.copy(name).map(<[u8]>::to_vec);
        let known = base_loose.is_some()
            || base.entries.get(&**name).is_none_or(|seen| seen.stamp.is_directory());
        let stamp = files.trees.stamp(name)?;
        let guest_loose = guest_file(draft, name)?.unwrap_or_else(|| base_loose.clone());
        let guest = moved
            .get(name)
            .cloned()
            .unwrap_or_else(|| value(guest_loose.as_deref(), guest_packed.get(name)));
        let host = value(files.trees.read(name, MAX_FILE_BYTES).as_deref(), host_packed.get(name));
        let original = value(base_loose.as_deref(), base_packed.get(name));
        let conflict = !known || host != original;
        // What the host fetched from a remote is as good as what the guest did.
        if guest == host
            || (known && guest == original)
            || (conflict && name.starts_with(loose.join("remotes")))
        {
            continue;
        }
        // A ref below a branch can exist only once that branch is gone.
        if moved.keys().any(|branch| name.starts_with(branch)) {
            let path = if draft.changes.contains_key(&**name) { name } else { &packed };
            if !draft.is_named(path) {
                let after = match draft.changes.get(&*packed) {
                    Some(change) if *path == packed => change.after.clone(),
                    _ => guest.as_deref().map(loose_file),
                };
                draft.plan.withheld.insert(HostPath(path.clone()), (after, CHECKED_OUT.into()));
                continue;
            }
        }
        if guest.is_none() && (!conflict || options.take == Some(Side::Guest)) {
            deleted.insert(name);
        }
        let standing = if conflict {
            Standing::Conflict("this ref moved on both sides")
        } else {
            Standing::Reconciled(stamp)
        };
        let written = draft.changes.get(&**name).and_then(|change| change.after.clone());
        let written = written.filter(|node| matches!(node, Node::File { .. }));
        let after = written.or_else(|| guest.as_deref().map(loose_file));
        updates.push((name, Change { after, standing, role: Role::Locked }));
    }

    draft.changes.retain(|path, _| !path.starts_with(&loose) && **path != *packed);
    for (name, change) in updates {
        for parent in
            name.ancestors().skip(1).take_while(|parent| *parent != loose && change.after.is_some())
        {
            if files.trees.stamp(parent)?.is_none() {
                let made = Node::Directory(Attributes { mode: 0o755, mtime: Time::now() });
                draft.changes.insert(parent.into(), Change::new(Some(made)));
            }
        }
        if let (Standing::Conflict(reason), None, None) =
            (change.standing, &change.after, files.trees.stamp(name)?)
        {
            // No file stands for this ref on either side, so no step can report it.
            draft.plan.conflicts.insert(HostPath(name.clone()), reason);
            draft.plan.blocked |= options.take.is_none();
        }
        draft.changes.insert(HostPath(name.clone()), change);
    }
    if deleted.iter().any(|name| host_packed.contains_key(*name)) {
        let after = Some(file(without(directory, &host_text, &deleted)));
        let change =
            Change { after, standing: Standing::Reconciled(packed_now), role: Role::PackedRefs };
        draft.changes.insert(HostPath(packed), change);
    }
    Ok(())
}

/// A loose ref stands before a packed one.
pub(super) fn value(loose: Option<&[u8]>, packed: Option<&Vec<u8>>) -> Option<Vec<u8>> {
    loose.map(|text| text.trim_ascii().to_vec()).or_else(|| packed.cloned())
}

/// The value that the guest left a ref with, even if its `packed-refs` is not part of this plan.
fn final_value(draft: &Draft<'_>, directory: &Path, name: &Path) -> Result<Option<Vec<u8>>> {
    let Inputs { files, base, set, .. } = draft.inputs;
    let packed = directory.join("packed-refs");
    let text = match set.entries.get(&*packed).map(|entry| &entry.node) {
        Some(Some(node)) => files.bytes(&packed, node, MAX_FILE_BYTES)?,
        Some(None) => None,
        None => base.copy(&packed).map(<[u8]>::to_vec),
    };
    let loose = guest_file(draft, name)?.unwrap_or_else(|| base.copy(name).map(<[u8]>::to_vec));
    Ok(value(loose.as_deref(), unpack(directory, &text.unwrap_or_default()).get(name)))
}

/// `None` if the guest left the file alone, and `Some(None)` if it is no file any more.
fn guest_file(draft: &Draft<'_>, path: &Path) -> Result<Option<Option<Vec<u8>>>> {
    let read = |node| draft.inputs.files.bytes(path, node, MAX_FILE_BYTES);
    let entry = draft.changes.get(path).map(|change| change.after.as_ref());
    entry.map(|after| after.map_or(Ok(None), read)).transpose()
}

pub(super) fn loose_file(value: &[u8]) -> Node {
    file([value, b"\n"].concat())
}

fn file(bytes: Vec<u8>) -> Node {
    Node::inline(Attributes { mode: 0o644, mtime: Time::now() }, bytes)
}

/// The path that a line of `packed-refs` would have as a loose ref, and its value.
fn parse_line<'a>(directory: &Path, line: &'a [u8]) -> Option<(PathBuf, &'a [u8])> {
    let line = line.trim_ascii_end();
    let (value, name) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    let name = name.strip_prefix(b" refs/")?;
    let is_valid = |part: &[u8]| {
        !part.is_empty()
            && part[0] != b'.'
            && !part.ends_with(b".lock")
            && !part.iter().any(u8::is_ascii_control)
    };
    let valid =
        value.iter().all(u8::is_ascii_hexdigit) && name.split(|&byte| byte == b'/').all(is_valid);
    valid.then(|| (directory.join("refs").join(from_bytes(name)), value))
}

pub(super) fn unpack(directory: &Path, text: &[u8]) -> Values {
    let lines = text.split(|&byte| byte == b'\n').filter_map(|line| parse_line(directory, line));
    lines.map(|(name, value)| (name, value.to_vec())).collect()
}

/// `packed-refs` without these refs and the `^` lines that follow them.
pub(super) fn without(directory: &Path, text: &[u8], deleted: &BTreeSet<&PathBuf>) -> Vec<u8> {
    let mut dropping = false;
    let kept = text.split_inclusive(|&byte| byte == b'\n').filter(|line| {
        if !line.starts_with(b"^") {
            dropping = parse_line(directory, line).is_some_and(|(name, _)| deleted.contains(&name));
        }
        !dropping
    });
    kept.flatten().copied().collect()
}
