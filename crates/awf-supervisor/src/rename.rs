//! Makes directories movable on an overlay that was mounted in a user namespace.
//!
//! Such an overlay refuses to rename a directory of its lower layer. One that exists only in the
//! upper layer moves freely, so the directory is rebuilt there, in place, before the rename.

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT};
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

const OVERLAY_MAGIC: rustix::fs::FsWord = 0x794c_7630;

pub fn prepare(path: &Path) -> io::Result<()> {
    let directory = fs::symlink_metadata(path)?;
    if !directory.is_dir() || rustix::fs::statfs(path)?.f_type != OVERLAY_MAGIC {
        return Ok(());
    }
    // Without a trailing slash or dot. Its links through /proc may lead to another mount namespace.
    let path: PathBuf = path.components().collect();
    // The root of a mount cannot move.
    if path.parent().map(fs::metadata).transpose()?.is_none_or(|p| p.dev() != directory.dev()) {
        return Ok(());
    }
    // Any change puts a directory in the upper layer. If it is in both, it then counts one link.
    fs::set_permissions(&path, directory.permissions())?;
    if fs::metadata(&path)?.nlink() == 1 { rebuild(&path, &directory) } else { Ok(()) }
}

fn rebuild(path: &Path, original: &Metadata) -> io::Result<()> {
    let twin = create_sibling(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    let rebuilt = move_entries(path, &twin).and_then(|()| fs::rename(&twin, path));
    if rebuilt.is_err() {
        move_entries(&twin, path).and_then(|()| fs::remove_dir(&twin))?;
    }
    fs::set_permissions(path, original.permissions())?;
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: original.mtime(), tv_nsec: original.mtime_nsec() },
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())?;
    rebuilt
}

fn create_sibling(path: &Path) -> io::Result<PathBuf> {
    let mut attempts = (0u32..).map(|number| {
        let twin = path.with_file_name(format!(".awf-move-{number}"));
        fs::create_dir(&twin).map(|()| twin)
    });
    let taken = |error: &io::Error| error.kind() == io::ErrorKind::AlreadyExists;
    attempts.find(|made| !made.as_ref().is_err_and(taken)).expect("the range has no end")
}

fn move_entries(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if !entry.file_type()?.is_dir() {
            fs::rename(source, target)?;
            continue;
        }
        // Moving a directory to another parent needs the right to write to it.
        let permissions = entry.metadata()?.permissions();
        fs::set_permissions(&source, Permissions::from_mode(0o700))?;
        let moved = prepare(&source).and_then(|()| fs::rename(&source, &target));
        fs::set_permissions(if moved.is_ok() { &target } else { &source }, permissions)?;
        moved?;
    }
    Ok(())
}
