//! The hosts and requests in the gateway's log.

use super::timeline::{Event, Kind, Lane, elapsed};
use super::{Logs, grouped, omitted, text, unreadable};
use anyhow::Result;
use awf_gateway::logs::{Entry, Source};
use maud::{Markup, Render, html};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

const MAX_HOSTS: usize = 500;
/// Of allowed and of denied ones each, so that neither crowds out the other.
const MAX_REQUESTS: usize = 1000;

#[derive(Default)]
pub struct Traffic {
    /// Hosts with denials first, then the busiest.
    hosts: Vec<(String, Visits)>,
    requests: Vec<(u64, Entry)>,
    total: usize,
    unreadable: u64,
    pub is_missing: bool,
}

#[derive(Default)]
struct Visits {
    events: Vec<Event>,
    allowed: usize,
    denied: usize,
    denying_rules: BTreeSet<String>,
}

fn kind(entry: &Entry) -> Kind {
    if entry.is_allowed { Kind::Allowed } else { Kind::Denied }
}

impl Traffic {
    pub fn read(logs: &Logs) -> Result<Self> {
        let Some(source) = Source::at(&logs.directory) else {
            return Ok(Self { is_missing: true, ..Self::default() });
        };
        let (mut hosts, mut requests) = (BTreeMap::<_, Visits>::new(), Vec::new());
        let mut totals = [0, 0];
        let unreadable = source.for_each(|entry| {
            let Some(time) = entry.time().and_then(|time| logs.offset(time)) else { return };
            let visits = hosts.entry(entry.domain.clone()).or_default();
            visits.events.push((time, kind(&entry)));
            if entry.is_allowed {
                visits.allowed += 1;
            } else {
                visits.denied += 1;
                visits.denying_rules.extend(entry.rule.clone());
            }
            let total = &mut totals[usize::from(entry.is_allowed)];
            *total += 1;
            if *total <= MAX_REQUESTS {
                requests.push((time, entry));
            }
        })?;
        let mut hosts = Vec::from_iter(hosts);
        hosts.sort_by_key(|(_, visits)| Reverse((visits.denied > 0, visits.events.len())));
        requests.sort_by_key(|(time, _)| *time);
        Ok(Self { hosts, requests, total: totals.iter().sum(), unreadable, is_missing: false })
    }

    /// How many hosts had a request allowed, and how many had one denied.
    pub fn host_counts(&self) -> (usize, usize) {
        let count = |of: fn(&Visits) -> usize| self.hosts.iter().filter(|(_, v)| of(v) > 0).count();
        (count(|visits| visits.allowed), count(|visits| visits.denied))
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane<'_>> {
        self.hosts.iter().map(|(name, visits)| Lane { name, events: &visits.events })
    }

    fn hosts(&self) -> Markup {
        html! {
            table {
                tr { th { "Host" } th.number { "Allowed" } th.number { "Denied" } th { "Denied by" } }
                @for (name, visits) in self.hosts.iter().take(MAX_HOSTS) {
                    tr {
                        td { code { (text(name)) } }
                        td.number { (grouped(visits.allowed)) }
                        td.number.bad[visits.denied > 0] { (grouped(visits.denied)) }
                        td { @for rule in &visits.denying_rules { (text(rule)) " " } }
                    }
                }
            }
            (omitted(self.hosts.len().saturating_sub(MAX_HOSTS), "hosts", "awf logs stats"))
        }
    }

    fn requests(&self) -> Markup {
        html! {
            table {
                tr { th.number { "Time" } th { "Verdict" } th { "Status" } th { "Request" } }
                @for (time, entry) in &self.requests {
                    tr {
                        td.number { (elapsed(*time)) }
                        td class=(kind(entry).name()) { (kind(entry).name()) }
                        td { (entry.status_code) }
                        td {
                            code { (text(&entry.method)) " " (text(&entry.url)) }
                            @if let Some(reason) = &entry.reason { div.quiet { (text(reason)) } }
                        }
                    }
                }
            }
            (omitted(self.total - self.requests.len(), "requests", "awf logs"))
        }
    }
}

impl Render for Traffic {
    fn render(&self) -> Markup {
        html! {
            h2 { "Hosts" }
            @if self.is_missing {
                p.bad { "This run's logs are missing, so its requests and tokens are unknown." }
            } @else if self.hosts.is_empty() {
                p.quiet { "The command asked for no host." }
            } @else {
                (self.hosts())
                details { summary { "Requests: " (grouped(self.total)) } (self.requests()) }
            }
            (unreadable(self.unreadable))
        }
    }
}
