//! `awf logs` and its reports.

use super::sources;
use crate::commands::workspace::print;
use crate::host::Host;
use crate::options::Options;
use anyhow::{Context, Result, ensure};
use awf_gateway::logs::{Audit, Entry, Filter, Format, Source, Stats, Suggestions, printable};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracing::{info, warn};

const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Logs {
    /// A log, its directory, or "running" [default: the latest run's]
    #[arg(long, value_name = "PATH", global = true)]
    source: Option<PathBuf>,

    /// Keep waiting for new lines
    #[arg(short, long)]
    follow: bool,

    /// List the logs that can be found
    #[arg(long)]
    list: bool,

    /// How to show each request
    #[arg(long, default_value = "pretty")]
    format: LineFormat,

    #[arg(long, hide = true)]
    with_pid: bool,

    #[command(subcommand)]
    report: Option<Report>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LineFormat {
    Raw,
    Pretty,
    Json,
}

#[derive(Debug, clap::Subcommand)]
enum Report {
    /// Count allowed and denied requests by domain
    Stats(Style),
    /// The same, in Markdown by default
    Summary(Style),
    /// Show the rule behind each verdict
    Audit {
        #[command(flatten)]
        style: Style,

        /// Only what this rule decided
        #[arg(long, value_name = "ID")]
        rule: Option<String>,

        /// Only domains that contain this text
        #[arg(long, value_name = "TEXT")]
        domain: Option<String>,

        /// Only this verdict
        #[arg(long, value_parser = ["allowed", "denied"])]
        decision: Option<String>,
    },
    /// Print the flags that would allow what was denied
    Suggest(Style),
}

#[derive(Debug, clap::Args)]
struct Style {
    /// How to show the report
    #[arg(long, value_parser = ["json", "markdown", "pretty"])]
    format: Option<String>,
}

impl Style {
    fn or(&self, default: Format) -> Format {
        match self.format.as_deref() {
            None => default,
            Some("json") => Format::Json,
            Some("markdown") => Format::Markdown,
            Some(_) => Format::Pretty,
        }
    }
}

impl Logs {
    pub fn run(self, host: &Host, options: &Options) -> Result<()> {
        if self.list {
            return list(host, options);
        }
        if self.with_pid {
            warn!("--with-pid is ignored: the guest's processes are not the host's");
        }
        let source = sources::choose(host, options, self.source.as_deref())?;
        let Some(report) = self.report else { return self.show(&source) };
        let from_variable = host.variable("AWF_AUDIT_DIR").map(Path::new);
        let (text, unreadable) =
            report.render(&source, options.logging.audit_dir.as_deref().or(from_variable))?;
        warn_of(unreadable);
        print(|out| Ok(out.write_all(text.as_bytes())?))
    }

    fn show(&self, source: &Source) -> Result<()> {
        let (mut lines, mut unreadable) = (source.lines()?, 0);
        print(|out| {
            loop {
                while let Some(line) = lines.next_line(self.follow)? {
                    match (self.format, Entry::parse(&line)) {
                        (LineFormat::Raw, _) => writeln!(out, "{}", printable(&line))?,
                        (LineFormat::Pretty, Some(entry)) => writeln!(out, "{entry}")?,
                        (LineFormat::Json, Some(entry)) => {
                            writeln!(out, "{}", serde_json::to_string(&entry)?)?;
                        }
                        (_, None) => unreadable += u64::from(!line.is_empty()),
                    }
                }
                out.flush()?;
                warn_of(std::mem::take(&mut unreadable));
                if !self.follow {
                    return Ok(());
                }
                std::thread::sleep(POLL);
            }
        })
    }
}

impl Report {
    /// Also returns how many lines of the log were unreadable.
    fn render(self, source: &Source, audit_dir: Option<&Path>) -> Result<(String, u64)> {
        let manifest = source.manifest(audit_dir)?;
        let stats = |format| {
            let stats = Stats::collect(source, manifest.as_ref())?;
            Ok((stats.render(format), stats.unreadable))
        };
        match self {
            Self::Stats(style) => stats(style.or(Format::Pretty)),
            Self::Summary(style) => stats(style.or(Format::Markdown)),
            Self::Audit { style, rule, domain, decision } => {
                let manifest = manifest.context(
                    "No policy-manifest.json is beside the logs: set AWF_AUDIT_DIR to its directory",
                )?;
                let filter = Filter { rule, domain, allowed: decision.map(|d| d == "allowed") };
                let audit = Audit::collect(source, &manifest, &filter)?;
                ensure!(audit.total > 0, "No log entries found in {:?}", source.directory());
                Ok((audit.render(style.or(Format::Pretty)), audit.unreadable))
            }
            Self::Suggest(style) => {
                let suggestions = Suggestions::collect(source, manifest.as_ref())?;
                let text = suggestions.render(style.or(Format::Pretty));
                if text.is_empty() {
                    info!("Nothing was denied that a flag would allow");
                }
                Ok((text, suggestions.unreadable))
            }
        }
    }
}

fn list(host: &Host, options: &Options) -> Result<()> {
    let found = sources::discover(host, options)?;
    ensure!(!found.is_empty(), "No log sources found");
    print(|out| {
        for sources::Found { source, is_running, .. } in &found {
            let time = source.modified().and_then(|time| jiff::Timestamp::try_from(time).ok());
            let when = format!("{:.0}", time.unwrap_or_default());
            let path = printable(&source.directory().to_string_lossy());
            writeln!(out, "{:20}  {path}", if *is_running { "running" } else { &when })?;
        }
        Ok(())
    })
}

fn warn_of(unreadable: u64) {
    if unreadable > 0 {
        warn!("Skipped {unreadable} line(s) that are not log entries");
    }
}
