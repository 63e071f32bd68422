//! One record, in the formats of `access.log` and `audit.jsonl`.

use std::fmt::Write;

use awf_policy::Denial;
use jiff::Timestamp;

use super::journal::Visit;
use super::redact::REDACTED_PATH;
use crate::net::dial::Hop;
use crate::refusal::Refusal;

const SCHEMA: &str = concat!("audit/v", env!("CARGO_PKG_VERSION"));
const MAX_PATH: usize = 2048;
const MAX_AGENT: usize = 256;
const MAX_METHOD: usize = 32;
const MAX_REASON: usize = 1024;

pub(super) struct Record<'a> {
    pub visit: &'a Visit<'a>,
    pub hop: Option<Hop>,
    pub status: u16,
    pub rule_id: &'a str,
    pub refusal: Option<&'a Refusal>,
}

/// Holds the fields that both formats share, so that each is formatted once.
#[derive(Default)]
pub(super) struct Formatter {
    second: i64,
    date_time: String,
    client: String,
    host: String,
    dest: String,
    method: String,
    url: String,
}

impl Formatter {
    pub fn write(&mut self, record: &Record, access: &mut String, audit: &mut String) {
        let now = Timestamp::now();
        if now.as_second() != self.second {
            self.second = now.as_second();
            self.date_time = now.strftime("%Y-%m-%dT%H:%M:%S").to_string();
        }
        self.fill(record).expect("writing to a string cannot fail");
        let Formatter { date_time, client, host, dest, method, url, .. } = &*self;
        let visit = record.visit;
        let mut numbers = [itoa::Buffer::new(); 4];
        let [second, milli, port, status] = &mut numbers;
        let (second, port) = (second.format(self.second), port.format(visit.client.port()));
        let milli = &milli.format(1000 + now.subsec_millisecond())[1..];
        let status = status.format(record.status);
        let result = match record.refusal {
            Some(Refusal::Denied(_)) => "TCP_DENIED",
            Some(Refusal::Malformed(_) | Refusal::Busy(_)) => "NONE_NONE",
            _ if visit.is_tunnel() => "TCP_TUNNEL",
            _ => "TCP_MISS",
        };
        let hierarchy = match record.hop {
            None => "HIER_NONE",
            Some(Hop { is_parent: true, .. }) => "FIRSTUP_PARENT",
            Some(_) => "HIER_DIRECT",
        };

        #[rustfmt::skip]
        access.extend([
            second, ".", milli, " ", client, ":", port, " ", host, " ", dest, " ", visit.version, " ",
            method, " ", status, " ", result, ":", hierarchy, " ", url, " \"",
        ]);
        push_text(access, if visit.agent.is_empty() { "-" } else { visit.agent }, MAX_AGENT, true);
        access.push_str("\"\n");

        #[rustfmt::skip]
        audit.extend([
            r#"{"_schema":""#, SCHEMA, r#"","timestamp":""#, date_time, ".", milli,
            r#"Z","event":"http_access","client":""#, client, r#"","host":""#, host,
            r#"","dest":""#, dest, r#"","method":""#, method, r#"","status":"#, status,
            r#","decision":""#, result, r#"","url":""#, url, r#"","rule":""#, record.rule_id,
        ]);
        if let Some(refusal) = record.refusal {
            audit.push_str(r#"","reason":""#);
            push_text(audit, &refusal.to_string().replace('"', "'"), MAX_REASON, true);
        }
        audit.push_str("\"}\n");
    }

    fn fill(&mut self, record: &Record) -> std::fmt::Result {
        let Formatter { client, host, dest, method, url, .. } = self;
        [&mut *client, host, dest, method, url].into_iter().for_each(String::clear);
        let visit = record.visit;
        write!(client, "{}", visit.client.ip())?;
        match record.hop {
            Some(hop) => write!(dest, "{}", hop.address)?,
            None => dest.push_str("-:-"),
        }
        push_text(method, visit.method, MAX_METHOD, false);
        match (visit.url, visit.target) {
            (Some(requested), _) => {
                write!(host, "{}", requested.authority())?;
                write!(url, "{}://{host}", requested.scheme)?;
                // Queries often carry tokens, so only their presence is recorded.
                let path = requested.path.split_inclusive('?').next().unwrap_or("/");
                let is_secret =
                    matches!(record.refusal, Some(Refusal::Denied(Denial::Credential(_))));
                push_text(url, if is_secret { REDACTED_PATH } else { path }, MAX_PATH, false);
            }
            (None, Some(target)) => {
                write!(host, "{target}")?;
                url.push_str(host);
            }
            (None, None) => {
                host.push('-');
                url.push_str("error:invalid-request");
            }
        }
        Ok(())
    }
}

/// Appends a guest's text, percent-encoding whatever could end a field, a line or a JSON string,
/// or drive a terminal.
fn push_text(out: &mut String, text: &str, limit: usize, spaces: bool) {
    let text = &text[..text.floor_char_boundary(limit)];
    let is_plain =
        |b: u8| (b.is_ascii_graphic() && b != b'"' && b != b'\\') || (spaces && b == b' ');
    if text.bytes().all(is_plain) {
        return out.push_str(text);
    }
    for byte in text.bytes() {
        match is_plain(byte) {
            true => out.push(byte.into()),
            false => out.push_str(&format!("%{byte:02X}")),
        }
    }
}
