//! Where a path will lead once the changes are applied.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use crate::apply::plan::Draft;
use crate::node::Node;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;
/// A way with more names than this is not followed, and counts as leading out of the trees.
const MAX_NAMES: usize = 1024;

/// Follows `target` from `directory` through the symlinks that the trees will hold. Outside the
/// trees it goes by the names alone. `None` for a loop.
pub(super) fn resolve(draft: &Draft<'_>, directory: &Path, target: &Path) -> Option<PathBuf> {
    let parts =
        |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect();
    let (mut place, mut pending, mut links): (_, Vec<OsString>, _) =
        (directory.to_owned(), parts(target), 0);
    for _ in 0..MAX_NAMES {
        let Some(name) = pending.pop() else { return Some(place) };
        if name == ".." {
            place.pop();
        } else if name != "." {
            place.push(name);
            if let Some(target) = target_of(draft, &place) {
                links = Some(links + 1).filter(|&links| links <= MAX_LINKS)?;
                place.pop();
                pending.extend::<Vec<_>>(parts(&target));
            }
        }
    }
    Some("/".into())
}

/// Like [`resolve`], for a target that the guest chose. One that climbs out of a directory which
/// it first entered is refused: a later run could put a symlink there, and so bend it.
pub(super) fn resolve_untrusted(
    draft: &Draft<'_>,
    directory: &Path,
    target: &Path,
) -> Option<PathBuf> {
    let mut inward = target.components().skip_while(|part| !matches!(part, Component::Normal(_)));
    if inward.any(|part| part == Component::ParentDir) {
        return None;
    }
    resolve(draft, directory, target)
}

fn target_of(draft: &Draft<'_>, path: &Path) -> Option<PathBuf> {
    let trees = &draft.inputs.files.trees;
    let target = |node: &Node| match node {
        Node::Symlink { target, .. } => Some(PathBuf::from(target)),
        _ => None,
    };
    match draft.changes.get(path) {
        Some(change) => target(change.after.as_ref()?),
        None if trees.contains(path) => target(&trees.current(path).ok()??.1),
        None => None,
    }
}
