//! Reads the requests inside TLS, for `--ssl-bump` and for hosts that are granted a secret.

mod origin;
mod session;

use std::io::{self, Cursor};
use std::sync::Arc;

use awf_policy::{Denial, Grant, Target};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::io::{InspectReader, InspectWriter};

use self::session::Session;
use crate::context::Client;
use crate::http1::MAX_HEAD;
use crate::logs::journal::Pending;
use crate::net::conn::Conn;
use crate::net::dial::Upstream;
use crate::tunnel::TLS_DENIAL;

/// Each request in flight holds buffers and perhaps a connection, and HTTP/2 makes them cheap to
/// ask for.
pub(crate) const MAX_REQUESTS: usize = 512;
/// What an HTTP/2 server may send ahead of the client's reading, on one stream.
const WINDOW_BYTES: u32 = 1 << 20;
const BUFFER_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 100;
const MAX_HTTP2_HEAD: u32 = 64 << 10;

/// Ends the client's TLS here, and makes its requests over verified TLS of our own.
pub(crate) async fn serve_tls(
    client: &Client,
    conn: &mut Conn,
    target: &Target,
    grant: &Grant,
    upstream: Upstream,
    mut entry: Pending<'_>,
) -> io::Result<()> {
    let context = &client.context;
    let accepting = LazyConfigAcceptor::new(Default::default(), replay(client, conn)?);
    let start = accepting.await.inspect_err(|_| {
        entry.refuse(&Denial::Unreadable("its TLS hello is malformed").into());
    })?;
    let hello = start.client_hello();
    let name = hello.server_name().unwrap_or(target.host.as_str());
    if let Err(denial) = context.policy.check_claim(target, "TLS hello", name) {
        entry.refuse(&denial.into());
        conn.finish(&TLS_DENIAL).await;
        return Ok(());
    }
    drop(entry);

    let authority = context.authority.as_ref().ok_or(io::ErrorKind::Unsupported)?;
    let config = authority.server_config(&name.parse().map_err(io::Error::other)?)?;
    let tls = start.into_stream(config).await?;
    let session = Session::new(client, target, grant, Some(upstream));
    if tls.get_ref().1.alpn_protocol() != Some(b"h2") {
        return serve_http1(session, tls, true).await;
    }
    let mut server = http2::Builder::new(TokioExecutor::new());
    server.max_send_buf_size(BUFFER_BYTES);
    server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HTTP2_HEAD);
    let serving =
        server.auto_date_header(false).serve_connection(TokioIo::new(tls), session.service());
    serving.await.map_err(io::Error::other)
}

/// Serves one request for an `https` URL that a client sent to the proxy without TLS of its own.
pub(crate) async fn serve_plain(
    client: &Client,
    conn: &mut Conn,
    target: &Target,
    grant: &Grant,
) -> io::Result<()> {
    serve_http1(Session::new(client, target, grant, None), replay(client, conn)?, false).await
}

async fn serve_http1(
    session: Arc<Session>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    keep_alive: bool,
) -> io::Result<()> {
    let mut server = http1::Builder::new();
    server.keep_alive(keep_alive).half_close(true).max_buf_size(MAX_HEAD);
    server.preserve_header_case(true).auto_date_header(false);
    let serving = server.serve_connection(TokioIo::new(stream), session.clone().service());
    serving.with_upgrades().await.map_err(io::Error::other)?;
    session.relay_upgrade().await
}

/// The connection from its first unused byte, as a stream of its own that feeds the watchdog.
fn replay(
    client: &Client,
    conn: &mut Conn,
) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    let socket = rustix::io::fcntl_dupfd_cloexec(&conn.stream, 0)?;
    let (read, write) = TcpStream::from_std(socket.into())?.into_split();
    let feed = || {
        let watchdog = client.watchdog.clone();
        move |_: &[u8]| watchdog.progress()
    };
    let read = Cursor::new(conn.unread.split()).chain(read);
    Ok(tokio::io::join(InspectReader::new(read, feed()), InspectWriter::new(write, feed())))
}
