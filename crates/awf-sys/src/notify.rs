//! Lets a supervisor act before a watched system call goes on.

use crate::seccomp::Watch;
use crate::{Context, Result, checked};
use rustix::event::{PollFd, PollFlags, poll};
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::{ffi::OsStrExt, fs::FileExt};
use std::path::{Path, PathBuf};

/// Missing from the libc crate for this target.
#[cfg(target_arch = "aarch64")]
pub(crate) const SYS_RENAMEAT: libc::c_long = 38;

#[derive(Debug)]
pub struct Listener(OwnedFd);

#[derive(Debug)]
pub enum Call {
    /// What is being moved, as paths that lead there from this process.
    Rename(Vec<PathBuf>),
    NewUserNamespace,
}

impl Listener {
    /// Watches the calls of this thread and of the processes it starts.
    pub fn install(watch: Watch) -> Result<Self> {
        watch.install().map(Self)
    }

    /// Answers calls until no watched process is left. `decide` lets one go on, or fails it.
    pub fn serve(&self, mut decide: impl FnMut(Call) -> rustix::io::Result<()>) -> Result<()> {
        let fd = self.0.as_raw_fd();
        loop {
            let mut polled = [PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut polled, None)).to("wait for a watched call")?;
            if polled[0].revents().contains(PollFlags::HUP) {
                return Ok(());
            }
            // SAFETY: the kernel wants this structure of integers zeroed, and then fills it.
            let (received, call) = unsafe {
                let mut call: libc::seccomp_notif = std::mem::zeroed();
                (checked(libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)), call)
            };
            match received {
                // The caller was killed or interrupted in the meantime.
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => continue,
                received => received.to("receive a watched call")?,
            };
            let (error, flags) = match decide(describe(&call)) {
                Ok(()) => (0, 1), // SECCOMP_USER_NOTIF_FLAG_CONTINUE
                Err(errno) => (-errno.raw_os_error(), 0),
            };
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            // SAFETY: the kernel reads one response. It fails only if the caller has gone.
            unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
        }
    }
}

fn describe(call: &libc::seccomp_notif) -> Call {
    let [a, b, c, d, flags, _] = call.data.args;
    let moved = match libc::c_long::from(call.data.nr) {
        libc::SYS_clone | libc::SYS_unshare => return Call::NewUserNamespace,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename => vec![(None, a)],
        libc::SYS_renameat2 if flags & u64::from(libc::RENAME_EXCHANGE) != 0 => {
            vec![(Some(a), b), (Some(c), d)]
        }
        _ => vec![(Some(a), b)],
    };
    let paths = moved.into_iter().filter_map(|(dir, name)| resolve(call.pid, dir, name).ok());
    Call::Rename(paths.collect())
}

fn resolve(pid: u32, dir: Option<u64>, name: u64) -> io::Result<PathBuf> {
    let mut bytes = [0; 4096];
    File::open(format!("/proc/{pid}/mem"))?.read_at(&mut bytes, name)?;
    let name = CStr::from_bytes_until_nul(&bytes).map_err(io::Error::other)?;
    let name = Path::new(OsStr::from_bytes(name.to_bytes()));
    #[expect(clippy::cast_possible_truncation, reason = "the argument is a C int")]
    let base = match dir.map(|dir| dir as i32) {
        _ if name.has_root() => "root".to_owned(),
        None | Some(libc::AT_FDCWD) => "cwd".to_owned(),
        Some(fd) => format!("fd/{fd}"),
    };
    Ok(Path::new(&format!("/proc/{pid}/{base}")).join(name.strip_prefix("/").unwrap_or(name)))
}
