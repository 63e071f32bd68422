//! The run's limits, what has been spent against them, and what happens when one is reached.

use std::{
    num::NonZeroU64,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{Settings, proxy::Refusal};

/// No run may spend more credits than this, whatever its settings say.
const CREDIT_CEILING: f64 = 10_000.0;

/// The shares of a budget, in percent, at which the agent is warned.
const WARNINGS: [u8; 4] = [80, 90, 95, 99];

/// An agent is stuck once it has been refused this many times over at least this long. Agents
/// that give up by themselves do so sooner, and keep their own exit status.
const STUCK: [(u64, Duration); 2] = [(4, Duration::from_secs(10)), (30, Duration::from_secs(1))];

/// An amount of each thing that adds up over a run.
#[derive(Clone, Copy, Default)]
pub(super) struct Charge {
    pub(super) runs: f64,
    pub(super) effective_tokens: f64,
    pub(super) credits: f64,
}

impl Charge {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            effective_tokens: self.effective_tokens + other.effective_tokens,
            credits: self.credits + other.credits,
        }
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self {
            runs: self.runs - other.runs,
            effective_tokens: self.effective_tokens - other.effective_tokens,
            credits: self.credits - other.credits,
        }
    }
}

pub(super) struct Budget {
    max_runs: Option<u64>,
    pub(super) max_effective_tokens: Option<u64>,
    pub(super) max_credits: Option<f64>,
    max_cache_misses: Option<u64>,
    max_denials: Option<u64>,
    warns: bool,
    time_limit: Option<Duration>,
    started: Instant,

    pub(super) runs: u64,
    pub(super) effective_tokens: f64,
    pub(super) credits: f64,
    /// Responses in a row that read nothing from the prompt cache.
    pub(super) cache_misses: u64,
    /// The provider's 401 and 403 responses.
    pub(super) denials: u64,
    /// The highest warning given so far, of tokens and of time.
    warned: [u8; 2],
    /// When a limit first refused a request, and how many it has refused.
    refusals: Option<(Instant, u64)>,
}

impl Budget {
    pub(super) fn new(settings: &Settings) -> Self {
        let proxy = &settings.api_proxy;
        Self {
            max_runs: proxy.max_turns.or(proxy.max_runs).map(NonZeroU64::get),
            max_effective_tokens: proxy.max_effective_tokens.map(NonZeroU64::get),
            max_credits: proxy.max_ai_credits,
            max_cache_misses: proxy.max_cache_misses.map(NonZeroU64::get),
            max_denials: proxy.max_permission_denied.map(NonZeroU64::get),
            warns: proxy.enable_token_steering,
            time_limit: settings.agent_timeout,
            started: Instant::now(),
            runs: 0,
            effective_tokens: 0.0,
            credits: 0.0,
            cache_misses: 0,
            denials: 0,
            warned: [0; 2],
            refusals: None,
        }
    }

    fn credit_limit(&self) -> f64 {
        self.max_credits.unwrap_or(CREDIT_CEILING).min(CREDIT_CEILING)
    }

