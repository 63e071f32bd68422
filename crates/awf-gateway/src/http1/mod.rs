//! HTTP/1 messages, read just far enough to check them and to find where they end.
//!
//! Bodies are never decoded, which lets them move by `splice`. Anything that two parsers could
//! frame differently is refused.

mod body;
mod head;

use std::io;

pub(crate) use body::{Framing, pass_body};
pub(crate) use head::{HOP_BY_HOP, MAX_HEAD, Request, Response, read_head};

fn malformed(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
