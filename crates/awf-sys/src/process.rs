//! Forked children, held by descriptor so that a reused pid is never signalled.

use crate::{Context, Result, checked};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Resource, Signal, WaitId, WaitIdOptions};
use rustix::thread::UnshareFlags;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// How long a finished thread may take to leave, on a host that is very busy.
const THREAD_EXIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Child(OwnedFd);

/// Runs `body` in a child process inside new `namespaces`; its value is the exit code.
///
/// The child keeps standard input, output and error and the descriptors in `keep`. Every other
/// descriptor is closed in it, so `body` must own or borrow no others.
pub fn fork(namespaces: UnshareFlags, keep: &[i32], body: impl FnOnce() -> u8) -> Result<Child> {
    clone(namespaces, || {
        close_all_but(keep);
        body()
    })
}

/// Runs `body` in a child process that keeps every descriptor but those owned by `ours`.
pub fn fork_without<T>(ours: T, body: impl FnOnce() -> u8) -> Result<(Child, T)> {
    let mut ours = Some(ours);
    let child = clone(UnshareFlags::empty(), || {
        drop(ours.take());
        body()
    })?;
    Ok((child, ours.expect("only the child takes it")))
}

fn clone(namespaces: UnshareFlags, body: impl FnOnce() -> u8) -> Result<Child> {
    be_alone(THREAD_EXIT)?;
    let mut pidfd: libc::c_int = -1;
    let flags = u64::from(namespaces.bits() | (libc::CLONE_PIDFD | libc::SIGCHLD).cast_unsigned());
    // SAFETY: without a new stack or CLONE_VM this is `fork`. There is one thread, so the child
    // inherits no held lock, and it leaves through `_exit` without returning to the caller.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0, &raw mut pidfd, 0, 0) })
        .to(if namespaces.is_empty() { "fork" } else { "create namespaces" })?;
    if pid == 0 {
        let code = catch_unwind(AssertUnwindSafe(body)).unwrap_or(101);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code.into()) }
    }
    // SAFETY: the kernel stored a new descriptor in `pidfd`, which nothing else owns.
    Ok(Child(unsafe { OwnedFd::from_raw_fd(pidfd) }))
}

/// Fails if this process still has another thread after `patience`. The kernel counts a thread for
/// a moment after it has been joined, and signals no event when that ends.
pub fn be_alone(patience: Duration) -> Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        // SAFETY: unsharing the thread group changes nothing. It fails if there is a second thread.
        match checked(unsafe { libc::unshare(libc::CLONE_THREAD) }) {
            Err(error) if error.kind() == ErrorKind::InvalidInput && Instant::now() < deadline => {
                std::thread::yield_now();
            }
            alone => return alone.map(drop).to("fork a process that has threads"),
        }
    }
}

fn close_all_but(keep: &[i32]) {
    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.cast_unsigned()).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            // SAFETY: the owners of these descriptors are on the parent's stack frames, which the
            // child never returns to.
            unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) };
        }
        first = first.max(kept.saturating_add(1));
    }
}

impl Child {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        match process::pidfd_send_signal(&self.0, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.to("signal a child"),
        }
    }

    pub fn wait(self) -> Result<ExitStatus> {
        let wait = || process::waitid(WaitId::PidFd(self.0.as_fd()), WaitIdOptions::EXITED);
        let status = rustix::io::retry_on_intr(wait).to("wait for a child")?;
        let raw = status.and_then(|s| s.exit_status().map(|c| c << 8).or(s.terminating_signal()));
        Ok(ExitStatus::from_raw(raw.unwrap_or_default()))
    }

    /// Asks the child to end, kills it once `grace` has passed, and reaps it.
    pub fn stop(self, grace: Duration) -> Result<ExitStatus> {
        if !grace.is_zero() {
            self.signal(Signal::TERM)?;
            first_ready(&[self.as_fd()], Some(grace))?;
        }
        self.signal(Signal::KILL)?;
        self.wait()
    }

    /// The child's directory in `/proc`, whichever pid namespace that was mounted from.
    pub(crate) fn proc_dir(&self) -> Result<String> {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd()))
            .to("read a child's process id")?;
        let pid = info.lines().find_map(|line| line.strip_prefix("Pid:")).ok_or(Errno::SRCH);
        Ok(format!("/proc/{}", pid.to("read a child's process id")?.trim()))
    }
}

/// Readable once the child has exited.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The index of the first descriptor that is readable or closed, or `None` after `timeout`.
pub fn first_ready(fds: &[BorrowedFd<'_>], timeout: Option<Duration>) -> Result<Option<usize>> {
    let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).to("wait for an event")?;
    Ok(polled.iter().position(|fd| !fd.revents().is_empty()))
}

/// Keeps this process's memory out of core dumps and away from others of the same user.
pub fn protect_memory() -> Result<()> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).to("disable core dumps")
}

/// When memory runs out, has the kernel kill this process and its descendants before any other.
/// A lesser score would not do, as files in memory and gVisor's pages count towards no process.
pub fn yield_memory_first() -> Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "1000").to("raise the out-of-memory score")
}

/// Raises the limit on open files as far as this process may.
pub fn raise_file_limit() -> Result<()> {
    let mut limit = process::getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    process::setrlimit(Resource::Nofile, limit).to("raise the limit on open files")
}

/// Has this process wait its turn when it wakes on a busy processor, so that it finds more to do.
pub fn prefer_throughput() {
    let priority = libc::sched_param { sched_priority: 0 };
    // SAFETY: the kernel only reads `priority`. If it refuses, the process is merely slower.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &raw const priority) };
}

/// Makes `command` lead a new session. With `terminal`, its standard input becomes that session's
/// controlling terminal.
pub fn in_new_session(command: &mut Command, terminal: bool) -> &mut Command {
    let enter = move || {
        process::setsid()?;
        if terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls and neither allocates nor locks.
    unsafe { command.pre_exec(enter) }
}
