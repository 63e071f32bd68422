//! The command's standard streams: three pipes or one terminal, relayed over the link.

use awf_protocol::message::{FromGuest, WindowSize};
use awf_protocol::{Link, Stream};
use awf_sys::Ids;
use rustix::process::{Signal, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, SpecialCodeIndex, Winsize, tcgetattr, tcgetpgrp, tcsetwinsize};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

/// Set on gVisor, whose terminals may not turn Ctrl-C and its like into signals.
pub static SEND_SIGNAL_KEYS: AtomicBool = AtomicBool::new(false);

/// The command's ends, and the terminal's other end if there is one.
pub struct Stdio {
    pub ends: [OwnedFd; 3],
    pub terminal: Option<File>,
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
    Ok(Stdio { ends: [stdin.0.into(), stdout.1.into(), stderr.1.into()], terminal: None })
}

fn terminal(link: &Link<FromGuest>, size: WindowSize) -> io::Result<Stdio> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = File::from(pty::openpt(flags)?);
    pty::unlockpt(&terminal)?;
    resize(&terminal, size)?;
    // By name, which gVisor understands too.
    let end = rustix::fs::open(pty::ptsname(&terminal, Vec::new())?, flags.into(), 0.into())?;
    relay(link.incoming(Stream::Stdin), Keyboard(terminal.try_clone()?));
    relay(terminal.try_clone()?, link.outgoing(Stream::Stdout));
    drop(link.outgoing(Stream::Stderr));
    Ok(Stdio { ends: [end.try_clone()?, end.try_clone()?, end], terminal: Some(terminal) })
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
        let _ = tcgetpgrp(&self.0).and_then(|group| kill_process_group(group, *signal));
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
