//! A stack of reftables comes back whole or not at all: its list and its tables need each other.

use std::collections::BTreeSet;
use std::path::Path;

use crate::apply::plan::{Change, Draft, Inputs, Standing};
use crate::apply::{Role, Side};
use crate::error::Result;
use crate::git::{MAX_FILE_BYTES, reftable};
use crate::node::Node;
use crate::path::{HostPath, bytes};

const BOTH_CHANGED: &str = "refs changed on both sides; one side's reftables are taken whole";
const BROKEN: &str = "reftables that are incomplete or malformed";
const CHECKED_OUT: &str = "these reftables move a ref that is checked out in another work tree";

/// Checks the guest's changes to the stack of a git directory, if the host has one there.
/// The refs that are `checked_out` elsewhere must keep the values that the host has for them.
pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    directory: &Path,
    checked_out: &BTreeSet<HostPath>,
) -> Result<()> {
    let Inputs { files, base, options, .. } = draft.inputs;
    let stack = directory.join(reftable::DIRECTORY);
    let list = stack.join(reftable::LIST);
    let on_host = |name: &Path| files.trees.read(&stack.join(name), MAX_FILE_BYTES);
    let Some(host_list) = draft.changes.get(&*stack).and_then(|_| on_host(reftable::LIST.as_ref()))
    else {
        return Ok(());
    };
    let host_changed = !base.is_untouched(&list, files.trees.stamp(&list)?.as_ref())
        && base.copy(&list) != Some(&host_list);
    if let Some(change) = draft.changes.get_mut(&*list).filter(|_| host_changed) {
        change.standing = Standing::Conflict(BOTH_CHANGED);
        if options.take != Some(Side::Guest) {
            draft.changes.retain(|path, _| path.parent() != Some(&stack) || **path == list);
            return Ok(());
        }
        restore_compacted(draft, &stack)?;
    }

    // The old tables go only once the list no longer names them.
    for (path, change) in &mut draft.changes {
        if change.role == Role::Locked && path.parent() == Some(&stack) {
            change.role = Role::PackedRefs;
        }
    }

    let names = checked_out.iter().filter_map(|path| path.strip_prefix(directory).ok()).map(bytes);
    let planned = |name: &Path| planned(draft, &stack.join(name));
    let reason = if names.clone().next().is_some() {
        match reftable::look_up(names.clone(), planned) {
            None => Some(BROKEN),
            values => (values != reftable::look_up(names, on_host)).then_some(CHECKED_OUT),
        }
    } else {
        // Without a list, the guest has moved the refs to another format.
        planned(reftable::LIST.as_ref())
            .filter(|list| !is_whole(draft, &stack, list))
            .and(Some(BROKEN))
    };
    if let Some(reason) = reason {
        draft.withhold(&stack, reason);
    }
    Ok(())
}

/// Puts back the tables that the guest's list names, and that git on the host has merged away.
fn restore_compacted(draft: &mut Draft<'_>, stack: &Path) -> Result<()> {
    let Inputs { files, base, .. } = draft.inputs;
    let list = planned(draft, &stack.join(reftable::LIST)).unwrap_or_default();
    for path in reftable::tables(&list).unwrap_or_default().iter().map(|name| stack.join(name)) {
        if let Some((seen, copy)) = base.entries.get(&*path).zip(base.copy(&path))
            && files.trees.stamp(&path)?.is_none()
        {
            let after = Some(Node::inline(seen.stamp.attributes, copy.to_vec()));
            let change = Change { after, standing: Standing::Reconciled(None), role: Role::Locked };
            draft.changes.entry(HostPath(path)).or_insert(change);
        }
    }
    Ok(())
}

fn is_whole(draft: &Draft<'_>, stack: &Path, list: &[u8]) -> bool {
    let is_there = |path: &Path| match draft.changes.get(path) {
        Some(change) => matches!(change.after, Some(Node::File { .. })),
        None => matches!(draft.inputs.files.trees.stamp(path), Ok(Some(_))),
    };
    reftable::tables(list).is_some_and(|all| all.iter().all(|name| is_there(&stack.join(name))))
}

/// What a file will hold once the draft is applied.
fn planned(draft: &Draft<'_>, path: &Path) -> Option<Vec<u8>> {
    let files = draft.inputs.files;
    match draft.changes.get(path) {
        Some(change) => files.bytes(path, change.after.as_ref()?, MAX_FILE_BYTES).ok()?,
        None => files.trees.read(path, MAX_FILE_BYTES),
    }
}
