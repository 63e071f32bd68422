//! Signals delivered as a descriptor.

use crate::{Context, Result, checked};
use rustix::process::Signal;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

/// Readable while one of the caught signals is pending.
#[derive(Debug)]
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks `signals` for this thread and those it starts, and queues them here.
    pub fn catch(signals: &[Signal]) -> Result<Self> {
        let set = set_mask(libc::SIG_BLOCK, signals);
        // SAFETY: `set` is initialised.
        let fd = checked(unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC) });
        let fd = fd.to("catch signals")?;
        // SAFETY: the descriptor is new and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Waits for the next signal and returns its number.
    pub fn next(&self) -> Result<i32> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut info)).to("read a signal")?;
        Ok(i32::from_ne_bytes([info[0], info[1], info[2], info[3]]))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Gives a program that is about to be executed no blocked and no ignored signals.
pub(crate) fn reset() {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGPIPE, libc::SIGTERM] {
        // SAFETY: the default disposition runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    set_mask(libc::SIG_SETMASK, &[]);
}

fn set_mask(how: libc::c_int, signals: &[Signal]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and these calls fail only on invalid numbers.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        libc::pthread_sigmask(how, set.as_ptr(), std::ptr::null_mut());
        set.assume_init()
    }
}
