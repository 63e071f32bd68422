//! Requests counted by domain, for `awf logs stats` and `awf logs summary`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::attribute::Attributor;
use super::table::{Format, table};
use super::{Entry, Manifest, RuleHits, Source};
use crate::Error;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    pub total_requests: u64,
    pub allowed_requests: u64,
    pub denied_requests: u64,
    pub unique_domains: usize,
    pub time_range: Option<TimeRange>,
    pub by_domain: BTreeMap<String, Counts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by_rule: Option<Vec<RuleHits>>,
    /// Lines that were not requests.
    #[serde(skip)]
    pub unreadable: u64,
}

/// In seconds since the epoch.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TimeRange {
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub allowed: u64,
    pub denied: u64,
    pub total: u64,
}

impl Stats {
    pub fn collect(source: &Source, manifest: Option<&Manifest>) -> Result<Stats, Error> {
        let mut stats = Stats::default();
        let mut attributor = manifest.map(Attributor::new);
        let peers = manifest.map_or(&[][..], |manifest| &manifest.topology_peers);
        stats.unreadable = source.for_each(|mut entry| {
            if entry.is_allowed || !is_internal(&entry, peers) {
                attributor.iter_mut().for_each(|attributor| attributor.attribute(&mut entry));
                stats.count(entry);
            }
        })?;
        stats.unique_domains = stats.by_domain.len();
        stats.by_rule = attributor.map(|attributor| attributor.hits);
        Ok(stats)
    }

    fn count(&mut self, entry: Entry) {
        let (allowed, denied) = (u64::from(entry.is_allowed), u64::from(!entry.is_allowed));
        self.total_requests += 1;
        self.allowed_requests += allowed;
        self.denied_requests += denied;
        let counts = self.by_domain.entry(entry.domain).or_default();
        counts.total += 1;
        counts.allowed += allowed;
        counts.denied += denied;
        let time = entry.timestamp;
        let range = self.time_range.get_or_insert(TimeRange { start: time, end: time });
        (range.start, range.end) = (range.start.min(time), range.end.max(time));
    }

    pub fn render(&self, format: Format) -> String {
        let mut domains: Vec<_> = self.by_domain.iter().collect();
        domains.sort_by_key(|(_, counts)| Reverse(counts.total));
        let rows = domains.into_iter().map(|(domain, counts)| {
            [domain.clone(), counts.allowed.to_string(), counts.denied.to_string()]
        });
        let table = table(format, ["Domain", "Allowed", "Denied"], rows);
        let plural = |count: u64| if count == 1 { "" } else { "s" };
        let (total, domains) = (self.total_requests, self.unique_domains as u64);
        let totals = format!(
            "{total} request{} | {} allowed | {} blocked | {domains} unique domain{}",
            plural(total),
            self.allowed_requests,
            self.denied_requests,
            plural(domains),
        );
        match format {
            Format::Json => super::table::json(self),
            Format::Pretty => format!("Firewall Statistics\n{totals}\n{table}"),
            Format::Markdown => format!(
                "<details>\n<summary>Firewall Activity</summary>\n\n▼ {totals}\n{table}\n</details>\n"
            ),
        }
    }
}

/// A stray request for one of the run's own services, which says nothing about the allowlist.
fn is_internal(entry: &Entry, peers: &[String]) -> bool {
    let is_ours = |address: std::net::Ipv4Addr| address.octets().starts_with(&[172, 30, 0]);
    entry.domain == "api-proxy"
        || peers.contains(&entry.domain)
        || entry.domain.parse().is_ok_and(is_ours)
}
