//! One provider's rate limits, over sliding windows.

use std::{
    collections::VecDeque,
    num::NonZeroU64,
    sync::Mutex,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::lock;
use crate::{RateLimiting, provider::Provider, proxy::Refusal};

pub(crate) struct RateLimiter {
    provider: Provider,
    windows: Mutex<[Window; 3]>,
}

struct Window {
    name: &'static str,
    span: Duration,
    limit: u64,
    counts_bytes: bool,
    /// What was let through, oldest first.
    passed: VecDeque<(Instant, u64)>,
    total: u64,
}

impl Window {
    fn amount(&self, bytes: u64) -> u64 {
        if self.counts_bytes { bytes } else { 1 }
    }

    fn forget_before(&mut self, now: Instant) {
        while let Some((_, amount)) = self.passed.pop_front_if(|(at, _)| now >= *at + self.span) {
            self.total -= amount;
        }
    }

    /// How long until `amount` more would fit, or `None` if it fits now.
    fn wait_for(&self, amount: u64, now: Instant) -> Option<Duration> {
        let mut excess = (self.total + amount).checked_sub(self.limit).filter(|over| *over > 0)?;
        let enough = self.passed.iter().find(|(_, passed)| {
            excess = excess.saturating_sub(*passed);
            excess == 0
        });
        Some(enough.map_or(self.span, |(at, _)| (*at + self.span) - now))
    }
}

impl RateLimiter {
    /// `None` when rates are not limited.
    pub(crate) fn new(provider: Provider, settings: &RateLimiting) -> Option<Self> {
        let limits = [
            ("per_minute", 60, settings.requests_per_minute, 600, false),
            ("per_hour", 3600, settings.requests_per_hour, 10_000, false),
            ("per_minute_bytes", 60, settings.bytes_per_minute, 50 << 20, true),
        ];
        let any_given = limits.iter().any(|(_, _, given, ..)| given.is_some());
        let windows = limits.map(|(name, seconds, given, default, counts_bytes)| Window {
            name,
            span: Duration::from_secs(seconds),
            limit: given.map_or(default, NonZeroU64::get),
            counts_bytes,
            passed: VecDeque::new(),
            total: 0,
        });
        settings
            .enabled
            .unwrap_or(any_given)
            .then(|| Self { provider, windows: Mutex::new(windows) })
    }

    /// Counts a request of `bytes`, unless a window is full.
    pub(crate) fn admit(&self, bytes: usize, now: Instant) -> Result<(), Refusal> {
        let mut windows = lock(&self.windows);
        for window in windows.iter_mut() {
            window.forget_before(now);
            if let Some(wait) = window.wait_for(window.amount(bytes as u64), now) {
                return Err(self.refusal(window, wait));
            }
        }
        for window in windows.iter_mut() {
            let amount = window.amount(bytes as u64);
            window.passed.push_back((now, amount));
            window.total += amount;
        }
        Ok(())
    }

    fn refusal(&self, window: &Window, wait: Duration) -> Refusal {
        let Window { name, limit, .. } = *window;
        let provider = self.provider.name();
        let seconds = wait.as_secs() + u64::from(wait.subsec_nanos() > 0);
        let reset = jiff::Timestamp::now().as_second().unsigned_abs() + seconds;
        let message =
            format!("the {name} limit of {limit} for {provider} is reached; retry in {seconds} s");
        Refusal::new(429, "rate_limit_error", message)
            .with(json!({"provider": provider, "limit": limit, "window": name, "retry_after": seconds}))
            .with_header("retry-after", seconds)
            .with_header("x-ratelimit-limit", limit)
            .with_header("x-ratelimit-remaining", limit.saturating_sub(window.total))
            .with_header("x-ratelimit-reset", reset)
    }

    /// Each window's limit and what is left of it, for `/health`.
    pub(crate) fn status(&self) -> Value {
        let mut windows = lock(&self.windows);
        let status = windows.iter_mut().map(|window| {
            window.forget_before(Instant::now());
            let remaining = window.limit.saturating_sub(window.total);
            (window.name, json!({"limit": window.limit, "remaining": remaining}))
        });
        status.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides() {
        let settings =
            RateLimiting { requests_per_minute: NonZeroU64::new(2), ..RateLimiting::default() };
        let limiter = RateLimiter::new(Provider::OpenAi, &settings).unwrap();
        let start = Instant::now();
        let at = |second| limiter.admit(0, start + Duration::from_secs(second));
        assert!(at(0).is_ok() && at(40).is_ok());
        assert!(at(59).unwrap_err().message().ends_with("retry in 1 s"));
        assert!(at(60).is_ok());
        assert!(at(61).unwrap_err().message().ends_with("retry in 39 s"));
    }
}
