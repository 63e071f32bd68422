//! `/reflect`, `/health` and `/metrics`. None of them contacts a provider.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use http::{Response, StatusCode};
use serde_json::{Map, Value, json};

use super::{ApiProxy, Reply, json_response};
use crate::{meter::lock, provider::Provider};

/// The upper bounds, in milliseconds, of the histogram of waits for a response's head.
const BUCKETS: [u64; 10] = [10, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000];

pub(super) struct Metrics {
    started: Instant,
    providers: Mutex<[Tally; 5]>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// By the first digit of the status.
    classes: [u64; 5],
    /// One more than `BUCKETS`, for all that took longer.
    buckets: [u64; BUCKETS.len() + 1],
    total: Duration,
    longest: Duration,
}

impl Tally {
    fn count(&self) -> u64 {
        self.classes.iter().sum()
    }

    fn histogram(&self) -> Value {
        let running = self.buckets.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        let running: Vec<u64> = running.collect();
        let percentile = |percent| {
            let bucket = running.partition_point(|sum| sum * 100 < self.count() * percent);
            let bound = BUCKETS.get(bucket).map_or(f64::INFINITY, |bound| *bound as f64);
            bound.min(milliseconds(self.longest))
        };
        let bounds = BUCKETS.iter().map(u64::to_string).chain(["+Inf".to_owned()]);
        json!({
            "p50": percentile(50), "p90": percentile(90), "p99": percentile(99),
            "count": self.count(),
            "sum": milliseconds(self.total),
            "buckets": bounds.zip(running.iter().copied()).collect::<Value>(),
        })
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

impl Metrics {
    pub(super) fn new() -> Self {
        Self { started: Instant::now(), providers: Mutex::default() }
    }

    pub(super) fn count(&self, provider: Provider, status: StatusCode, waited: Duration) {
        let tally = &mut lock(&self.providers)[provider as usize];
        tally.classes[usize::from(status.as_u16() / 100).clamp(1, 5) - 1] += 1;
        tally.buckets[BUCKETS.partition_point(|bound| Duration::from_millis(*bound) < waited)] += 1;
        tally.total += waited;
        tally.longest = tally.longest.max(waited);
    }
}

impl ApiProxy {
    /// The page at `path` on `provider`'s port, if it is one of the proxy's own.
    pub(super) fn status_page(&self, provider: Provider, path: &str) -> Option<Response<Reply>> {
        let page = match (path, provider) {
            ("/reflect", _) => self.reflect(),
            ("/metrics", Provider::OpenAi) => self.metrics_page(),
            ("/health", Provider::OpenAi) => self.health(),
            ("/health", _) => {
                let (code, status) = match self.upstream(provider) {
                    Some(_) => (StatusCode::OK, "healthy"),
                    None => (StatusCode::SERVICE_UNAVAILABLE, "not_configured"),
                };
                let service = format!("awf-api-proxy-{}", provider.name());
                return Some(json_response(code, &json!({"status": status, "service": service})));
            }
            _ => return None,
        };
        Some(json_response(StatusCode::OK, &page))
    }

    fn each_provider<T: Into<Value>>(describe: impl Fn(Provider) -> T) -> Value {
        (Provider::ALL.into_iter().map(|provider| (provider.name(), describe(provider)))).collect()
    }

    /// The body of `/reflect`. Models are listed once an alias has needed them, and no fetch
    /// is ever outstanding at the start, so a client that waits for one need not.
    pub fn reflect(&self) -> Value {
        let endpoints = Provider::ALL.map(|provider| {
            let upstream = self.upstream(provider);
            json!({
                "provider": provider.name(),
                "port": provider.port(),
                "base_url": provider.base_url(),
                "configured": upstream.is_some(),
                "models": upstream.and_then(|upstream| upstream.known_models()),
                "model_metadata": null,
                "models_url": provider.facts().models_path.map(|path| provider.base_url() + path),
            })
        });
        let fallback = |enabled: bool| json!({"enabled": enabled, "strategy": "middle_power"});
        let mut page = self.ledger.reflect();
        page["endpoints"] = json!(endpoints);
        page["providers"] = Self::each_provider(|provider| self.upstream(provider).is_some());
        page["models_fetch_complete"] = true.into();
        page["model_aliases"] = json!(self.settings.models);
        page["model_fallback"] = fallback(self.settings.model_fallback.enabled != Some(false));
        page["model_fallback_effective"] =
            Self::each_provider(|each| fallback(self.falls_back(each)));
        page["model_api_mapping"] = Value::Null;
        page
    }

    fn health(&self) -> Value {
        let tallies = *lock(&self.metrics.providers);
        let requests: u64 = tallies.iter().map(Tally::count).sum();
        let errors: u64 = tallies.iter().flat_map(|tally| &tally.classes[3..]).sum();
        let waited: Duration = tallies.iter().map(|tally| tally.total).sum();
        let rate_limits = Self::each_provider(|provider| {
            Some(self.upstream(provider)?.rate_limiter.as_ref()?.status())
        });
        json!({
            "status": "healthy",
            "service": "awf-api-proxy",
            "squid_proxy": "built in",
            "providers": Self::each_provider(|provider| self.upstream(provider).is_some()),
            "key_validation": {"complete": true, "results": {}},
            "models_fetch_complete": true,
            "metrics_summary": {
                "total_requests": requests,
                "total_errors": errors,
                "active_requests": self.ledger.in_flight(),
                "avg_latency_ms": milliseconds(waited) / requests.max(1) as f64,
            },
            "rate_limits": rate_limits,
        })
    }

    fn metrics_page(&self) -> Value {
        let (mut counters, mut waits) = (Map::new(), Map::new());
        let tallies = *lock(&self.metrics.providers);
        for (name, tally) in Provider::ALL.map(Provider::name).into_iter().zip(tallies) {
            for (digit, count) in (1..).zip(tally.classes).filter(|(_, count)| *count > 0) {
                counters.insert(format!("requests_total:{name}:{digit}xx"), count.into());
            }
            if tally.count() > 0 {
                waits.insert(name.to_owned(), tally.histogram());
            }
        }
        json!({
            "counters": counters,
            "histograms": {"request_duration_ms": waits},
            "gauges": {
                "active_requests": self.ledger.in_flight(),
                "uptime_seconds": self.metrics.started.elapsed().as_secs(),
            },
        })
    }
}
