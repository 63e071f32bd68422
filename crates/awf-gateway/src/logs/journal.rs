//! Records every verdict, in the logs and for the run's summary.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use awf_policy::{Denial, Host, Target, Url};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::line::{Formatter, Record};
use super::redact::redacted;
use super::{ACCESS_LOG, AUDIT_LOG, create_log};
use crate::http1::Request;
use crate::net::dial::Hop;
use crate::refusal::Refusal;
use crate::{DeniedHost, Error, Summary};

const FLUSH_AFTER: Duration = Duration::from_millis(20);
const FLUSH_BYTES: usize = 64 << 10;
/// Past this many bytes in the two logs together, only a host's first verdict is written, so that
/// a flood can neither fill the disk nor hide where the guest went next.
const MAX_LOG_BYTES: usize = 512 << 20;
const MAX_TALLIED: usize = 10_000;
/// A full log has room for this many hosts besides, and then for each rule's first verdict.
const MAX_LATE: usize = 50_000;

/// Who asked for what.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub client: SocketAddr,
    pub method: &'a str,
    pub version: &'a str,
    pub agent: &'a str,
    pub target: Option<&'a Target>,
    pub url: Option<&'a Url<'a>>,
}

impl<'a> Visit<'a> {
    pub fn unknown(client: SocketAddr) -> Visit<'a> {
        Visit { client, method: "-", version: "0.0", agent: "", target: None, url: None }
    }

    pub fn url(client: SocketAddr, method: &'a str, url: &'a Url) -> Visit<'a> {
        Visit { method, target: Some(&url.target), url: Some(url), ..Visit::unknown(client) }
    }

    pub fn request(client: SocketAddr, request: &Request<'a>, url: &'a Url) -> Visit<'a> {
        Visit::url(client, request.method, url).made_by(request)
    }

    pub fn tunnel(
        client: SocketAddr,
        target: &'a Target,
        request: Option<&Request<'a>>,
    ) -> Visit<'a> {
        let visit = Visit { method: "CONNECT", target: Some(target), ..Visit::unknown(client) };
        request.map_or(visit, |request| visit.made_by(request))
    }

    pub fn query(client: SocketAddr, target: &'a Target) -> Visit<'a> {
        Visit { method: QUERY, target: Some(target), ..Visit::unknown(client) }
    }

    pub fn is_tunnel(&self) -> bool {
        self.method == "CONNECT"
    }

    fn made_by(self, request: &Request<'a>) -> Visit<'a> {
        Visit { version: request.version(), agent: request.agent, ..self }
    }
}

/// The method under which a look-up at the guest's resolver is logged.
pub(super) const QUERY: &str = "DNS";

pub(crate) struct Journal {
    state: Mutex<State>,
    unflushed: Notify,
    redacts: bool,
}

struct State {
    access: Log,
    audit: Log,
    formatter: Formatter,
    bytes_left: usize,
    allowed: HashMap<Host, u64>,
    denied: HashMap<(Target, &'static str), DeniedHost>,
    /// The hosts past the tally that were logged once the log was full, each under its rule.
    late: HashSet<(Option<Host>, String)>,
    summary: Summary,
}

struct Log {
    file: File,
    lines: String,
}

impl Journal {
    pub fn open(directory: &Path, redacts: bool) -> Result<Journal, Error> {
        let open = |name| {
            let path = directory.join(name);
            let file = create_log(&path).map_err(|source| Error::OpenLog { path, source });
            file.map(|file| Log { file, lines: String::new() })
        };
        let state = State {
            access: open(ACCESS_LOG)?,
            audit: open(AUDIT_LOG)?,
            formatter: Formatter::default(),
            bytes_left: MAX_LOG_BYTES,
            allowed: HashMap::new(),
            denied: HashMap::new(),
            late: HashSet::new(),
            summary: Summary::default(),
        };
        Ok(Journal { state: Mutex::new(state), unflushed: Notify::new(), redacts })
    }

    /// Starts the line of a visit that `rule_id` has allowed so far.
    pub fn pending<'a>(&'a self, visit: Visit<'a>, rule_id: &'a str) -> Pending<'a> {
        Pending { journal: Some(self), visit, rule_id, hop: None }
    }

    pub fn refuse(&self, visit: &Visit, refusal: &Refusal) {
        self.pending(*visit, "-").refuse(refusal);
    }

    fn record(&self, record: &Record) {
        match self.redacts {
            true => redacted(record, |record| self.write(record)),
            false => self.write(record),
        }
    }

    fn write(&self, record: &Record) {
        let state = &mut *self.state.lock();
        let is_new = state.tally(record);
        if state.bytes_left == 0 && !is_new {
            state.summary.unlogged += 1;
            return;
        }
        if state.access.lines.is_empty() {
            self.unflushed.notify_one();
        }
        state.formatter.write(record, &mut state.access.lines, &mut state.audit.lines);
        if state.audit.lines.len() >= FLUSH_BYTES {
            state.flush();
        }
    }

    /// Writes lines out shortly after they are recorded, forever.
    pub async fn keep_flushing(&self) {
        loop {
            self.unflushed.notified().await;
            tokio::time::sleep(FLUSH_AFTER).await;
            self.state.lock().flush();
        }
    }

    pub fn close(&self) -> Summary {
        let state = &mut *self.state.lock();
        state.flush();
        let mut denied: Vec<DeniedHost> = state.denied.drain().map(|(_, denied)| denied).collect();
        denied.sort_by(|a, b| (b.count, &a.target, &a.rule).cmp(&(a.count, &b.target, &b.rule)));
        let allowed = state.allowed.drain().map(|(host, n)| (host.to_string(), n)).collect();
        Summary { allowed, denied, ..std::mem::take(&mut state.summary) }
    }
}

