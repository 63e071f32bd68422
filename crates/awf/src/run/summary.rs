//! The closing summary, on standard error and in a GitHub job's summary.

use crate::host::Host;
use crate::log::printable;
use std::fs::File;
use std::io::Write;
use tracing::{Level, error, info, warn};

const HOSTS_SHOWN: usize = 8;

#[derive(Default)]
pub struct Summary {
    job: Option<File>,
    lines: Vec<String>,
}

impl Summary {
    /// Call it before this process is confined.
    pub fn open(host: &Host) -> Self {
        let open = |path| File::options().append(true).create(true).open(path);
        let job = host.variable("GITHUB_STEP_SUMMARY").map(open).transpose();
        let job = job.inspect_err(|error| warn!("Cannot write $GITHUB_STEP_SUMMARY: {error}"));
        Self { job: job.ok().flatten(), lines: Vec::new() }
    }

    pub fn say(&mut self, level: Level, text: &str) {
        match level {
            Level::ERROR => error!("{text}"),
            Level::WARN => warn!("{text}"),
            _ => info!("{text}"),
        }
        self.lines.extend(text.lines().map(printable));
    }

    pub fn traffic(&mut self, heading: &str, traffic: &awf_gateway::Summary) {
        let mut reached: Vec<_> = traffic.allowed.iter().collect();
        reached.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let names: Vec<_> =
            reached.iter().take(HOSTS_SHOWN).map(|(host, _)| host.as_str()).collect();
        let hosts = match reached.len() {
            0 => "no host".to_owned(),
            1..=HOSTS_SHOWN => names.join(", "),
            all => format!("{} and {} more", names.join(", "), all - HOSTS_SHOWN),
        };
        self.say(Level::INFO, &format!("{heading} reached {hosts}"));
        traffic.report().iter().for_each(|line| self.say(Level::WARN, line));
        self.say(Level::INFO, &traffic.api.to_string());
    }

    pub fn finish(self, code: u8) {
        let Some(mut job) = self.job else { return };
        // An indented block is plain text in Markdown, whatever it holds.
        let block: String = self.lines.iter().map(|line| format!("    {line}\n")).collect();
        if let Err(error) = write!(job, "\n### AWF: exit code {code}\n\n{block}\n") {
            warn!("Cannot write $GITHUB_STEP_SUMMARY: {error}");
        }
    }
}
