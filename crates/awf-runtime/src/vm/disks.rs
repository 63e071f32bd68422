//! A guest's disks and initramfs. The host writes them and never parses what a guest wrote.

use super::{VirtualMachine, plan};
use crate::{Result, Sandbox, host};
use awf_protocol::message;
use awf_sys::view::{Bind, Source};
use awf_sys::{Context, Ids};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub const ROOT_MOUNT: &str = "/mnt/root";
pub const SCRATCH_MOUNT: &str = "/mnt/scratch";

pub struct Tools {
    pub mke2fs: PathBuf,
    pub mkfs_erofs: PathBuf,
}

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

/// Writes the images side by side. A recovery uses the disks that are there.
pub fn create(vm: &VirtualMachine, sandbox: &mut Sandbox<'_>, owner: Ids) -> Result<()> {
    if sandbox.recovering {
        return Ok(());
    }
    let (scratch, Tools { mke2fs, mkfs_erofs }) = (scratch_image(&sandbox.scratch()), &vm.tools);
    let (user, size) = (plan::guest_user(sandbox)?, vm.settings.disk_bytes);
    std::thread::scope(|scope| {
        let formatting = scope.spawn(|| format_scratch(mke2fs, &scratch, size));
        for index in 0..sandbox.copied_trees().len() {
            let (image, limit) =
                (tree_image(&sandbox.scratch(), index), vm.settings.max_workspace_bytes);
            sandbox.transaction.write_image(
                index,
                &image,
                mkfs_erofs,
                limit,
                (user.uid, user.gid),
            )?;
            give(&image, owner)?;
        }
        formatting.join().expect("formatting does not panic")
    })?;
    Ok(give(&scratch, owner)?)
}

/// Hands a file to the VMM's user, who differs from this process's only under root.
pub fn give(path: &Path, owner: Ids) -> awf_sys::Result<()> {
    std::os::unix::fs::lchown(path, Some(owner.uid), Some(owner.gid))
        .to(format_args!("hand {} to the VMM", path.display()))
}

/// The file is sparse, so it takes only the room that the guest uses.
fn format_scratch(mke2fs: &Path, image: &Path, size: u64) -> Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(image);
    file.and_then(|file| file.set_len(size)).to("create the scratch disk")?;
    // The features are spelled out, as a newer mke2fs would add some that the guest lacks.
    let features = "none,has_journal,extent,huge_file,large_file,flex_bg,dir_index,dir_nlink,\
                    filetype,ext_attr,extra_isize,sparse_super,sparse_super2,uninit_bg";
    let mut command = host::tool_command(mke2fs);
    command.args([
        "-q", "-F", "-m0", "-b4096", "-I256", "-i16384", "-G512", "-J", "size=16", "-O", features,
    ]);
    command.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0"]);
    host::run_tool(command.arg(image)).map(drop)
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
