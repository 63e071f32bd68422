//! The command's standard streams: three pipes or one terminal, relayed over the link.

use awf_protocol::message::{FromGuest, WindowSize};
use awf_protocol::{Link, Stream};
use awf_sys::Ids;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::thread;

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
    let end = pty::ioctl_tiocgptpeer(&terminal, flags)?;
    relay(link.incoming(Stream::Stdin), terminal.try_clone()?);
    relay(terminal.try_clone()?, link.outgoing(Stream::Stdout));
    drop(link.outgoing(Stream::Stderr));
    Ok(Stdio { ends: [end.try_clone()?, end.try_clone()?, end], terminal: Some(terminal) })
}

pub fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

/// Copies until either side ends or fails. Both are then dropped, which tells the other side.
fn relay(from: impl Read + Send + 'static, mut to: impl Write + Send + 'static) {
    thread::spawn(move || io::copy(&mut BufReader::with_capacity(64 << 10, from), &mut to));
}
