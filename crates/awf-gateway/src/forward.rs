//! One plain HTTP request, sent on to its origin, and the answer.

use std::io::{self, ErrorKind, Write};
use std::pin::pin;
use std::time::Duration;

use awf_policy::{Grant, Route, Scheme, Url};

use crate::context::Client;
use crate::http1::{Framing, Request, Response, pass_body, read_head};
use crate::logs::journal::{Pending, Visit};
use crate::net::conn::{Conn, Reader, Writer};
use crate::net::dial::Upstream;
use crate::net::pool::MAX_IDLE;
use crate::refusal::Refusal;
use crate::tunnel;

/// A request that cannot be sent twice uses only a connection that the server is not about to
/// close for being idle.
const FRESH: Duration = Duration::from_millis(500);

/// What becomes of the client's connection.
#[derive(PartialEq, Eq)]
pub(crate) enum Next {
    Request,
    Close,
}

pub(crate) struct Exchange<'a> {
    pub client: &'a Client,
    pub request: &'a Request<'a>,
    pub url: &'a Url<'a>,
    pub grant: &'a Grant,
    pub visit: Visit<'a>,
}

/// How a whole answer left the two connections.
enum Answered {
    Switched,
    Done { client_open: bool, server_open: bool },
}

#[derive(Default)]
struct Progress {
    /// The server has sent a head.
    heard: bool,
    /// The final head is on its way to the client, so no refusal can follow.
    committed: bool,
}

