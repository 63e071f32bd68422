//! Lays a run's changes over the dependencies that its guest started with.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use awf_changes::{Attributes, MAX_DEPTH};
use rustix::fs::{AtFlags, CWD};

use super::{Dependencies, Kept, has_changed};
use crate::apply::plan::Inputs;
use crate::content::Content;
use crate::disk::{remove_any, times};
use crate::error::{During, Result};
use crate::node::{Blob, Node};
use crate::path::{HostPath, below};

impl Dependencies {
    /// Keeps each of `roots` as the guest left it. Returns those that have changed on the host, or
    /// in another run, and so are not kept.
    pub fn keep(&mut self, inputs: Inputs<'_>, roots: &[HostPath]) -> Result<Vec<HostPath>> {
        // Until the list is stored again, it does not name what may be half written.
        let earlier: Vec<_> = roots.iter().map(|root| self.kept.remove(root)).collect();
        self.store_list()?;
        let mut outdated = Vec::new();
        for (root, earlier) in roots.iter().zip(earlier) {
            if let Some(kept) = self.keep_one(inputs, root, earlier, &mut outdated)? {
                self.kept.retain(|path, _| !path.starts_with(&**root));
                self.kept.insert(root.clone(), kept);
            }
        }
        self.save().map(|()| outdated)
    }

    fn keep_one(
        &self,
        inputs: Inputs<'_>,
        root: &HostPath,
        earlier: Option<Kept>,
        outdated: &mut Vec<HostPath>,
    ) -> Result<Option<Kept>> {
        let Inputs { files, setup, base, set, run_id, launch, .. } = inputs;
        if earlier.as_ref().is_some_and(|kept| kept.runs.iter().any(|id| id == run_id)) {
            return Ok(earlier);
        }
        let Some(change) = set.entries.get(root) else { return Ok(None) };
        let version = setup.grafts.get(root);
        let host_inode = match version {
            Some(_) => files.trees.stamp(root)?.map(|stamp| stamp.inode),
            None => base.entries.get(root).map(|seen| seen.stamp.inode),
        };
        let mut kept = match earlier {
            Some(kept) if Some(&kept.version) == version => kept,
            _ if version.is_some() && !change.clears || has_changed(root, launch, host_inode) => {
                outdated.push(root.clone());
                return Ok(earlier);
            }
            _ => {
                let slot = fastrand::u64(..);
                fs::create_dir(self.slot(slot)).during("create", &self.slot(slot))?;
                if !change.clears
                    && files.trees.stamp(root)?.is_some_and(|stamp| stamp.is_directory())
                {
                    link_tree(root, &self.source(root, slot), 0).during("keep", root)?;
                }
                Kept { slot, version: 0, since: launch, host_inode, runs: Vec::new() }
            }
        };
        let top = self.source(root, kept.slot);
        for (path, change) in [(root, change)].into_iter().chain(below(&set.entries, root)) {
            let target = top
                .iter()
                .chain(path.strip_prefix(&**root).unwrap_or(path))
                .collect::<std::path::PathBuf>();
            let is_same_file = matches!(change.node, Some(Node::File { blob: Blob::InPlace, .. }));
            // Nothing is ever written through a symlink: each directory is made before its entries.
            if !is_same_file
                && (change.clears || !target.symlink_metadata().is_ok_and(|it| it.is_dir()))
            {
                remove_any(&target)?;
            }
            if let Some(node) = &change.node {
                write(inputs, path, node, &target).during("keep", path)?;
            }
        }
        kept.version = fastrand::u64(..);
        kept.runs.push(run_id.to_owned());
        Ok(Some(kept))
    }
}

fn write(inputs: Inputs<'_>, path: &Path, node: &Node, target: &Path) -> io::Result<()> {
    let files = inputs.files;
    match node {
        Node::Directory(_) => {
            return fs::DirBuilder::new().recursive(true).mode(0o755).create(target);
        }
        Node::Symlink { target: destination, .. } => return symlink(destination, target),
        Node::Special => return Ok(()),
        Node::File { blob: Blob::Moved(number), .. } => {
            fs::hard_link(files.moved(*number), target)?
        }
        Node::File { blob: Blob::InPlace, .. } => {
            // It may be a link to the host's own file, whose mode and time must stay.
            let content = Content::of(File::open(target)?)?;
            fs::remove_file(target)?;
            content.copy_to(&File::create_new(target)?)?;
        }
        Node::File { size, blob, .. } => {
            files.content(path, *size, blob)?.copy_to(&File::create_new(target)?)?
        }
    }
    if rustix::process::geteuid().is_root() {
        let (user, group) = files.trees.owner(path)?;
        lchown(target, Some(user.as_raw()), Some(group.as_raw()))?;
    }
    let Attributes { mode, mtime } = node.attributes();
    fs::set_permissions(target, PermissionsExt::from_mode(mode))?;
    Ok(rustix::fs::utimensat(CWD, target, &times(mtime), AtFlags::empty())?)
}

/// What the guest could not read is left out, as it was from the snapshot.
fn link_tree(from: &Path, to: &Path, depth: usize) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from).into_iter().flatten() {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        let kind = entry.file_type()?;
        if kind.is_dir() && depth < MAX_DEPTH {
            link_tree(&source, &target, depth + 1)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else if kind.is_file()
            && fs::hard_link(&source, &target).is_err()
            && let Ok(file) = File::open(&source)
        {
            let metadata = file.metadata()?;
            let copy = File::create_new(&target)?;
            Content::of(file)?.copy_to(&copy)?;
            copy.set_modified(metadata.modified()?)?;
            copy.set_permissions(metadata.permissions())?;
        }
    }
    Ok(())
}
