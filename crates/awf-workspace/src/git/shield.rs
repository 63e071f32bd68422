//! The versions of git's files that the guest sees in place of the real ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_bytes::ByteBuf;

use super::index::hash_bytes;
use super::layout::is_git;
use super::settings::{MAX_CONFIG_BYTES, included, without_logins, without_secrets};
use super::{Index, Layout, MAX_FILE_BYTES, config, with_inner_directories};
use crate::path::{HostPath, PathMap, from_bytes};
use crate::record::Setup;
use crate::trees::read_anywhere;

/// Keeps the credentials of these repositories from the guest. Returns what it is to see of each
/// settings file, so that no later version with a credential takes that one's place.
pub(crate) fn shield(
    roots: &[HostPath],
    git_directories: Vec<PathBuf>,
    setup: &mut Setup,
) -> PathMap<Vec<u8>> {
    let mut shown = PathMap::new();
    let mut queue = Vec::new();
    for directory in with_inner_directories(git_directories) {
        if is_git(&directory) && directory.join("commondir").symlink_metadata().is_err() {
            setup.standalone.push(HostPath(directory.clone()));
        }
        queue.extend(["config", "config.worktree"].map(|name| directory.join(name)));
    }
    let shared = |path: &Path| {
        path.symlink_metadata().ok()?;
        path.canonicalize()
            .ok()
            .filter(|path| roots.iter().any(|root| path.starts_with(&**root) && **path != **root))
    };
    let mut seen = BTreeSet::new();
    while let Some(file) = queue.pop() {
        let Some(file) = shared(&file).filter(|file| !seen.contains(file) && !setup.hides(file))
        else {
            continue;
        };
        seen.insert(file.clone());
        let Some(mut text) = read_anywhere(&file, MAX_FILE_BYTES) else { continue };
        let settings = config::parse(&text);
        for setting in settings.iter().flatten() {
            queue.extend(included(&file, setting, setup.home.as_deref()));
            if setting.key.is("credential", "helper") || setting.key.is("http", "cookiefile") {
                // `store --file=PATH` keeps its passwords there, counted from the work tree.
                let last =
                    setting.text().rsplit(|byte| b" =".contains(byte)).next().unwrap_or_default();
                let work_tree = file.ancestors().nth(2).unwrap_or(&roots[0]);
                let store = shared(&work_tree.join(from_bytes(last))).filter(|path| path.is_file());
                setup.hidden.extend(store.map(HostPath));
            }
        }
        let public = without_secrets(settings.as_deref().unwrap_or_default());
        if settings.as_ref() != Some(&public) || without_logins(&text) != text {
            text.clear();
            config::render(&public, &mut text);
            setup.overrides.push((HostPath(file.clone()), ByteBuf::from(text.clone())));
        }
        shown.insert(HostPath(file), text);
    }
    shown
}

/// Whether the guest lacks this tracked file through no deed of its own.
pub(super) fn is_out_of_sight(file: &Path, workspace: &Path, setup: &Setup) -> bool {
    !file.starts_with(workspace) || setup.hides(file)
}

/// Notes the work trees of which the guest sees only a part, and returns them.
pub(crate) fn note_partly_seen(workspace: &Path, setup: &mut Setup) -> Vec<Layout> {
    let above_hidden = setup.hidden.iter().flat_map(|path| path.ancestors().skip(1));
    let mut roots: BTreeSet<_> = above_hidden.filter(|root| root.starts_with(workspace)).collect();
    roots
        .extend(setup.repository.iter().map(|(_, root)| &**root).filter(|root| *root != workspace));
    let mut layouts: Vec<_> = roots.into_iter().filter_map(Layout::at).collect();
    layouts.retain(|layout| is_shown(layout, workspace, setup));
    for Layout { work_tree, directory, .. } in &layouts {
        setup.marked_indexes.insert(HostPath(directory.join("index")), HostPath(work_tree.clone()));
    }
    layouts
}

/// The workspace's own work tree and those at `roots`, if the guest sees their indexes.
pub(crate) fn work_trees(workspace: &Path, roots: &[PathBuf], setup: &Setup) -> Vec<Layout> {
    let own = setup.repository.iter().map(|(_, root)| &**root);
    let roots: BTreeSet<_> = own.chain(roots.iter().map(PathBuf::as_path)).collect();
    roots
        .into_iter()
        .filter_map(Layout::at)
        .filter(|layout| is_shown(layout, workspace, setup))
        .collect()
}

fn is_shown(layout: &Layout, workspace: &Path, setup: &Setup) -> bool {
    let is_own =
        setup.repository.as_ref().is_some_and(|(directory, _)| **directory == layout.directory);
    (is_own || layout.directory.starts_with(workspace))
        && !setup.hides(&layout.directory.join("index"))
}

/// `read` gives a file of the git directory.
pub(crate) fn read_index(
    layout: &Layout,
    read: impl Fn(&Path) -> Option<Vec<u8>>,
) -> Option<Index> {
    let settings =
        read_anywhere(&layout.common.join("config"), MAX_CONFIG_BYTES).unwrap_or_default();
    let read = |name: &str| read(&layout.directory.join(name));
    Index::parse_whole(&read("index")?, hash_bytes(&settings), read)
}

/// The host's index with the files out of sight marked `skip-worktree`, as in a sparse checkout, so
/// that git in the guest does not take them for deleted. Also says whether there are any.
pub(crate) fn index_with_marks(
    layout: &Layout,
    workspace: &Path,
    setup: &Setup,
) -> Option<(Index, bool)> {
    let mut index = read_index(layout, |file| read_anywhere(file, MAX_FILE_BYTES))?;
    let sees_all = setup.hidden.is_empty() && layout.work_tree.starts_with(workspace);
    let is_marked = !sees_all
        && index.skip_where(|file| is_out_of_sight(&layout.work_tree.join(file), workspace, setup));
    Some((index, is_marked))
}
