//! Idle connections to origins, shared by all clients.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use awf_policy::Target;
use parking_lot::Mutex;

use super::dial::Upstream;

const MAX_TARGETS: usize = 32;
const MAX_PER_TARGET: usize = 64;
pub(crate) const MAX_IDLE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Pool(Mutex<HashMap<Target, Vec<(Instant, Upstream)>>>);

impl Pool {
    /// The most recently used connection that is still open and has been idle at most `max_idle`.
    pub fn take(&self, target: &Target, max_idle: Duration) -> Option<Upstream> {
        let mut pool = self.0.lock();
        let idle = pool.get_mut(target)?;
        while let Some((_, upstream)) = idle.pop_if(|(since, _)| since.elapsed() <= max_idle) {
            if upstream.conn.is_quiet() {
                return Some(upstream);
            }
        }
        None
    }

    pub fn put(&self, target: &Target, upstream: Upstream) {
        let mut pool = self.0.lock();
        let has_room = pool.len() < MAX_TARGETS;
        match pool.get_mut(target) {
            Some(idle) if idle.len() < MAX_PER_TARGET => idle.push((Instant::now(), upstream)),
            None if has_room => drop(pool.insert(target.clone(), vec![(Instant::now(), upstream)])),
            _ => {}
        }
    }

    /// Closes old connections, forever.
    pub async fn sweep(&self) {
        loop {
            tokio::time::sleep(MAX_IDLE).await;
            self.0.lock().retain(|_, idle| {
                idle.retain(|(since, _)| since.elapsed() < MAX_IDLE);
                !idle.is_empty()
            });
        }
    }
}
