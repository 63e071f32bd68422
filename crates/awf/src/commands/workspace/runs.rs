//! `awf runs`.

use super::{Past, print};
use crate::log::printable;
use anyhow::Result;
use awf_workspace::RunInfo;
use serde_json::{Value, json};
use std::time::SystemTime;

const COMMAND_WIDTH: usize = 60;

#[derive(Debug, clap::Args)]
pub struct Runs {
    /// List the runs of every workspace
    #[arg(long)]
    all: bool,

    /// Print a JSON array
    #[arg(long)]
    json: bool,

    /// Delete these runs' records, with any unapplied work in them
    #[arg(long, value_name = "RUN", num_args = 1.., conflicts_with_all = ["all", "json"])]
    remove: Vec<String>,
}

impl Runs {
    pub(super) fn run(self, past: &Past<'_>) -> Result<()> {
        if !self.remove.is_empty() {
            let ids = self.remove.iter().map(|prefix| past.store.resolve(prefix));
            for id in ids.collect::<Result<Vec<_>, _>>()? {
                past.store.remove(&id)?;
                tracing::info!("Removed run {id}");
            }
            return Ok(());
        }
        let runs = if self.all { past.store.runs()? } else { past.here()? };
        print(|out| {
            if self.json {
                return Ok(writeln!(out, "{:#}", Value::from_iter(runs.iter().map(to_json)))?);
            }
            let row = |[id, age, status, exit, changes, command]: [&str; 6]| {
                format!(
                    "{id:12}  {age:>7}  {status:14}  {exit:>4}  {changes:20}  {}",
                    printable(command)
                )
            };
            writeln!(out, "{}", row(["RUN", "AGE", "STATUS", "EXIT", "CHANGES", "COMMAND"]))?;
            for run in &runs {
                let exit = run.exit_code.map_or("-".into(), |code| code.to_string());
                let mut command: String =
                    run.command.join(" ").chars().take(COMMAND_WIDTH).collect();
                if self.all {
                    command += &format!("  (in {})", run.workspace.display());
                }
                let cells =
                    [&run.id, &age(run.started), run.status.name(), &exit, &changes(run), &command];
                writeln!(out, "{}", row(cells))?;
            }
            Ok(())
        })
    }
}

fn age(started: SystemTime) -> String {
    match started.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn changes(run: &RunInfo) -> String {
    let applied = run.applied;
    let applied = (applied.total() > 0)
        .then(|| format!("+{} ~{} -{}", applied.added, applied.modified, applied.removed));
    let waiting = (run.unapplied > 0).then(|| format!("{} waiting", run.unapplied));
    Vec::from_iter(applied.into_iter().chain(waiting)).join(", ")
}

fn to_json(run: &RunInfo) -> Value {
    json!({
        "id": run.id,
        "started": jiff::Timestamp::try_from(run.started).ok(),
        "workspace": run.workspace.to_string_lossy(),
        "runtime": run.runtime,
        "command": run.command,
        "exitCode": run.exit_code,
        "status": run.status.name(),
        "applied": run.applied,
        "unapplied": run.unapplied,
        "record": run.dir.to_string_lossy(),
    })
}
