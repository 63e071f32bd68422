//! Moves bytes from one socket to another inside the kernel.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use awf_credentials::Watchdog;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

const PIPE_BYTES: usize = 1 << 20;
const SPARE_PIPES: usize = 8;

thread_local! {
    /// Empty pipes. A connection holds one only while bytes are in it, so idle ones cost none.
    static SPARE: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

struct Pipe {
    read: OwnedFd,
    write: OwnedFd,
    is_large: bool,
}

impl Pipe {
    fn take() -> io::Result<Pipe> {
        let mut pipe = match SPARE.with_borrow_mut(Vec::pop) {
            Some(pipe) => pipe,
            None => {
                let (read, write) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
                Pipe { read, write, is_large: false }
            }
        };
        // While the user is over quota the pipe stays small, which is slower but correct.
        pipe.is_large = pipe.is_large || fcntl_setpipe_size(&pipe.write, PIPE_BYTES).is_ok();
        Ok(pipe)
    }

    fn put_back(self) {
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < SPARE_PIPES).then_some(self)));
    }
}

/// Moves up to `limit` bytes, stopping early at end of file, and returns how many.
pub(super) async fn transfer(
    from: &TcpStream,
    to: &TcpStream,
    limit: u64,
    watchdog: &Watchdog,
) -> io::Result<u64> {
    const FLAGS: SpliceFlags = SpliceFlags::NONBLOCK.union(SpliceFlags::MOVE);
    let mut moved = 0;
    while moved < limit {
        let want = usize::try_from(limit - moved).map_or(PIPE_BYTES, |n| n.min(PIPE_BYTES));
        let fill = || {
            let pipe = Pipe::take()?;
            match splice(from, None, &pipe.write, None, want, FLAGS) {
                Ok(filled) => Ok((pipe, filled)),
                Err(errno) => {
                    pipe.put_back();
                    Err(errno.into())
                }
            }
        };
        let (pipe, filled) = from.async_io(Interest::READABLE, fill).await?;
        let mut left = filled;
        while left > 0 {
            let drain = || Ok(splice(&pipe.read, None, to, None, left, FLAGS)?);
            left -= to.async_io(Interest::WRITABLE, drain).await?;
            watchdog.progress();
        }
        pipe.put_back();
        if filled == 0 {
            break;
        }
        moved += filled as u64;
    }
    Ok(moved)
}