impl State {
    /// Counts the record, and tells whether it is the first of its kind for its host.
    fn tally(&mut self, record: &Record) -> bool {
        let Some(target) = record.visit.target else {
            return false;
        };
        let count = match record.refusal {
            Some(Refusal::Denied(denial)) => {
                let key = (listed_as(target, record.visit.method), denial.rule_id());
                if self.denied.len() >= MAX_TALLIED && !self.denied.contains_key(&key) {
                    return self.note_late(target, record.rule_id);
                }
                let denied = self.denied.entry(key);
                &mut denied.or_insert_with_key(|(target, _)| describe(target, denial)).count
            }
            _ if self.allowed.len() >= MAX_TALLIED && !self.allowed.contains_key(&target.host) => {
                return self.note_late(target, record.rule_id);
            }
            _ => self.allowed.entry(target.host.clone()).or_default(),
        };
        *count += 1;
        *count == 1
    }

    /// Tells whether a host that the tally has no room for is new to the full log.
    fn note_late(&mut self, target: &Target, rule_id: &str) -> bool {
        let host = (self.late.len() < MAX_LATE).then(|| target.host.clone());
        self.bytes_left == 0 && self.late.insert((host, rule_id.into()))
    }

    fn flush(&mut self) {
        for log in [&mut self.access, &mut self.audit] {
            if let Err(error) = log.file.write_all(log.lines.as_bytes()) {
                self.summary.log_error.get_or_insert(error.to_string());
            }
            self.bytes_left = self.bytes_left.saturating_sub(log.lines.len());
            log.lines.clear();
        }
    }
}

/// A look-up has no port of its own, and one rule serves both web ports.
pub(super) fn listed_as(target: &Target, method: &str) -> Target {
    let is_web = method == QUERY || (target.port == 80 && !target.is_host());
    Target { host: target.host.clone(), port: if is_web { 443 } else { target.port } }
}

fn describe(target: &Target, denial: &Denial) -> DeniedHost {
    DeniedHost {
        target: if target.port == 443 { target.host.to_string() } else { target.to_string() },
        count: 0,
        rule: denial.rule_id().into(),
        reason: denial.to_string(),
        remedy: denial.remedy(target).map(|(flag, value)| (flag.into(), value)),
    }
}

/// A line that is written exactly once: when its outcome is known, or else when it is dropped.
pub(crate) struct Pending<'a> {
    journal: Option<&'a Journal>,
    visit: Visit<'a>,
    rule_id: &'a str,
    pub hop: Option<Hop>,
}

impl Pending<'_> {
    pub fn allow(&mut self, status: u16) {
        self.write(status, None);
    }

    pub fn refuse(&mut self, refusal: &Refusal) {
        if let Refusal::Denied(denial) = refusal {
            (self.rule_id, self.hop) = (denial.rule_id(), None);
        }
        self.write(refusal.status().as_u16(), Some(refusal));
    }

    fn write(&mut self, status: u16, refusal: Option<&Refusal>) {
        let (visit, hop, rule_id) = (&self.visit, self.hop, self.rule_id);
        if let Some(journal) = self.journal.take() {
            journal.record(&Record { visit, hop, status, rule_id, refusal });
        }
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.allow(if self.visit.is_tunnel() && self.hop.is_some() { 200 } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_still_shows_each_new_host() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal::open(directory.path(), false).unwrap();
        journal.state.lock().bytes_left = 1;
        let deny = |name: &str| {
            let target = Target::parse(name, Some(443)).unwrap();
            let visit = Visit::tunnel("172.30.0.20:1".parse().unwrap(), &target, None);
            journal.refuse(&visit, &Denial::NotListed.into());
        };
        (0..10_000).for_each(|_| deny("flood.test"));
        deny("next.test");

        let summary = journal.close();
        let log = std::fs::read_to_string(directory.path().join(ACCESS_LOG)).unwrap();
        assert!(log.len() < FLUSH_BYTES);
        assert!(log.lines().last().unwrap().contains("next.test"));
        assert_eq!(summary.unlogged + log.lines().count() as u64, 10_001);
        assert_eq!(summary.denied[0].count, 10_000);
    }

    #[test]
    fn a_flood_of_names_hides_no_host_under_another_rule() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal::open(directory.path(), false).unwrap();
        journal.state.lock().bytes_left = 0;
        let is_logged = |name: &str, rule_id: &str| {
            let target = Target::parse(name, Some(443)).unwrap();
            let visit = Visit::tunnel("172.30.0.20:1".parse().unwrap(), &target, None);
            let before = journal.state.lock().summary.unlogged;
            journal.pending(visit, rule_id).allow(200);
            journal.state.lock().summary.unlogged == before
        };
        let flood = |n| is_logged(&format!("{n}.flood.test"), "flood");
        assert!((0..=MAX_TALLIED).all(flood));
        assert!(!flood(MAX_TALLIED));
        assert!((1..=MAX_LATE).all(|n| flood(MAX_TALLIED + n)));
        assert!(!is_logged("more.flood.test", "flood"));
        assert!(is_logged("next.test", "next"));
    }
}
