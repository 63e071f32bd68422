//! The command's standard streams: three pipes or one terminal, relayed over the link.

use awf_protocol::message::{FromGuest, WindowSize};
use awf_protocol::{Link, Stream};
use awf_sys::Ids;
use awf_sys::process::first_ready;
use rustix::process::{Signal, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, SpecialCodeIndex, Winsize, tcgetattr, tcgetpgrp, tcsetwinsize};
use std::fs::File;
use std::io::{self, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

/// Set on gVisor, whose terminals may not turn Ctrl-C and its like into signals. Only a member of
/// the terminal's session may ask who is in the foreground, so the command stays in the supervisor's.
pub static SEND_SIGNAL_KEYS: AtomicBool = AtomicBool::new(false);

/// The command's ends, and the terminal's other end if there is one.
pub struct Stdio {
    pub ends: [OwnedFd; 3],
    pub terminal: Option<File>,
    /// To be dropped once the command and all that it started have ended.
    pub while_running: Option<PipeWriter>,
}

pub fn connect(
    link: &Link<FromGuest>,
    size: Option<WindowSize>,
    user: Option<Ids>,
) -> io::Result<Stdio> {
    let stdio = match size {
        Some(size) => terminal(link, size)?,
        None => pipes(link)?,
    };
    if let Some(user) = user {
        // Otherwise the command could not reopen them as /dev/stdout and the like.
        let give = |end| std::os::unix::fs::fchown(end, Some(user.uid), Some(user.gid));
        stdio.ends.iter().try_for_each(give)?;
    }
    Ok(stdio)
}

fn pipes(link: &Link<FromGuest>) -> io::Result<Stdio> {
    let [stdin, stdout, stderr] = [io::pipe()?, io::pipe()?, io::pipe()?];
    relay(link.incoming(Stream::Stdin), stdin.1);
    relay(stdout.0, link.outgoing(Stream::Stdout));
    relay(stderr.0, link.outgoing(Stream::Stderr));
    Ok(Stdio {
        ends: [stdin.0.into(), stdout.1.into(), stderr.1.into()],
        terminal: None,
        while_running: None,
    })
}

fn terminal(link: &Link<FromGuest>, size: WindowSize) -> io::Result<Stdio> {
    let terminal = File::from(pty::openpt(FLAGS)?);
    pty::unlockpt(&terminal)?;
    resize(&terminal, size)?;
    let end = open_other_end(&terminal)?;
    if SEND_SIGNAL_KEYS.load(Ordering::Relaxed) {
        rustix::process::ioctl_tiocsctty(&end)?;
    }
    relay(link.incoming(Stream::Stdin), Keyboard(terminal.try_clone()?));
    let (ended, while_running) = io::pipe()?;
    relay(Screen { terminal: terminal.try_clone()?, ended }, link.outgoing(Stream::Stdout));
    drop(link.outgoing(Stream::Stderr));
    Ok(Stdio {
        ends: [end.try_clone()?, end.try_clone()?, end],
        terminal: Some(terminal),
        while_running: Some(while_running),
    })
}

/// By name, which gVisor understands too.
fn open_other_end(terminal: &File) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(pty::ptsname(terminal, Vec::new())?, FLAGS.into(), 0.into())
}

/// A terminal's output. gVisor does not end that when the last program has closed its end.
struct Screen {
    terminal: File,
    ended: PipeReader,
}

impl Read for Screen {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let sources = [self.terminal.as_fd(), self.ended.as_fd()];
        let wait = |sources, limit| first_ready(sources, limit).map_err(io::Error::other);
        wait(&sources, None)?;
        match wait(&sources[..1], Some(Duration::ZERO))? {
            Some(_) => self.terminal.read(into),
            None => Ok(0),
        }
    }
}

struct Keyboard(File);

impl Write for Keyboard {
    fn write(&mut self, keys: &[u8]) -> io::Result<usize> {
        let modes =
            SEND_SIGNAL_KEYS.load(Ordering::Relaxed).then(|| tcgetattr(&self.0)).transpose()?;
        let Some(modes) = modes.filter(|modes| modes.local_modes.contains(LocalModes::ISIG)) else {
            return self.0.write(keys);
        };
        let meanings = [
            (SpecialCodeIndex::VINTR, Signal::INT),
            (SpecialCodeIndex::VQUIT, Signal::QUIT),
            (SpecialCodeIndex::VSUSP, Signal::TSTP),
        ];
        let signal_for = |key: &u8| {
            meanings.iter().find(|meaning| *key != 0 && modes.special_codes[meaning.0] == *key)
        };
        let Some((_, signal)) = keys.first().and_then(signal_for) else {
            return self
                .0
                .write(&keys[..keys.iter().take_while(|key| signal_for(key).is_none()).count()]);
        };
        // With nothing in the foreground, the key does nothing.
        let group = open_other_end(&self.0).and_then(tcgetpgrp);
        let _ = group.and_then(|group| kill_process_group(group, *signal));
        Ok(1)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

/// Copies until either side ends or fails. Both are then dropped, which tells the other side.
fn relay(from: impl Read + Send + 'static, mut to: impl Write + Send + 'static) {
    thread::spawn(move || io::copy(&mut BufReader::with_capacity(64 << 10, from), &mut to));
}
