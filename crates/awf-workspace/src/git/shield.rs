//! The versions of git's files that the guest sees in place of the real ones.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_bytes::ByteBuf;

use super::index::hash_bytes;
use super::layout::is_git;
use super::settings::{MAX_CONFIG_BYTES, included, without_logins, without_secrets};
use super::{Index, Layout, MAX_FILE_BYTES, config, with_inner_directories};
use crate::path::{HostPath, from_bytes};
use crate::record::Setup;
use crate::trees::read_anywhere;

/// Keeps the credentials of these repositories from the guest, and keeps git there from taking
/// the files that it cannot see for deleted.
pub(crate) fn shield(roots: &[PathBuf], git_directories: Vec<PathBuf>, setup: &mut Setup) {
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
            .filter(|path| roots.iter().any(|root| path.starts_with(root) && path != root))
    };
    let mut seen = BTreeSet::new();
    while let Some(file) = queue.pop() {
        let Some(file) = shared(&file).filter(|file| !seen.contains(file) && !setup.hides(file))
        else {
            continue;
        };
        seen.insert(file.clone());
        let Some(text) = read_anywhere(&file, MAX_FILE_BYTES) else { continue };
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
            let mut text = Vec::new();
            config::render(&public, &mut text);
            setup.overrides.push((HostPath(file), ByteBuf::from(text)));
        }
    }
    for layout in partly_seen(&roots[0], setup) {
        if roots.iter().any(|root| layout.directory.starts_with(root)) {
            mark_index(&layout, &roots[0], setup);
        }
    }
}

/// Whether the guest lacks this tracked file through no deed of its own.
pub(super) fn is_out_of_sight(file: &Path, workspace: &Path, setup: &Setup) -> bool {
    !file.starts_with(workspace) || setup.hides(file)
}

/// The work trees of which the guest sees only a part, outermost first.
fn partly_seen(workspace: &Path, setup: &Setup) -> Vec<Layout> {
    let above_hidden = setup.hidden.iter().flat_map(|path| path.ancestors().skip(1));
    let mut roots: BTreeSet<_> = above_hidden.filter(|root| root.starts_with(workspace)).collect();
    roots
        .extend(setup.repository.iter().map(|(_, root)| &**root).filter(|root| *root != workspace));
    roots.into_iter().filter_map(Layout::at).collect()
}

/// Gives the guest an index with the files out of sight marked `skip-worktree`, as in a sparse
/// checkout.
fn mark_index(layout: &Layout, workspace: &Path, setup: &mut Setup) {
    let Layout { work_tree, directory, common } = layout;
    let path = HostPath(directory.join("index"));
    if setup.hides(&path) || setup.marked_indexes.contains_key(&path) {
        return;
    }
    let settings = read_anywhere(&common.join("config"), MAX_CONFIG_BYTES).unwrap_or_default();
    let read = |name: &str| read_anywhere(&directory.join(name), MAX_FILE_BYTES);
    let index =
        read("index").and_then(|bytes| Index::parse_whole(&bytes, hash_bytes(&settings), read));
    if let Some(mut index) = index
        && index.skip_where(|file| is_out_of_sight(&work_tree.join(file), workspace, setup))
    {
        setup.overrides.push((path.clone(), ByteBuf::from(index.to_bytes())));
        setup.marked_indexes.insert(path, HostPath(work_tree.clone()));
    }
}
