//! Accepts the guest's connections and hands each to the part that its address belongs to.

use std::io::Write;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use awf_credentials::{API_PROXY_ADDRESS, API_PROXY_PORTS, ApiProxy};
use awf_policy::Target;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::context::{Client, Context};
use crate::layout::PROXY_ADDRESS;
use crate::logs::journal::Visit;
use crate::net::conn::Conn;
use crate::refusal::Refusal;
use crate::tunnel::Opening;
use crate::{proxy, tunnel};

const MAX_CONNECTIONS: usize = 2048;
/// Two sockets, and a pipe for each direction.
const DESCRIPTORS_EACH: u64 = 6;

#[derive(Clone)]
pub(crate) struct Acceptor {
    context: Arc<Context>,
    api: Arc<ApiProxy>,
    limit: usize,
    slots: Arc<Semaphore>,
}

impl Acceptor {
    /// Raises this process's descriptor limit, and admits as many connections as fit in it.
    pub fn new(context: Arc<Context>, api: Arc<ApiProxy>) -> Acceptor {
        let _ = awf_sys::process::raise_file_limit();
        let room = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_EACH;
        let limit = usize::try_from(room).unwrap_or(usize::MAX).min(MAX_CONNECTIONS);
        Acceptor { context, api, limit, slots: Arc::new(Semaphore::new(limit)) }
    }

    pub async fn serve(self, listener: TcpListener, bound: SocketAddrV4) {
        loop {
            match listener.accept().await {
                Ok((stream, address)) => self.admit(stream, address, bound),
                // Out of descriptors or memory, until some connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    fn admit(&self, stream: TcpStream, address: SocketAddr, mut local: SocketAddrV4) {
        let Ok(slot) = self.slots.clone().try_acquire_owned() else {
            let refusal = Refusal::Busy(self.limit);
            self.context.journal.refuse(&Visit::unknown(address), &refusal);
            let _ = stream.into_std().and_then(|mut s| s.write(&refusal.to_wire(None)));
            return;
        };
        if local.ip().is_unspecified()
            && let Ok(SocketAddr::V4(actual)) = stream.local_addr()
        {
            local = actual;
        }
        let context = self.context.clone();
        if *local.ip() == API_PROXY_ADDRESS && API_PROXY_PORTS.contains(&local.port()) {
            let serving = self.api.clone().serve_connection(local.port(), stream, context);
            tokio::spawn(async move { (serving.await, drop(slot)) });
            return;
        }
        tokio::spawn(async move {
            let client = Client { context, address, watchdog: Arc::default() };
            let mut conn = Conn::new(stream);
            let served = if local == PROXY_ADDRESS {
                client.watchdog.guard(proxy::serve(&client, &mut conn)).await
            } else if let Some(target) = target_at(&client.context, local) {
                let serving = tunnel::serve(&client, &mut conn, &target, Opening::Direct);
                Box::pin(client.watchdog.guard(serving)).await
            } else {
                false
            };
            if !served {
                conn.abort();
            }
            drop(slot);
        });
    }
}

fn target_at(context: &Context, local: SocketAddrV4) -> Option<Target> {
    let host =
        context.layout.host_at(*local.ip()).or_else(|| context.names.host_at(*local.ip()))?;
    Some(Target { host, port: local.port() })
}