    /// The first limit that has been reached. Each is a 403, since agents retry a 429 for ever.
    pub(super) fn spent(&self) -> Option<Refusal> {
        let reached = |count: f64, limit: Option<u64>| limit.filter(|limit| count >= *limit as f64);
        let (kind, message, extras) = if let Some(max) =
            reached(self.effective_tokens, self.max_effective_tokens)
        {
            let total = self.effective_tokens;
            (
                "effective_tokens_limit_exceeded",
                format!(
                    "{total:.0} of {max} effective tokens are spent (apiProxy.maxEffectiveTokens)"
                ),
                json!({"total_effective_tokens": total, "max_effective_tokens": max}),
            )
        } else if let Some(max) = reached(self.runs as f64, self.max_runs) {
            (
                "max_runs_exceeded",
                format!("all {max} model calls are spent (apiProxy.maxTurns)"),
                json!({"invocation_count": self.runs, "max_runs": max}),
            )
        } else if let Some(max) = reached(self.cache_misses as f64, self.max_cache_misses) {
            (
                "max_cache_misses_exceeded",
                format!(
                    "{max} responses in a row missed the prompt cache (apiProxy.maxCacheMisses)"
                ),
                json!({"consecutive_cache_misses": self.cache_misses, "max_cache_misses": max}),
            )
        } else if let Some(max) = reached(self.denials as f64, self.max_denials) {
            (
                "permission_denied_limit_exceeded",
                format!(
                    "the provider denied {max} requests (apiProxy.maxPermissionDenied); check its key"
                ),
                json!({"denied_count": self.denials, "max_permission_denied": max}),
            )
        } else if self.credits >= self.credit_limit() {
            let (total, max) = (self.credits, self.credit_limit());
            let hard_cap = max >= CREDIT_CEILING;
            let source = if hard_cap { "the ceiling for any run" } else { "apiProxy.maxAiCredits" };
            (
                "ai_credits_limit_exceeded",
                format!("{total:.2} of {max} AI credits are spent ({source})"),
                json!({"total_ai_credits": total, "max_ai_credits": max, "hard_cap": hard_cap}),
            )
        } else {
            return None;
        };
        Some(Refusal::new(403, kind, message).with(extras))
    }

    /// Whether the limits would still be unmet if the requests in flight cost `reserved`.
    pub(super) fn has_room_after(&self, reserved: Charge) -> bool {
        let under = |count: f64, limit: Option<u64>| limit.is_none_or(|limit| count < limit as f64);
        under(self.runs as f64 + reserved.runs, self.max_runs)
            && under(self.effective_tokens + reserved.effective_tokens, self.max_effective_tokens)
            && self.credits + reserved.credits < self.credit_limit()
    }

    /// Counts a refusal by [`spent`](Self::spent), and returns whether the agent is stuck.
    pub(super) fn count_refusal(&mut self, now: Instant) -> bool {
        let (first, count) = self.refusals.get_or_insert((now, 0));
        *count += 1;
        (STUCK.iter()).any(|(times, span)| *count >= *times && now - *first >= *span)
    }

    pub(super) fn refused_requests(&self) -> u64 {
        self.refusals.map_or(0, |(_, count)| count)
    }

    /// A warning that is due. Each is given once.
    pub(super) fn take_warning(&mut self) -> Option<String> {
        if !self.warns {
            return None;
        }
        let tokens = self.max_effective_tokens.map(|max| self.effective_tokens / max as f64);
        let tokens = tokens.unwrap_or(0.0).max(self.credits / self.credit_limit());
        let time = self.time_limit.map(|limit| self.started.elapsed().div_duration_f64(limit));
        let shares = [("TOKEN", "token", tokens), ("TIME", "time", time.unwrap_or(0.0))];
        shares.into_iter().zip(&mut self.warned).find_map(|((tag, budget, share), warned)| {
            let passed = |percent: &u8| share * 100.0 >= f64::from(*percent);
            *warned = WARNINGS.into_iter().rfind(passed).filter(|percent| percent > warned)?;
            Some(format!(
                "[AWF {tag} WARNING] You have used {warned}% of this run's {budget} budget. \
                 Finish the most important work and save it now."
            ))
        })
    }

    /// The counters that `/reflect` shows.
    pub(super) fn reflect(&self) -> Value {
        let left = |count: u64, limit: Option<u64>| limit.map(|limit| limit.saturating_sub(count));
        json!({
            "runs": {
                "enabled": self.max_runs.is_some(),
                "max_runs": self.max_runs,
                "invocation_count": self.runs,
                "remaining_runs": left(self.runs, self.max_runs),
            },
            "cache_misses": {
                "enabled": self.max_cache_misses.is_some(),
                "max_cache_misses": self.max_cache_misses,
                "consecutive_cache_misses": self.cache_misses,
                "remaining_cache_misses": left(self.cache_misses, self.max_cache_misses),
            },
            "permission_denied": {
                "enabled": self.max_denials.is_some(),
                "max_permission_denied": self.max_denials,
                "denied_count": self.denials,
            },
            "ai_credits": {"total": self.credits},
        })
    }
}
