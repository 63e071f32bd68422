//! `awf report`: one HTML page about a run.
//!
//! Much of it is a guest's text. The templates escape every value, and the page has no script and a
//! policy that lets it load nothing.

mod changes;
mod timeline;
mod tokens;
mod traffic;

use super::workspace::{Past, print};
use crate::host::Host;
use crate::options::Options;
use crate::options::network::LOGS_LINK;
use anyhow::{Context, Result};
use awf_workspace::{RunInfo, Shown};
use changes::Changes;
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::io::IsTerminal;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;
use tokens::Usage;
use traffic::Traffic;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// The characters shown of one name or line.
const MAX_TEXT: usize = 2000;

#[derive(Debug, clap::Args)]
pub struct Report {
    /// The run's id, or the start of it [default: this workspace's latest run]
    run: Option<String>,

    /// Write the page here [default: standard output or, on a terminal, a file in the run's record]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Report {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let past = Past::open(host, options)?;
        let id = match &self.run {
            Some(prefix) => past.store.resolve(prefix)?,
            None => (past.here()?.into_iter().next().map(|run| run.id))
                .context("this workspace has had no run; `awf runs --all` lists every run")?,
        };
        let runs = past.store.runs()?;
        let run = runs.iter().find(|run| run.id == id);
        let run = run.with_context(|| format!("the record of run {id} cannot be read"))?;
        let logs = Logs::of(run, &runs);
        let (traffic, usage) = (Traffic::read(&logs)?, Usage::read(&logs)?);
        let page = page(run, &traffic, &usage, &Changes::read(&past.store, run)?).into_string();

        let in_record = || std::io::stdout().is_terminal().then(|| run.dir.join("report.html"));
        match self.output.or_else(in_record) {
            Some(path) => {
                let shown = Shown::path(&path);
                std::fs::write(&path, page).with_context(|| format!("cannot write {shown}"))?;
                tracing::info!("The report is in {shown}");
            }
            None => print(|out| Ok(out.write_all(page.as_bytes())?))?,
        }
        Ok(0)
    }
}

/// A run's part of a log directory, which earlier and later runs may have written to as well.
struct Logs {
    directory: PathBuf,
    /// In milliseconds since the epoch.
    period: Range<i64>,
}

impl Logs {
    fn of(run: &RunInfo, all: &[RunInfo]) -> Self {
        let directory = |run: &RunInfo| {
            run.dir.join(LOGS_LINK).canonicalize().unwrap_or_else(|_| run.dir.join("logs"))
        };
        let start = |run: &RunInfo| timestamp(run.started).as_millisecond();
        let own = directory(run);
        let later = all.iter().filter(|next| start(next) > start(run) && directory(next) == own);
        Self { period: start(run)..later.map(start).min().unwrap_or(i64::MAX), directory: own }
    }

    /// The milliseconds from the run's start to `time`, if that was during this run.
    fn offset(&self, time: Timestamp) -> Option<u64> {
        let time = time.as_millisecond();
        self.period.contains(&time).then(|| time.abs_diff(self.period.start))
    }
}

fn page(run: &RunInfo, traffic: &Traffic, usage: &Usage, changes: &Changes) -> Markup {
    let lanes: Vec<_> = usage.lanes().chain(traffic.lanes()).collect();
    let exit = run.exit_code.map_or("none".into(), |code| code.to_string());
    let (reached, denied) = traffic.host_counts();
    let known = |is_known: bool, count: String| if is_known { count } else { "unknown".into() };
    let logged = |count| known(!traffic.is_missing, count);
    let paths = |count| known(changes.excuse.is_none(), grouped(count));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "AWF run " (run.id) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "AWF run " code { (run.id) } }
                pre.command { (text(run.command.join(" "))) }
                p.quiet {
                    (timestamp(run.started).strftime("%Y-%m-%d %H:%M:%S UTC")) " · "
                    (run.runtime) " · " (run.status.name()) " · "
                    (text(run.workspace.as_os_str().as_encoded_bytes()))
                }
                dl {
                    (figure("Exit code", &exit, run.exit_code.is_some_and(|code| code != 0)))
                    (figure("Hosts allowed", &logged(grouped(reached)), false))
                    (figure("Hosts denied", &logged(grouped(denied)), denied > 0))
                    (figure("Tokens in and out", &logged(grouped(usage.total())), false))
                    (figure("Paths changed", &paths(changes.total), false))
                    (figure("Held back", &paths(changes.held), changes.held > 0))
                }
                h2 { "Timeline" }
                (timeline::render(&lanes))
                (traffic)
                (usage)
                (changes)
            }
        }
    }
}

fn figure(name: &str, value: &str, needs_attention: bool) -> Markup {
    html! { div { dt { (name) } dd.bad[needs_attention] { (value) } } }
}

fn timestamp(time: SystemTime) -> Timestamp {
    Timestamp::try_from(time).unwrap_or_default()
}

/// Untrusted bytes, cut short, with the characters that hide or reorder text spelled out.
fn text(bytes: impl AsRef<[u8]>) -> String {
    let lines = bytes.as_ref().split(|&byte| byte == b'\n');
    clipped(&lines.map(|line| Shown(line).to_string()).collect::<Vec<_>>().join("\n"))
}

fn clipped(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => format!("{}… ({} more bytes)", &text[..end], text.len() - end),
        None => text.to_owned(),
    }
}

/// A number with commas between its thousands.
fn grouped(number: impl ToString) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// Says that a list was cut short, if it was.
fn omitted(count: usize, what: &str, command: &str) -> Markup {
    html! {
        @if count > 0 {
            p.quiet { (grouped(count)) " more " (what) " not shown; see " code { (command) } "." }
        }
    }
}

fn unreadable(lines: u64) -> Markup {
    html! { @if lines > 0 { p.bad { "Lines of this log that could not be read: " (grouped(lines)) } } }
}
