//! The versions of git's files that the guest sees in place of the real ones.

use std::path::{Path, PathBuf};

use serde_bytes::ByteBuf;

use super::layout::is_git;
use super::settings::{MAX_CONFIG_BYTES, included, without_logins, without_secrets};
use super::{Index, MAX_FILE_BYTES, config, with_inner_directories};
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
    let mut seen = Vec::new();
    while let Some(file) = queue.pop() {
        let Some(file) = shared(&file).filter(|file| !seen.contains(file) && !setup.hides(file))
        else {
            continue;
        };
        seen.push(file.clone());
        let Some(text) = read_anywhere(&file, MAX_FILE_BYTES) else { continue };
        let settings = config::parse(&text);
        for setting in settings.iter().flatten() {
            queue.extend(included(&file, setting, None));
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
    setup.overrides.extend(sparse_index(&roots[0], setup));
}

/// Whether the text of a settings file holds something that the guest should not see.
pub(super) fn has_secrets(text: &[u8]) -> bool {
    config::parse(text).is_some_and(|settings| without_secrets(&settings) != settings)
}

/// Whether the guest lacks this tracked file through no deed of its own.
pub(super) fn is_out_of_sight(file: &Path, workspace: &Path, setup: &Setup) -> bool {
    !file.starts_with(workspace) || setup.hides(file)
}

/// The index with the files out of sight marked `skip-worktree`, as in a sparse checkout.
fn sparse_index(workspace: &Path, setup: &Setup) -> Option<(HostPath, ByteBuf)> {
    let (directory, work_tree) = setup.repository.as_ref()?;
    let path = directory.join("index");
    if (**work_tree == *workspace && setup.hidden.is_empty()) || setup.hides(&path) {
        return None;
    }
    let common = directory.ancestors().find(|path| path.join("objects").is_dir())?;
    let hash_bytes =
        super::index::hash_bytes(&read_anywhere(&common.join("config"), MAX_CONFIG_BYTES)?);
    let mut index = Index::parse(&read_anywhere(&path, MAX_FILE_BYTES)?, hash_bytes)?;
    let marked = index.skip_where(|file| is_out_of_sight(&work_tree.join(file), workspace, setup));
    (marked && !index.is_split()).then(|| (HostPath(path), ByteBuf::from(index.to_bytes())))
}
