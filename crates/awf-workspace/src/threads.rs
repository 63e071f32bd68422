//! Spreads work that waits on the file system over a few threads.

use rayon_core::{Scope, ThreadBuilder, ThreadPoolBuilder};

const MAX_THREADS: usize = 8;

/// Runs `work` and all that it spawns, or none of it if no threads can be started. They have
/// finished when this returns, so that a fork can follow.
pub(crate) fn share<'s>(work: impl FnOnce(&Scope<'s>) + Send) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = ThreadPoolBuilder::new().num_threads(threads.min(MAX_THREADS));
    let _ = pool.build_scoped(ThreadBuilder::run, |pool| pool.scope(work));
}
