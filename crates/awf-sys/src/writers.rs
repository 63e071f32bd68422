//! Whether some process is writing a file. This needs no right to look into other processes.

use crate::checked;
use rustix::fs::FsWord;
use std::fs::File;
use std::os::fd::AsRawFd;

/// NFS and SMB refuse a lease for reasons of their own.
const REMOTE: [FsWord; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
const F_SETSIG: i32 = 10;

/// `file` must be open for reading only.
pub fn has_writer(file: &File) -> bool {
    let is_remote = rustix::fs::fstatfs(file).is_ok_and(|disk| REMOTE.contains(&disk.f_type));
    if !is_remote && let Some(has_writer) = ask_by_lease(file) {
        return has_writer;
    }
    is_locked(file)
}

/// The kernel refuses a read lease on a file that is open or mapped for writing. Only the file's
/// owner may ask.
fn ask_by_lease(file: &File) -> Option<bool> {
    // SAFETY: these commands take plain numbers.
    let control =
        |command, value: i32| checked(unsafe { libc::fcntl(file.as_raw_fd(), command, value) });
    // A writer that comes while we hold the lease sends a signal, and SIGURG does no harm.
    control(F_SETSIG, libc::SIGURG).ok()?;
    match control(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(_) => control(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|_| false),
        Err(error) => (error.raw_os_error() == Some(libc::EAGAIN)).then_some(true),
    }
}

/// A database holds a lock on the files that it has open.
fn is_locked(file: &File) -> bool {
    let wanted = rustix::process::Flock::from(rustix::process::FlockType::WriteLock);
    rustix::process::fcntl_getlk(file, &wanted).is_ok_and(|holder| holder.is_some())
}
