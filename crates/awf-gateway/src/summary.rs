//! What the gateway has to say when the run ends.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_LISTED: usize = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Allowed requests and tunnels, by host.
    pub allowed: BTreeMap<String, u64>,
    /// The most often denied first.
    pub denied: Vec<DeniedHost>,
    /// Requests that the logs had no room for.
    pub unlogged: u64,
    /// Why the logs are incomplete, if writing them failed.
    pub log_error: Option<String>,
    pub api: awf_credentials::Summary,
}

/// The denials of one target under one rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeniedHost {
    /// The host, with its port unless that is 80 or 443.
    pub target: String,
    pub count: u64,
    pub rule: String,
    pub reason: String,
    /// The flag and value that would allow it.
    pub remedy: Option<(String, String)>,
}

impl Summary {
    /// A few lines for the operator: what was denied, and the flags that would allow it. There
    /// are none after an uneventful run.
    pub fn report(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let (listed, rest) = self.denied.split_at(self.denied.len().min(MAX_LISTED));
        if !listed.is_empty() {
            lines.push("The firewall denied:".into());
        }
        for DeniedHost { target, count, reason, .. } in listed {
            let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
            lines.push(format!("  {target}{times}: {reason}"));
        }
        if !rest.is_empty() {
            lines.push(format!("  and {} more, which `awf logs suggest` lists", rest.len()));
        }
        let flags = join_flags(listed.iter().filter_map(|denied| denied.remedy.as_ref()));
        if !flags.is_empty() {
            lines.push(format!("To allow what you trust, add: {flags}"));
        }
        if self.unlogged > 0 {
            let count = self.unlogged;
            lines.push(format!(
                "The firewall's logs reached their size limit and omit {count} requests"
            ));
        }
        if let Some(error) = &self.log_error {
            lines.push(format!("The firewall's logs are incomplete: {error}"));
        }
        lines
    }
}

/// Writes remedies as a command line, each flag once. Only an IPv6 address needs quoting.
pub(crate) fn join_flags<'a>(remedies: impl Iterator<Item = &'a (String, String)>) -> String {
    let mut flags: BTreeMap<&str, std::collections::BTreeSet<&str>> = BTreeMap::new();
    for (flag, value) in remedies {
        flags.entry(flag).or_default().insert(value);
    }
    let words = flags.into_iter().map(|(flag, values)| {
        let values = Vec::from_iter(values).join(",");
        let quote = if values.contains('[') { "'" } else { "" };
        format!("{flag} {quote}{values}{quote}")
    });
    words.collect::<Vec<_>>().join(" ")
}
