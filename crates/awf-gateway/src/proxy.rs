//! The forward proxy: reads each request on a client's connection and decides where it goes.

use std::io::{self, ErrorKind};

use awf_policy::{Denial, Grant, Route, Scheme, Target, Url};

use crate::context::{Client, Context};
use crate::forward::{Exchange, Next};
use crate::http1::{Request, read_head};
use crate::intercept;
use crate::logs::journal::Visit;
use crate::net::conn::Conn;
use crate::refusal::Refusal;
use crate::tunnel::{self, Opening};

pub(crate) async fn serve(client: &Client, conn: &mut Conn) {
    loop {
        client.watchdog.await_request();
        let head = match read_head(&mut conn.split().0).await {
            Ok(Some(head)) => head,
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::FileTooLarge) =>
            {
                return refuse_malformed(client, conn, error).await;
            }
            Ok(None) | Err(_) => return,
        };
        client.watchdog.progress();
        let request = match Request::parse(&head) {
            Ok(request) => request,
            Err(error) => return refuse_malformed(client, conn, error).await,
        };
        if request.method == "CONNECT" {
            return match Target::parse(request.target, None) {
                Ok(target) => {
                    let opening = Opening::Connect(&request);
                    Box::pin(tunnel::serve(client, conn, &target, opening)).await
                }
                Err(error) => refuse_malformed(client, conn, io::Error::other(error)).await,
            };
        }
        let url = match Url::parse(request.target) {
            Ok(url) => url,
            Err(error) => return refuse_malformed(client, conn, io::Error::other(error)).await,
        };
        let visit = Visit::request(client.address, &request, &url);
        let grant = match decide(&client.context, &request, &url) {
            Ok(grant) => grant,
            Err(denial) => return client.refuse(conn, &visit, denial.into()).await,
        };
        if url.scheme == Scheme::Https {
            conn.unread = [&head[..], &conn.unread].concat()[..].into();
            let _ = Box::pin(intercept::serve_plain(client, conn, &url.target, &grant)).await;
            return;
        }
        let exchange = Exchange { client, request: &request, url: &url, grant: &grant, visit };
        if exchange.run(conn).await == Next::Close {
            return;
        }
    }
}

fn decide(context: &Context, request: &Request, url: &Url) -> Result<Grant, Denial> {
    let grant = context.policy.check(&url.target, url.scheme)?;
    if matches!(grant.route, Route::Remote { .. }) {
        context.check_request(request.method, request.host, url)?;
    }
    Ok(grant)
}

async fn refuse_malformed(client: &Client, conn: &mut Conn, error: io::Error) {
    client.refuse(conn, &Visit::unknown(client.address), Refusal::Malformed(error)).await;
}
