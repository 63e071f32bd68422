//! Keeps what looks like a credential out of the logs and the summary, whatever the verdict.

use std::io;

use awf_policy::{Denial, Host, Target, Url, find_credential};

use super::journal::Visit;
use super::line::Record;
use crate::refusal::Refusal;

const REDACTED: &str = "[redacted]";
pub(super) const REDACTED_PATH: &str = "/[redacted]";

/// Gives `write` the record without each part that holds a credential.
pub(super) fn redacted(record: &Record, write: impl FnOnce(&Record)) {
    let visit = record.visit;
    let target = visit.target.map(|Target { host, port }| Target {
        host: if is_secret(host.as_str()) { Host::redacted() } else { host.clone() },
        port: *port,
    });
    let url = visit.url.zip(target.clone()).map(|(url, target)| {
        let path = if is_secret(url.path) { REDACTED_PATH } else { url.path };
        Url { scheme: url.scheme, target, path }
    });
    let [method, agent] =
        [visit.method, visit.agent].map(|text| if is_secret(text) { REDACTED } else { text });
    let visit = Visit { method, agent, target: target.as_ref(), url: url.as_ref(), ..*visit };
    let refusal = record.refusal.and_then(replacement);
    write(&Record { visit: &visit, refusal: refusal.as_ref().or(record.refusal), ..*record });
}

/// What stands for a refusal that quotes a credential.
fn replacement(refusal: &Refusal) -> Option<Refusal> {
    let hidden = |error: &io::Error| {
        is_secret(&error.to_string()).then(|| io::Error::new(error.kind(), REDACTED))
    };
    match refusal {
        Refusal::Denied(Denial::Mismatch { what, claimed }) if is_secret(claimed) => {
            Some(Denial::Mismatch { what, claimed: REDACTED.into() }.into())
        }
        Refusal::Unreachable(error) => hidden(error).map(Refusal::Unreachable),
        Refusal::BadAnswer(error) => hidden(error).map(Refusal::BadAnswer),
        Refusal::Malformed(error) => hidden(error).map(Refusal::Malformed),
        Refusal::Denied(_) | Refusal::Busy(_) => None,
    }
}

fn is_secret(text: &str) -> bool {
    find_credential(text).is_some()
}