impl Exchange<'_> {
    pub async fn run(&self, conn: &mut Conn) -> Next {
        let (context, target) = (&self.client.context, &self.url.target);
        let can_repeat = self.request.framing == Framing::Length(0)
            && matches!(self.request.method, "GET" | "HEAD" | "OPTIONS");
        let mut pooled = context.pool.take(target, if can_repeat { MAX_IDLE } else { FRESH });
        let mut entry = context.journal.pending(self.visit, &self.grant.rule_id);
        let refusal = loop {
            let was_pooled = pooled.is_some();
            let mut upstream = match pooled.take() {
                Some(upstream) => upstream,
                None => match Box::pin(context.dial(target, self.grant, Scheme::Http)).await {
                    Ok(upstream) => upstream,
                    Err(refusal) => break refusal,
                },
            };
            entry.hop = Some(upstream.hop);
            let mut progress = Progress::default();
            match self.attempt(conn, &mut upstream, &mut entry, &mut progress).await {
                Ok(answered) => return self.conclude(answered, conn, upstream).await,
                Err(_) if progress.committed => {
                    conn.abort();
                    return Next::Close;
                }
                Err(Refusal::BadAnswer(_)) if was_pooled && can_repeat && !progress.heard => {}
                Err(refusal) => break refusal,
            }
        };
        entry.refuse(&refusal);
        conn.finish(&refusal.to_wire(Some(target))).await;
        Next::Close
    }

    async fn conclude(&self, answered: Answered, conn: &mut Conn, mut upstream: Upstream) -> Next {
        let Answered::Done { client_open, server_open } = answered else {
            let link =
                tunnel::Link { client: self.client, target: &self.url.target, grant: self.grant };
            Box::pin(link.relay(conn, &mut upstream.conn, self.visit, None)).await;
            return Next::Close;
        };
        if server_open && upstream.conn.unread.is_empty() {
            self.client.context.pool.put(&self.url.target, upstream);
        }
        if client_open {
            return Next::Request;
        }
        if self.request.framing != Framing::Length(0) {
            conn.finish(b"").await;
        }
        Next::Close
    }

    /// Sends the request while reading the answer, since a server may answer before the body ends.
    async fn attempt(
        &self,
        conn: &mut Conn,
        upstream: &mut Upstream,
        entry: &mut Pending<'_>,
        progress: &mut Progress,
    ) -> Result<Answered, Refusal> {
        let (mut from_client, mut to_client) = conn.split();
        let via_parent = upstream.hop.is_parent;
        let (mut from_server, mut to_server) = upstream.conn.split();
        self.write_head(to_server.buf, via_parent).map_err(Refusal::BadAnswer)?;

        let mut answer = pin!(self.answer(&mut from_server, &mut to_client, entry, progress));
        let watchdog = &self.client.watchdog;
        let sent = tokio::select! {
            biased;
            sent = pass_body(self.request.framing, &mut from_client, &mut to_server, watchdog) => sent,
            answered = &mut answer => return answered.map(Answered::closing).map_err(Refusal::BadAnswer),
        };
        let answered = match sent {
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
            {
                return Err(Refusal::Malformed(error));
            }
            Err(_) => None,
            Ok(()) => tokio::select! {
                biased;
                answered = &mut answer => Some(answered),
                () = hang_up(&mut from_client) => None,
            },
        };
        match answered {
            Some(answered) => answered,
            None => {
                // The server decides what a half-closed connection means, as it would without us.
                to_server.buf.clear();
                let _ = to_server.shutdown().await;
                answer.await.map(Answered::closing)
            }
        }
        .map_err(Refusal::BadAnswer)
    }

    fn write_head(&self, out: &mut Vec<u8>, via_parent: bool) -> io::Result<()> {
        let (request, url) = (self.request, self.url);
        write!(out, "{} ", request.method)?;
        if via_parent {
            write!(out, "http://{}", url.authority())?;
        }
        let slash = if url.path.starts_with('/') { "" } else { "/" };
        write!(out, "{slash}{} HTTP/{}\r\nHost: ", url.path, request.version())?;
        match request.host {
            // The operator's own services may be addressed by any name they like.
            Some(host) if !matches!(self.grant.route, Route::Remote { .. }) => {
                write!(out, "{host}")?
            }
            _ => write!(out, "{}", url.authority())?,
        }
        out.extend_from_slice(b"\r\n");
        request.fields.write_end_to_end(out);
        end_head(out, request.fields.upgrade(), (request.minor == 0).then_some("keep-alive"));
        Ok(())
    }

    async fn answer(
        &self,
        from_server: &mut Reader<'_>,
        to_client: &mut Writer<'_>,
        entry: &mut Pending<'_>,
        progress: &mut Progress,
    ) -> io::Result<Answered> {
        let request = self.request;
        loop {
            let closed = || io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection");
            let head = read_head(from_server).await?.ok_or_else(closed)?;
            progress.heard = true;
            let response = Response::parse(&head, request.method)?;
            let Response { status, framing, .. } = response;
            let switches = status == 101;
            if switches && request.fields.upgrade().is_none() {
                return Err(io::Error::other("it switched protocols unasked"));
            }
            let is_final = switches || status >= 200;
            let has_end = framing != Framing::UntilClose;
            let client_open = has_end && request.fields.keep_alive;
            let connection = match client_open {
                _ if !is_final => None,
                true => (request.minor == 0).then_some("keep-alive"),
                false => Some("close"),
            };
            write!(to_client.buf, "HTTP/1.1 {status} {}\r\n", response.reason)?;
            response.fields.write_end_to_end(to_client.buf);
            end_head(to_client.buf, response.fields.upgrade().filter(|_| switches), connection);
            if is_final {
                progress.committed = true;
                entry.allow(status);
            }
            pass_body(framing, from_server, to_client, &self.client.watchdog).await?;
            if switches {
                return Ok(Answered::Switched);
            } else if is_final {
                let server_open = has_end && response.fields.keep_alive;
                return Ok(Answered::Done { client_open, server_open });
            }
        }
    }
}

impl Answered {
    /// For a request that was not sent whole, after which neither connection is in step.
    fn closing(self) -> Answered {
        Answered::Done { client_open: false, server_open: false }
    }
}

fn end_head(out: &mut Vec<u8>, upgrade: Option<&[u8]>, connection: Option<&str>) {
    let parts: &[&[u8]] = match (upgrade, connection) {
        (Some(protocol), _) => &[b"Connection: Upgrade\r\nUpgrade: ", protocol, b"\r\n\r\n"],
        (None, Some(option)) => &[b"Connection: ", option.as_bytes(), b"\r\n\r\n"],
        (None, None) => &[b"\r\n"],
    };
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// Completes if the client stops sending before it starts another request.
async fn hang_up(from_client: &mut Reader<'_>) {
    if !from_client.buf.is_empty() || matches!(from_client.fill().await, Ok(true)) {
        std::future::pending().await
    }
}
