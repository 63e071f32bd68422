//! A TCP connection to an allowed target, asked for by `CONNECT` or made to one of our addresses.
//!
//! The two directions are independent. What the server sends is passed on unread. What the client
//! sends is read for as long as it can name a host.

mod hello;
mod outbound;
mod sniff;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use awf_policy::{Denial, Grant, Route, Scheme, Target};

pub(crate) use self::outbound::TLS_DENIAL;
use self::outbound::{Outbound, Stop};
use crate::context::Client;
use crate::http1::Request;
use crate::intercept;
use crate::logs::journal::{Pending, Visit};
use crate::net::conn::Conn;
use crate::refusal::Refusal;

/// How long answers to earlier requests may take to arrive once a later one is denied.
const DRAIN: Duration = Duration::from_secs(2);

pub(crate) enum Opening<'a> {
    Connect(&'a Request<'a>),
    /// The client believes that it is connected to the target already.
    Direct,
}

pub(crate) async fn serve(client: &Client, conn: &mut Conn, target: &Target, opening: Opening<'_>) {
    let context = &client.context;
    // A direct connection has no scheme, so it takes the one that its port or its rule implies.
    let is_plain = |target: &Target| match target.port {
        80 => true,
        443 => false,
        _ => context.policy.check(target, Scheme::Https) == Err(Denial::Scheme(Scheme::Http)),
    };
    let (request, scheme) = match opening {
        Opening::Connect(request) => (Some(request), Scheme::Https),
        Opening::Direct if is_plain(target) => (None, Scheme::Http),
        Opening::Direct => (None, Scheme::Https),
    };
    let visit = Visit::tunnel(client.address, target, request);
    let speaks_http = request.is_some() || scheme == Scheme::Http;
    let turn_away = async |conn: &mut Conn, refusal: Refusal| match speaks_http {
        true => conn.finish(&refusal.to_wire(Some(target))).await,
        false => conn.abort(),
    };

    let grant = match context.policy.check(target, scheme) {
        Ok(grant) => grant,
        Err(denial) => {
            let refusal = denial.into();
            context.journal.refuse(&visit, &refusal);
            return turn_away(conn, refusal).await;
        }
    };
    let mut entry = context.journal.pending(visit, &grant.rule_id);
    let mut upstream = match context.dial(target, &grant, Scheme::Https).await {
        Ok(upstream) => upstream,
        Err(refusal) => {
            entry.refuse(&refusal);
            return turn_away(conn, refusal).await;
        }
    };
    entry.hop = Some(upstream.hop);
    client.watchdog.progress();
    let established = b"HTTP/1.1 200 Connection established\r\n\r\n";
    if request.is_some() && conn.split().1.send(established).await.is_err() {
        return;
    }

    if context.intercepts(target, &grant) && starts_tls(conn, &mut upstream.conn).await {
        let _ = Box::pin(intercept::serve_tls(client, conn, target, &grant, upstream, entry)).await;
        return;
    }
    Link { client, target, grant: &grant }
        .relay(conn, &mut upstream.conn, visit, Some(entry))
        .await;
}

/// Waits for either side to speak, and tells whether it was the client with a TLS handshake.
async fn starts_tls(client: &mut Conn, server: &mut Conn) -> bool {
    if client.unread.is_empty() && server.unread.is_empty() {
        let ((mut from_client, _), mut peeked) = (client.split(), [0]);
        tokio::select! {
            _ = from_client.fill() => {}
            _ = server.stream.peek(&mut peeked) => {}
        }
    }
    client.unread.first() == Some(&hello::HANDSHAKE)
}

/// A client and the target that it was granted.
#[derive(Clone, Copy)]
pub(crate) struct Link<'a> {
    pub client: &'a Client,
    pub target: &'a Target,
    pub grant: &'a Grant,
}

impl Link<'_> {
    /// Joins the two connections until both have ended. `entry` is the tunnel's line in the log,
    /// which waits for the verdict on the client's first bytes.
    pub async fn relay(
        self,
        client: &mut Conn,
        server: &mut Conn,
        visit: Visit<'_>,
        entry: Option<Pending<'_>>,
    ) {
        let mut outbound = Outbound { link: self, visit, entry };
        match self.both_ways(client, server, &mut outbound).await {
            Ok(()) => {}
            Err(Stop::Broken) => {
                client.abort();
                server.abort();
            }
            Err(Stop::Denied(last_words)) => client.finish(&last_words).await,
        }
    }

    async fn both_ways(
        self,
        client: &mut Conn,
        server: &mut Conn,
        outbound: &mut Outbound<'_>,
    ) -> Result<(), Stop> {
        let watchdog = &self.client.watchdog;
        let (mut from_client, mut to_client) = client.split();
        let (mut from_server, mut to_server) = server.split();
        let denied = AtomicBool::new(false);
        let mut down = pin!(async {
            from_server.pass_up_to(u64::MAX, &mut to_client, watchdog).await?;
            // A denial still has to be told, so the server's end of file is not passed on.
            match denied.load(Relaxed) {
                true => Ok(()),
                false => to_client.shutdown().await,
            }
        });
        let mut up = pin!(async {
            let sent = match self.grant.route {
                Route::Remote { .. } => outbound.check(&mut from_client, &mut to_server).await,
                Route::Host | Route::Peer(_) => {
                    outbound.accept();
                    Ok(())
                }
            };
            if let Err(Stop::Denied(_)) = sent {
                denied.store(true, Relaxed);
                let _ = to_server.shutdown().await;
            }
            sent?;
            Ok(from_client.pass_rest(&mut to_server, watchdog).await?)
        });
        tokio::select! {
            received = &mut down => {
                received?;
                up.await
            }
            sent = &mut up => match sent {
                Ok(()) => Ok(down.await?),
                // The server may have said why it stopped reading, and the client should hear it.
                Err(stop) => {
                    let _ = tokio::time::timeout(stop.patience(), down).await;
                    Err(stop)
                }
            },
        }
    }
}

impl Stop {
    fn patience(&self) -> Duration {
        match self {
            Stop::Broken => Duration::from_millis(20),
            Stop::Denied(_) => DRAIN,
        }
    }
}
