//! A guest's disks and initramfs. The host writes them and never parses what a guest wrote.

use super::{Settings, VirtualMachine};
use crate::{Result, Sandbox};
use awf_protocol::message;
use awf_sys::view::{Bind, Source};
use awf_sys::{Context, Ids};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub const ROOT_MOUNT: &str = "/mnt/root";
pub const SCRATCH_MOUNT: &str = "/mnt/scratch";
const PLACEHOLDER_BYTES: u64 = 1 << 40;

#[derive(Clone)]
pub struct Disk {
    /// Its name in the VMM's API.
    pub id: String,
    /// Its path in the VMM's view.
    pub path: String,
    pub source: Source,
    pub writable: bool,
    filesystem: &'static str,
    mount_point: PathBuf,
}

impl Disk {
    fn new(id: &str, source: Source, filesystem: &'static str, mount_point: PathBuf) -> Self {
        let writable = matches!(source, Source::Bind(Bind { writable: true, .. }));
        Self {
            id: id.to_owned(),
            path: format!("/{id}.img"),
            source,
            writable,
            filesystem,
            mount_point,
        }
    }

    pub fn backed_by(&self, source: Source) -> Self {
        Self { source, ..self.clone() }
    }

    pub fn in_guest(&self, index: usize) -> message::Disk {
        let letter = ('a'..='z').nth(index).unwrap_or('?');
        message::Disk {
            device: format!("/dev/vd{letter}"),
            filesystem: self.filesystem.to_owned(),
            mount_point: self.mount_point.clone(),
            writable: self.writable,
            name: format!("{} image", self.id),
        }
    }
}

/// The root, the workspace, the scratch disk, then any git directories outside the workspace.
/// Their images are in `dir`.
pub fn list(vm: &VirtualMachine, dir: &Path, trees: usize) -> Vec<Disk> {
    let tree = |index| {
        let id = if index == 0 { "workspace".to_owned() } else { format!("git{index}") };
        Disk::new(
            &id,
            Source::Bind(Bind::read_only(tree_image(dir, index))),
            "erofs",
            tree_mount(index),
        )
    };
    let scratch = Source::Bind(Bind::writable(scratch_image(dir)));
    let root =
        Disk::new("rootfs", vm.rootfs.source(), vm.settings.root_filesystem, ROOT_MOUNT.into());
    let mut trees = (0..trees).map(tree);
    let mut disks: Vec<_> = [root].into_iter().chain(trees.next()).collect();
    disks.push(Disk::new("scratch", scratch, "ext4", SCRATCH_MOUNT.into()));
    disks.extend(trees);
    disks
}

pub fn tree_mount(index: usize) -> PathBuf {
    format!("/mnt/tree-{index}").into()
}

fn tree_image(dir: &Path, index: usize) -> PathBuf {
    dir.join(format!("tree-{index}.erofs"))
}

fn scratch_image(dir: &Path) -> PathBuf {
    dir.join("scratch.ext4")
}

pub fn initramfs(sandbox: &Sandbox<'_>) -> PathBuf {
    sandbox.throwaway().join("initramfs.cpio")
}

pub fn create_scratch(vm: &VirtualMachine, sandbox: &Sandbox<'_>, owner: Ids) -> Result<()> {
    let image = scratch_image(&sandbox.transaction.scratch());
    vm.formatter.create(&image, vm.settings.disk_bytes)?;
    Ok(give(&image, owner)?)
}

/// An empty disk for the machine that a warm start restores. The guest goes on believing in
/// its size, and a file system does not mind spare room.
pub fn create_placeholder(path: &Path, owner: Ids) -> awf_sys::Result<()> {
    let created = File::create_new(path).and_then(|file| file.set_len(PLACEHOLDER_BYTES));
    created.to("create a placeholder disk")?;
    give(path, owner)
}

/// Whether the run's disks can take the place of placeholders.
pub fn fit_placeholders(settings: &Settings) -> bool {
    // Half is left for what an image adds to its files.
    settings.disk_bytes.max(settings.max_workspace_bytes) <= PLACEHOLDER_BYTES / 2
}

/// Puts the snapshot's images beside the scratch disk, where a recovery finds them too.
pub fn link_trees(sandbox: &Sandbox<'_>) -> Result<()> {
    for (index, tree) in sandbox.copied_trees().iter().enumerate() {
        let link = tree_image(&sandbox.transaction.scratch(), index);
        std::fs::hard_link(&tree.layers[0], link).to("link the workspace image")?;
    }
    Ok(())
}

/// Hands a file to the VMM's user, who differs from this process's only under root.
pub fn give(path: &Path, owner: Ids) -> awf_sys::Result<()> {
    std::os::unix::fs::lchown(path, Some(owner.uid), Some(owner.gid))
        .to(format_args!("hand {} to the VMM", path.display()))
}

pub fn write_initramfs(vm: &VirtualMachine, path: &Path, owner: Ids) -> awf_sys::Result<()> {
    write_archive(path, &vm.supervisor.contents()?).to("write the initramfs")?;
    give(path, owner)
}

fn write_archive(path: &Path, supervisor: &[u8]) -> io::Result<()> {
    use cpio::NewcBuilder;
    let length = supervisor.len().try_into().map_err(io::Error::other)?;
    let mut init = NewcBuilder::new("init").mode(0o100_755).write(File::create(path)?, length);
    init.write_all(supervisor)?;
    let archive = NewcBuilder::new("dev").mode(0o040_755).write(init.finish()?, 0).finish()?;
    let console = NewcBuilder::new("dev/console").mode(0o020_600).rdev_major(5).rdev_minor(1);
    cpio::newc::trailer(console.write(archive, 0).finish()?).map(drop)
}
