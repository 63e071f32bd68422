//! Where a path leads on the host, and where it will lead once the changes are applied.

use std::ffi::OsString;
use std::fs;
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
    follow(directory, target, |path| target_of(draft, path), |_| {})
}

/// All that decides what the absolute `path` is on the host now: each symlink on the way, each
/// directory that the way climbs out of, as `directory/..`, and the end.
pub(super) fn way_on_host(path: &Path) -> Vec<PathBuf> {
    let mut way = Vec::new();
    let end = follow(Path::new("/"), path, |path| fs::read_link(path).ok(), |turn| way.push(turn));
    way.extend(end);
    way
}

fn follow(
    directory: &Path,
    target: &Path,
    target_of: impl Fn(&Path) -> Option<PathBuf>,
    mut turns_at: impl FnMut(PathBuf),
) -> Option<PathBuf> {
    let parts =
        |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect();
    let (mut place, mut pending, mut links): (_, Vec<OsString>, _) =
        (directory.to_owned(), parts(target), 0);
    for _ in 0..MAX_NAMES {
        let Some(name) = pending.pop() else { return Some(place) };
        if name == ".." {
            turns_at(place.join(name));
            place.pop();
        } else if name != "." {
            place.push(name);
            if let Some(target) = target_of(&place) {
                turns_at(place.clone());
                links = Some(links + 1).filter(|&links| links <= MAX_LINKS)?;
                place.pop();
                pending.extend::<Vec<_>>(parts(&target));
            }
        }
    }
    Some("/".into())
}

/// Whether `target` climbs out of a directory which it first entered. A later run could put a
/// symlink there, and so bend it.
pub(super) fn climbs_back(target: &Path) -> bool {
    let mut inward = target.components().skip_while(|part| !matches!(part, Component::Normal(_)));
    inward.any(|part| part == Component::ParentDir)
}

/// Like [`resolve`], for a target that the guest chose. One that [`climbs_back`] is refused.
pub(super) fn resolve_untrusted(
    draft: &Draft<'_>,
    directory: &Path,
    target: &Path,
) -> Option<PathBuf> {
    if climbs_back(target) { None } else { resolve(draft, directory, target) }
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
