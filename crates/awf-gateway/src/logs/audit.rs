//! Each request with the rule that decided it, for `awf logs audit` and `awf logs suggest`.

use std::collections::BTreeMap;

use awf_policy::{AddressClass, Denial};
use serde::Serialize;

use super::attribute::Attributor;
use super::journal::listed_as;
use super::table::{Format, json, table};
use super::{Entry, Manifest, RuleHits, Source};
use crate::Error;
use crate::summary::join_flags;

/// Narrows an audit. The default keeps everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub rule: Option<String>,
    /// A part of the domain, in any letter case.
    pub domain: Option<String>,
    pub allowed: Option<bool>,
}

#[derive(Debug, Default)]
pub struct Audit {
    /// All the log's requests, before filtering.
    pub total: u64,
    pub unreadable: u64,
    requests: Vec<Request>,
    rules: Vec<RuleHits>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    timestamp: f64,
    domain: String,
    method: String,
    status: u16,
    decision: &'static str,
    matched_rule: String,
    match_reason: String,
    url: String,
}

impl Audit {
    pub fn collect(source: &Source, manifest: &Manifest, filter: &Filter) -> Result<Audit, Error> {
        let mut audit = Audit::default();
        let mut attributor = Attributor::new(manifest);
        let part = filter.domain.as_deref().unwrap_or_default().to_ascii_lowercase();
        audit.unreadable = source.for_each(|mut entry| {
            audit.total += 1;
            if !entry.domain.contains(&part) || filter.allowed == Some(!entry.is_allowed) {
                return;
            }
            attributor.attribute(&mut entry);
            let matched_rule = entry.rule.unwrap_or_else(|| "unknown".into());
            if filter.rule.as_ref().is_none_or(|rule| *rule == matched_rule) {
                audit.requests.push(Request {
                    timestamp: entry.timestamp,
                    domain: entry.domain,
                    method: entry.method,
                    status: entry.status_code,
                    decision: if entry.is_allowed { "allowed" } else { "denied" },
                    matched_rule,
                    match_reason: entry.reason.unwrap_or_else(|| "No rule matches".into()),
                    url: entry.url,
                });
            }
        })?;
        audit.rules = attributor.hits;
        audit.rules.retain(|rule| filter.rule.as_ref().is_none_or(|id| *id == rule.rule_id));
        Ok(audit)
    }

    pub fn render(&self, format: Format) -> String {
        if format == Format::Json {
            return json(&self.requests);
        }
        let rules = self
            .rules
            .iter()
            .cloned()
            .map(|rule| [rule.rule_id, rule.action, rule.hits.to_string(), rule.description]);
        let mut denials: BTreeMap<[&str; 3], u64> = BTreeMap::new();
        for r in self.requests.iter().filter(|request| request.decision == "denied") {
            *denials.entry([&r.domain, &r.matched_rule, &r.match_reason]).or_default() += 1;
        }
        let denials = denials.into_iter().map(|([domain, rule, reason], count)| {
            [domain.into(), count.to_string(), rule.into(), reason.into()]
        });
        format!(
            "{}Firewall Audit\n{}{}",
            if format == Format::Markdown { "## " } else { "" },
            table(format, ["Rule", "Action", "Hits", "Description"], rules),
            table(format, ["Denied", "Requests", "Rule", "Reason"], denials),
        )
    }
}

/// The flags that would have allowed a run's denied requests.
#[derive(Debug, Default)]
pub struct Suggestions {
    pub unreadable: u64,
    /// How many denials each flag and value would lift.
    remedies: BTreeMap<(String, String), u64>,
}

impl Suggestions {
    pub fn collect(source: &Source, manifest: Option<&Manifest>) -> Result<Suggestions, Error> {
        let mut attributor = manifest.map(Attributor::new);
        let mut remedies = BTreeMap::new();
        let unreadable = source.for_each(|mut entry| {
            if !entry.is_allowed {
                attributor.iter_mut().for_each(|attributor| attributor.attribute(&mut entry));
                if let Some((flag, value)) = remedy(&entry) {
                    *remedies.entry((flag.to_owned(), value)).or_default() += 1;
                }
            }
        })?;
        Ok(Suggestions { unreadable, remedies })
    }

    /// For a terminal, one line to add to a command, or nothing if no flag would help.
    pub fn render(&self, format: Format) -> String {
        if format == Format::Pretty && !self.remedies.is_empty() {
            return join_flags(self.remedies.keys()) + "\n";
        }
        if format == Format::Json {
            let objects = self.remedies.iter().map(|((flag, value), count)| {
                serde_json::json!({"flag": flag, "value": value, "denied": count})
            });
            return json(&objects.collect::<Vec<_>>());
        }
        let rows =
            self.remedies.iter().map(|((f, v), count)| [f.clone(), v.clone(), count.to_string()]);
        table(format, ["Flag", "Value", "Denied"], rows)
    }
}

/// Rebuilt from the parsed target, so that no text from a log reaches a command line.
fn remedy(entry: &Entry) -> Option<(&'static str, String)> {
    let target = listed_as(&entry.target()?, &entry.method);
    match entry.rule.as_deref().unwrap_or("deny-default") {
        "deny-internal-address" => {
            let address = entry.reason.as_ref()?.split(' ').next()?.parse().ok()?;
            Denial::Address(address, AddressClass::of(address)).remedy(&target)
        }
        "deny-default" | "deny-raw-ipv4" | "deny-raw-ipv6" => target.remedy(),
        rule => target.remedy().filter(|_| rule.ends_with("unsafe-ports")),
    }
}
