//! Builds a [`View`] and makes it the root of this process's mount namespace.

mod overlay;
mod tree;

use crate::fs::{Stamp, fd_path, locate};
use crate::userns::IdMap;
use crate::view::{Bind, Entry, Overlay, Source, View};
use crate::{Context, Ids, Result, checked};
use rustix::fs::{FileType, Mode};
use rustix::mount::{self, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tree::Tree;

const INERT: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = INERT.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// The user namespaces that a view's id maps need.
#[derive(Default)]
pub(crate) struct Namespaces(Vec<(IdMap, OwnedFd)>);

impl Namespaces {
    pub(crate) fn get(&mut self, map: IdMap) -> Result<&OwnedFd> {
        let known = self.0.iter().position(|(known, _)| *known == map);
        if known.is_none() {
            self.0.push((map, map.namespace()?));
        }
        Ok(&self.0[known.unwrap_or(self.0.len() - 1)].1)
    }
}

struct Builder<'a> {
    owner: Option<Ids>,
    namespaces: &'a mut Namespaces,
}

/// Moves this thread to a mount namespace that holds `view` and nothing else.
pub fn enter(view: &View) -> Result<()> {
    // SAFETY: a new mount namespace does not affect descriptors or memory.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }
        .to("create a mount namespace")?;
    enter_with(view, &mut Namespaces::default())
}

pub(crate) fn enter_with(view: &View, namespaces: &mut Namespaces) -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .to("make mounts private")?;
    // The kernel refuses new user namespaces once something is mounted over the root.
    for entry in &view.entries {
        if let Source::Bind(Bind { ids: Some(map), .. })
        | Source::Overlay(Overlay { ids: Some(map), .. }) = entry.source
        {
            namespaces.get(map)?;
        }
    }
    let umask = rustix::process::umask(Mode::empty());
    let mut builder = Builder { owner: view.owner, namespaces };
    let root = match &view.root {
        Some(overlay) => builder.overlay(overlay),
        None => new("tmpfs", &[("mode", "0755")], MountAttrFlags::MOUNT_ATTR_NOSUID),
    };
    // Stacked on the old root, the new one is attached, yet absolute paths still start below it.
    let root = root.and_then(|root| attach(&root, locate(Path::new("/"))?).map(|()| root));
    let tree = Tree::new(root.to("mount the root")?, view.owner)?;

    let mut entries: Vec<&Entry> = view.entries.iter().collect();
    entries.sort_by_key(|entry| {
        let stage = match entry.source {
            Source::Mask | Source::Cover(_) => 1,
            Source::Spare => 2,
            Source::Freeze => 3,
            Source::Alias(_) => 4,
            _ => 0,
        };
        (stage, entry.path.components().count())
    });
    for entry in entries {
        builder.add(&tree, entry).to(format_args!("provide {}", entry.path.display()))?;
    }
    rustix::process::umask(umask);
    rustix::process::fchdir(&tree)
        .and_then(|()| rustix::process::pivot_root(".", "."))
        .and_then(|()| mount::unmount(".", mount::UnmountFlags::DETACH))
        .to("switch to the new root")
}

