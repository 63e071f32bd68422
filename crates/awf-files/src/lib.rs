//! Serves the view that it runs in to a virtual machine, over FUSE.
//!
//! The launcher confines the server to what the guest may see, so a request can name nothing else.
//! Nodes are remembered by name, not by descriptor, so a guest can walk any number of files. The
//! passthrough servers in libraries hold a descriptor for each.
#![forbid(unsafe_code)]

mod nodes;
mod server;
mod wire;

use server::Server;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

/// The most bytes in one read or write.
pub const MAX_TRANSFER: u32 = 256 << 10;
/// The longest request or reply.
pub const MAX_MESSAGE: usize = MAX_TRANSFER as usize + 8192;

pub struct Export {
    /// The user and group that the server's own files appear to have. The rest appear as root's.
    pub owner: (u32, u32),
    /// Paths that both sides may change. The guest caches everything else for good.
    pub shared: Vec<PathBuf>,
}

/// Answers requests for the tree at `root` until the connection closes.
pub fn serve(
    root: &Path,
    export: Export,
    requests: impl Read,
    mut replies: impl Write,
) -> io::Result<()> {
    let (mut server, mut requests) = (Server::new(root, export)?, BufReader::new(requests));
    let (mut request, mut reply) = (Vec::new(), Vec::new());
    while read_message(&mut requests, &mut request)? {
        if server.answer(&request, &mut reply)? {
            replies.write_all(&reply)?;
        }
    }
    Ok(())
}

/// Reads one message, which starts with its own length. Returns false at the end of the stream.
pub fn read_message(stream: &mut impl Read, message: &mut Vec<u8>) -> io::Result<bool> {
    let mut prefix = [0; 4];
    match stream.read_exact(&mut prefix) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
        read => read?,
    }
    let length = u32::from_ne_bytes(prefix) as usize;
    if !(16..=MAX_MESSAGE).contains(&length) {
        return Err(io::Error::other(format!("a FUSE message of {length} bytes")));
    }
    message.resize(length, 0);
    message[..4].copy_from_slice(&prefix);
    stream.read_exact(&mut message[4..]).map(|()| true)
}

#[cfg(test)]
mod tests;
