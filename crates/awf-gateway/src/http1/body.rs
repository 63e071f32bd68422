//! Passes a body on unchanged, as it arrives.

use std::io;

use awf_credentials::Watchdog;
use bytes::BytesMut;

use super::{MAX_HEAD, malformed};
use crate::net::conn::{Reader, Writer};

/// How the end of a body is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Sends what `to` has queued, and then one body.
pub(crate) async fn pass_body(
    framing: Framing,
    from: &mut Reader<'_>,
    to: &mut Writer<'_>,
    watchdog: &Watchdog,
) -> io::Result<()> {
    match framing {
        Framing::Length(length) => from.pass(length, to, watchdog).await?,
        Framing::UntilClose => from.pass_rest(to, watchdog).await?,
        Framing::Chunked => pass_chunks(from, to, watchdog).await?,
    }
    to.flush().await
}

async fn pass_chunks(
    from: &mut Reader<'_>,
    to: &mut Writer<'_>,
    watchdog: &Watchdog,
) -> io::Result<()> {
    loop {
        let line = next_line(from, to).await?;
        let size = match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, size))) if line[0].is_ascii_hexdigit() => size,
            _ => return Err(malformed("a chunk has no valid size")),
        };
        to.buf.extend_from_slice(&line);
        if size == 0 {
            break;
        }
        from.pass(size, to, watchdog).await?;
        if next_line(from, to).await? != "\r\n" {
            return Err(malformed("a chunk is longer than its size"));
        }
        to.buf.extend_from_slice(b"\r\n");
    }
    loop {
        let line = next_line(from, to).await?;
        let is_last = line == "\r\n";
        let mut slot = [httparse::EMPTY_HEADER];
        if !is_last && httparse::parse_headers(&[&line[..], b"\r\n"].concat(), &mut slot).is_err() {
            return Err(malformed("a trailer is not a header field"));
        }
        to.buf.extend_from_slice(&line);
        if is_last {
            return Ok(());
        }
    }
}

/// Takes a line that ends in CRLF and holds no other CR. Nothing queued waits while it does.
async fn next_line(from: &mut Reader<'_>, to: &mut Writer<'_>) -> io::Result<BytesMut> {
    let mut searched = 0;
    loop {
        if let Some(at) = memchr::memchr(b'\n', &from.buf[searched..]) {
            let line = from.buf.split_to(searched + at + 1);
            let is_clean = memchr::memchr(b'\r', &line).is_some_and(|cr| cr + 2 == line.len());
            return is_clean.then_some(line).ok_or_else(|| malformed("a chunk's line ends badly"));
        }
        searched = from.buf.len();
        if searched > MAX_HEAD {
            return Err(malformed("a chunk's line is too long"));
        }
        to.flush().await?;
        if !from.fill().await? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}