impl Builder<'_> {
    fn add(&mut self, tree: &Tree, Entry { path, source }: &Entry) -> io::Result<()> {
        let kernel = INERT | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let mounted = match source {
            Source::Directory => return tree.directory(path).map(drop),
            Source::Symlink(target) => return tree.symlink(path, target),
            Source::File { mode, contents } => return tree.file(path, *mode)?.write_all(contents),
            Source::OwnDevice => return tree.device(path, fs::metadata(path)?.rdev()),
            Source::Bind(bind) => self.bind(bind)?,
            Source::Scratch(outside) => {
                self.create_directory(outside)?;
                self.bind(&Bind::writable(outside))?
            }
            Source::Overlay(overlay) => self.overlay(overlay)?,
            Source::Alias(other) => clone(tree.find(other)?)?,
            Source::Spare | Source::Freeze if tree.find(path).is_err() => return Ok(()),
            Source::Spare => clone(tree.find(path)?)?,
            Source::Freeze => return set_attributes(&tree.find(path)?, READ_ONLY, None, 0),
            Source::Mask => match tree.find(path) {
                Ok(found) if is_directory(&found)? => new("tmpfs", &[("mode", "0")], READ_ONLY)?,
                Ok(_) => clone(locate(Path::new("/dev/null"))?)?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                Err(error) => return Err(error),
            },
            Source::Cover(contents) => {
                let spare =
                    Path::new("/run/awf/covers").join(path.strip_prefix("/").unwrap_or(path));
                tree.file(&spare, 0o444)?.write_all(contents)?;
                clone(tree.find(&spare)?)?
            }
            Source::Device => clone(locate(path)?)?,
            Source::Memory => new("tmpfs", &[], INERT)?,
            Source::Proc => new("proc", &[], kernel)?,
            Source::Sys => new("sysfs", &[], kernel | READ_ONLY)?,
            Source::Terminals => {
                let options = [("ptmxmode", "0666"), ("mode", "0620")];
                new("devpts", &options, kernel - MountAttrFlags::MOUNT_ATTR_NODEV)?
            }
        };
        let target = match tree.find(path) {
            Err(_) if is_directory(&mounted)? => tree.directory(path),
            Err(_) => tree.file(path, 0o444).map(Into::into),
            existing => existing,
        };
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::ReadOnlyFilesystem => io::Error::other(
                "it does not exist and lies in a read-only directory; create it or choose another",
            ),
            _ => error,
        };
        attach(&mounted, target.map_err(explain)?)
    }

    fn bind(&mut self, bind: &Bind) -> io::Result<OwnedFd> {
        let source = File::from(locate(&bind.path)?);
        if bind
            .stamp
            .is_some_and(|stamp| source.metadata().is_ok_and(|now| Stamp::of(&now) != stamp))
        {
            let message = format!("{} changed after it was verified", bind.path.display());
            return Err(io::Error::other(message));
        }
        let tree = clone(source)?;
        let flags = if bind.writable { INERT } else { READ_ONLY };
        let Some(map) = bind.ids else {
            return set_attributes(&tree, flags, None, libc::AT_RECURSIVE).map(|()| tree);
        };
        let action = format_args!("map the owners of {}, as root needs", bind.path.display());
        set_attributes(&tree, flags, Some(self.namespaces.get(map)?), libc::AT_RECURSIVE)
            .to(action)?;
        Ok(tree)
    }

    /// Creates an outside directory for the view's owner.
    fn create_directory(&self, path: &Path) -> io::Result<()> {
        use std::os::unix::fs::DirBuilderExt;
        fs::DirBuilder::new().recursive(true).mode(0o755).create(path)?;
        self.give(path)
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        let chown = |ids: Ids| std::os::unix::fs::lchown(path, Some(ids.uid), Some(ids.gid));
        self.owner.map_or(Ok(()), chown)
    }
}

/// A new, unattached file system. An option with an empty value is a flag.
pub fn new(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, mount::FsOpenFlags::FSOPEN_CLOEXEC).map_err(|errno| {
        let missing = || io::Error::other(format!("the kernel has no {kind} file system"));
        if errno == rustix::io::Errno::NODEV { missing() } else { errno.into() }
    })?;
    for (name, value) in options {
        match *value {
            "" => mount::fsconfig_set_flag(&context, *name)?,
            value => mount::fsconfig_set_string(&context, *name, value)?,
        }
    }
    mount::fsconfig_create(&context).to(format_args!("mount {kind}"))?;
    Ok(mount::fsmount(&context, mount::FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub fn attach(mounted: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mounted, "", target, "", flags)?)
}

/// A mount that is attached for a moment, because overlayfs takes no unattached layer. It covers
/// `/sys/kernel`, which every host has and no layer lies under.
struct Staged(OwnedFd);

impl Staged {
    fn new(mounted: OwnedFd) -> io::Result<Self> {
        attach(&mounted, locate(Path::new("/sys/kernel"))?)?;
        Ok(Self(mounted))
    }

    fn remove(self) -> io::Result<()> {
        Ok(mount::unmount(fd_path(&self.0), mount::UnmountFlags::DETACH)?)
    }
}

/// An unattached copy of the mounts at and below `source`.
fn clone(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(source, "", flags)?)
}

fn set_attributes(
    tree: &OwnedFd,
    flags: MountAttrFlags,
    ids: Option<&OwnedFd>,
    depth: i32,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: u64::from(flags.bits()) | ids.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: 0,
        userns_fd: ids.map_or(0, |fd| fd.as_raw_fd().cast_unsigned().into()),
    };
    let (fd, at) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH | depth);
    let size = size_of_val(&attributes);
    // SAFETY: the kernel reads `size` bytes of `attributes` and an empty C string.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, &raw const attributes, size)
    })
    .map(drop)
}

fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}
