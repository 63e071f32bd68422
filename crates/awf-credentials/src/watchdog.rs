//! Ends connections that have gone quiet or lived too long.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const TICK_SECONDS: u64 = 10;
const BETWEEN_REQUESTS_SECONDS: u64 = 2 * 60;
const IN_TRANSFER_SECONDS: u64 = 30 * 60;
const LIFETIME_SECONDS: u64 = 8 * 60 * 60;

/// One timer for a whole connection. Progress resets a counter, so it costs no clock reading.
pub struct Watchdog {
    seconds_left: AtomicU64,
}

impl Default for Watchdog {
    fn default() -> Watchdog {
        Watchdog { seconds_left: BETWEEN_REQUESTS_SECONDS.into() }
    }
}

impl Watchdog {
    /// Starts the shorter wait, within which the whole head of a request must arrive.
    #[inline]
    pub fn await_request(&self) {
        self.seconds_left.store(BETWEEN_REQUESTS_SECONDS, Relaxed);
    }

    #[inline]
    pub fn progress(&self) {
        self.seconds_left.store(IN_TRANSFER_SECONDS, Relaxed);
    }

    /// Runs `work` until it ends or its time is up, and tells whether it ended.
    pub async fn guard(&self, work: impl Future) -> bool {
        let expiry = async {
            for _ in 0..LIFETIME_SECONDS / TICK_SECONDS {
                tokio::time::sleep(Duration::from_secs(TICK_SECONDS)).await;
                if self.seconds_left.fetch_sub(TICK_SECONDS, Relaxed) == 0 {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            _ = work => true,
            () = expiry => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::{Instant, sleep};

    use super::*;

    async fn minutes_until_cut(watchdog: &Watchdog, work: impl Future) -> u64 {
        let start = Instant::now();
        watchdog.guard(work).await;
        start.elapsed().as_secs() / 60
    }

    #[tokio::test(start_paused = true)]
    async fn silence_and_age_each_end_a_connection() {
        assert_eq!(minutes_until_cut(&Watchdog::default(), pending::<()>()).await, 2);

        let watchdog = Watchdog::default();
        watchdog.progress();
        assert_eq!(minutes_until_cut(&watchdog, pending::<()>()).await, 30);

        let busy = async {
            loop {
                watchdog.progress();
                sleep(Duration::from_secs(29 * 60)).await;
            }
        };
        assert_eq!(minutes_until_cut(&watchdog, busy).await, 8 * 60);
    }
}
