//! Spreads work that waits on the file system over a few threads.

use std::sync::OnceLock;

use rayon_core::{Scope, ThreadBuilder, ThreadPoolBuilder};

use crate::error::Result;

const MAX_THREADS: usize = 8;
/// Fewer files are not worth starting threads for.
const SHARED_FROM: usize = 256;

/// Runs `work` and all that it spawns, or none of it if no threads can be started. They have
/// finished when this returns, so that a fork can follow.
pub(crate) fn share<'s>(work: impl FnOnce(&Scope<'s>) + Send) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = ThreadPoolBuilder::new().num_threads(threads.min(MAX_THREADS));
    let _ = pool.build_scoped(ThreadBuilder::run, |pool| pool.scope(work));
}

/// Runs `work` for each batch until one fails, on several threads if they hold many `files`.
pub(crate) fn try_each<T: Send>(
    batches: Vec<T>,
    files: usize,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    let attempt = |batch| {
        if failure.get().is_none()
            && let Err(error) = work(batch)
        {
            failure.get_or_init(|| error);
        }
    };
    let mut batches = batches.into_iter();
    if files >= SHARED_FROM {
        share(|scope| batches.by_ref().for_each(|batch| scope.spawn(|_| attempt(batch))));
    }
    batches.for_each(attempt);
    failure.into_inner().map_or(Ok(()), Err)
}
