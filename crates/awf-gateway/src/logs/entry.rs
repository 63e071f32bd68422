//! One line of `access.log` or `audit.jsonl`, read back.

use std::fmt;

use awf_policy::Target;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Serialises as a line of `awf logs --format json`. No field holds a control character.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Seconds since the epoch.
    pub timestamp: f64,
    pub client_ip: String,
    pub client_port: String,
    pub host: String,
    pub dest_ip: String,
    pub dest_port: String,
    pub protocol: String,
    pub method: String,
    pub status_code: u16,
    pub decision: String,
    pub url: String,
    pub user_agent: String,
    pub domain: String,
    pub is_allowed: bool,
    pub is_https: bool,
    /// The rule that decided and why, where the log recorded them.
    #[serde(skip)]
    pub rule: Option<String>,
    #[serde(skip)]
    pub reason: Option<String>,
}

#[derive(Deserialize)]
struct AuditRecord {
    timestamp: Option<Timestamp>,
    /// What older logs have in place of `timestamp`.
    ts: Option<f64>,
    client: String,
    host: String,
    dest: String,
    method: String,
    status: u16,
    decision: String,
    url: String,
    rule: Option<String>,
    reason: Option<String>,
}

impl Entry {
    /// Reads a line of either log.
    pub fn parse(line: &str) -> Option<Entry> {
        let line = line.trim_start_matches('\u{feff}').trim();
        let mut entry = if line.starts_with('{') { from_audit(line) } else { from_access(line) }?;
        entry.time()?;
        entry.is_allowed = !["TCP_DENIED", "NONE"].iter().any(|d| entry.decision.starts_with(d));
        entry.is_https = entry.method == "CONNECT" || entry.url.starts_with("https://");
        let authority = entry.authority();
        entry.domain = match entry.target() {
            Some(target) => target.host.to_string(),
            None => split_port(authority).0,
        };
        Some(entry)
    }

    pub fn target(&self) -> Option<Target> {
        let default_port = if self.is_https { 443 } else { 80 };
        Target::parse(self.authority(), Some(default_port)).ok().filter(|t| t.host.as_str() != "-")
    }

    pub fn time(&self) -> Option<Timestamp> {
        let seconds = jiff::SignedDuration::try_from_secs_f64(self.timestamp + 0.0005).ok()?;
        Timestamp::from_duration(seconds).ok()
    }

    /// A connection that closed without a request, as a health check does.
    pub(super) fn is_probe(&self) -> bool {
        self.url == "error:transaction-end-before-headers"
    }

    /// The host that was asked for. The `Host` header is only the client's claim.
    fn authority(&self) -> &str {
        match self.url.split_once("://") {
            Some((_, rest)) => rest.split(['/', '?']).next().unwrap_or(rest),
            None if self.method == "CONNECT" => &self.url,
            None => &self.host,
        }
    }
}

/// The line of `awf logs --format pretty`, with the time in UTC.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.time().unwrap_or_default().strftime("%Y-%m-%d %H:%M:%S%.3f");
        write!(f, "[{time}] {} {}", self.method, self.domain)?;
        if let Some(target) = self.target().filter(|target| ![80, 443].contains(&target.port)) {
            write!(f, ":{}", target.port)?;
        }
        let verdict = if self.is_allowed { "ALLOWED" } else { "DENIED" };
        write!(f, " → {} ({verdict})", self.status_code)?;
        match self.user_agent.as_str() {
            "" | "-" => Ok(()),
            agent => write!(f, " [{agent}]"),
        }
    }
}

fn from_access(line: &str) -> Option<Entry> {
    // Records joined by carriage returns would pass for one with a long user agent.
    let (fields, agent) =
        line.strip_suffix('"').filter(|l| !l.contains('\r'))?.split_once(" \"")?;
    let fields: Vec<&str> = fields.split_ascii_whitespace().collect();
    let [time, client, host, dest, protocol, method, status, decision, url] = fields[..] else {
        return None;
    };
    let ((client_ip, client_port), (dest_ip, dest_port)) = (split_port(client), split_port(dest));
    Some(Entry {
        timestamp: time.parse().ok()?,
        client_ip,
        client_port,
        host: printable(host),
        dest_ip,
        dest_port,
        protocol: printable(protocol),
        method: printable(method),
        status_code: status.parse().ok()?,
        decision: printable(decision),
        url: printable(url),
        user_agent: printable(agent),
        ..Entry::default()
    })
}

fn from_audit(line: &str) -> Option<Entry> {
    let record: AuditRecord = serde_json::from_str(line).ok()?;
    let (dest_ip, dest_port) = split_port(&record.dest);
    let timestamp = record.timestamp.map(|time| time.as_millisecond() as f64 / 1000.0);
    Some(Entry {
        timestamp: timestamp.or(record.ts)?,
        client_ip: printable(&record.client),
        client_port: "-".into(),
        host: printable(&record.host),
        dest_ip,
        dest_port,
        protocol: "-".into(),
        method: printable(&record.method),
        status_code: record.status,
        decision: printable(&record.decision),
        url: printable(&record.url),
        rule: record.rule.as_deref().filter(|&rule| rule != "-").map(printable),
        reason: record.reason.as_deref().map(printable),
        ..Entry::default()
    })
}

fn split_port(address: &str) -> (String, String) {
    let (host, port) = address.rsplit_once(':').unwrap_or((address, "-"));
    (printable(host), printable(port))
}

/// Replaces what could drive a terminal or reorder a line. A log may come from anywhere.
pub fn printable(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(is_unsafe, "\u{fffd}")
}
