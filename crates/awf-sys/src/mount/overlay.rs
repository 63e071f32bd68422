//! Prepares an overlay's private layers and mounts it.

use super::{Builder, INERT, Staged, new};
use crate::Context;
use crate::fs::{fd_path, locate};
use crate::view::{Bind, Overlay};
use rustix::fs::{CWD, FileType, Mode};
use std::collections::BTreeSet;
use std::fs::{self, File, FileTimes};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

impl Builder<'_> {
    pub(super) fn overlay(&mut self, overlay: &Overlay) -> io::Result<OwnedFd> {
        let (upper, work) = (overlay.upper(), overlay.store.join("work"));
        self.create_directory(&upper)?;
        fs::create_dir(&work)?;
        self.imitate(overlay, Path::new(""), &upper)?;

        let mut lowers = Vec::new();
        if let Some(layer) = overlay.patch_layer() {
            self.write_patches(overlay, &layer)?;
            lowers.push(locate(&layer)?);
        }
        let mut staged = Vec::new();
        for layer in &overlay.layers {
            if overlay.ids.is_some() {
                let mapped = self.bind(&Bind { ids: overlay.ids, ..Bind::read_only(layer) })?;
                lowers.push(mapped.try_clone()?);
                staged.push(Staged::new(mapped)?);
            } else {
                lowers.push(locate(layer.as_ref())?);
            }
        }

        // By descriptor, since option strings give commas, colons and backslashes a meaning.
        let name = |fd: &OwnedFd| fd_path(fd).display().to_string();
        let (upper, work) = (locate(&upper)?, locate(&work)?);
        let lowerdir = lowers.iter().map(name).collect::<Vec<_>>().join(":");
        let (upperdir, workdir) = (name(&upper), name(&work));
        let mut options = vec![
            ("lowerdir", lowerdir.as_str()),
            ("upperdir", &upperdir),
            ("workdir", &workdir),
            ("index", "off"),
            ("metacopy", "off"),
            if overlay.rootless { ("userxattr", "") } else { ("redirect_dir", "on") },
        ];
        options.extend(overlay.volatile.then_some(("volatile", "")));
        let (lower, store) = (overlay.layers[0].display(), overlay.store.display());
        let mounted =
            new("overlay", &options, INERT).to(format_args!("layer {store} on {lower}"))?;
        staged.into_iter().rev().try_for_each(Staged::remove)?;
        Ok(mounted)
    }

    fn write_patches(&self, overlay: &Overlay, layer: &Path) -> io::Result<()> {
        let parents = overlay.patches.iter().flat_map(|patch| patch.path.ancestors().skip(1));
        let parents: BTreeSet<&Path> = parents.collect();
        for parent in &parents {
            self.create_directory(&layer.join(parent))?;
        }
        for patch in &overlay.patches {
            let path = layer.join(&patch.path);
            if let Some(contents) = &patch.contents {
                fs::write(&path, contents)?;
                self.imitate(overlay, &patch.path, &path)?;
            } else {
                // Device 0:0 is overlayfs's whiteout.
                rustix::fs::mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0)?;
            }
        }
        let mut parents = parents.iter();
        parents.try_for_each(|dir| self.imitate(overlay, dir, &layer.join(dir)))
    }

    /// An overlay shows the attributes of its top layer, so `copy` takes those of `path`.
    fn imitate(&self, overlay: &Overlay, path: &Path, copy: &Path) -> io::Result<()> {
        use std::os::unix::fs::PermissionsExt;
        self.give(copy)?;
        let file = File::open(copy)?;
        let mut layers = overlay.layers.iter();
        match layers.find_map(|layer| Path::new(layer).join(path).symlink_metadata().ok()) {
            Some(original) => {
                file.set_times(FileTimes::new().set_modified(original.modified()?))?;
                file.set_permissions(original.permissions())
            }
            None if file.metadata()?.is_dir() => Ok(()),
            None => file.set_permissions(fs::Permissions::from_mode(0o644)),
        }
    }
}
