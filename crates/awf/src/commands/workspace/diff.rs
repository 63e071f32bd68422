//! `awf diff`.

use super::{Past, Purpose, Selection, print};
use crate::log::printable;
use anyhow::Result;
use awf_workspace::{Difference, Shown, State, Style};
use clap::ColorChoice;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};

#[derive(Debug, clap::Args)]
pub struct Diff {
    #[command(flatten)]
    selection: Selection,

    /// List the changed paths, with their state and line counts
    #[arg(long)]
    stat: bool,

    /// The same list, as JSON
    #[arg(long, conflicts_with = "stat")]
    json: bool,

    /// Show only the withheld changes, in full
    #[arg(long)]
    withheld: bool,

    /// When to colour the patch
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

impl Diff {
    pub(super) fn run(self, past: &Past<'_>) -> Result<()> {
        let (id, mut diff, paths) =
            past.with_run(&self.selection, Purpose::Diff, |run, paths| {
                Ok((run.info().id, run.diff(&paths)?, paths))
            })?;
        if self.withheld {
            diff.keep_withheld();
        }
        if self.json {
            let changes = diff.differences.iter().map(|difference| to_json(&diff, difference));
            let changes = changes.collect::<Result<Vec<_>>>()?;
            return print(|out| {
                Ok(writeln!(out, "{:#}", json!({ "run": id, "changes": changes }))?)
            });
        }
        if self.stat {
            return print(|out| stat(&diff, !paths.is_empty(), out));
        }
        let style = match self.color {
            ColorChoice::Always => Style::Terminal { colour: true },
            _ if !std::io::stdout().is_terminal() => Style::Exact,
            choice => Style::Terminal {
                colour: choice == ColorChoice::Auto && past.host.variable("NO_COLOR").is_none(),
            },
        };
        print(|out| Ok(diff.write_patch(out, style)?))?;
        let left_out = diff.differences.iter().filter(|difference| !difference.is_in_patch());
        for difference in left_out.filter(|difference| difference.state == State::Withheld) {
            tracing::warn!("{} is withheld; name it to see it", Shown::path(&difference.path));
        }
        Ok(())
    }
}

/// Unless `with_git` is set, git's own files are only counted, as long as nothing is amiss with them.
/// Ignored paths are counted by directory.
fn stat(diff: &awf_workspace::Diff, with_git: bool, out: &mut dyn Write) -> Result<()> {
    let (mut listed, mut in_git, mut added, mut removed) = (0, 0, 0, 0);
    let mut ignored = BTreeMap::<_, u64>::new();
    for difference in &diff.differences {
        if difference.in_git && difference.reason.is_none() && !with_git {
            in_git += 1;
            continue;
        }
        if let Some(root) = &difference.ignored {
            *ignored.entry((root, difference.state.name())).or_default() += 1;
            continue;
        }
        let counts = diff.line_counts(difference)?;
        let size = match (counts, difference.kind()) {
            (Some((added, removed)), _) => format!("+{added} -{removed}"),
            (None, "file") => "binary".into(),
            (None, kind) => kind.into(),
        };
        let reason =
            difference.reason.as_ref().map(|reason| format!("  ({reason})")).unwrap_or_default();
        let (state, change, path) =
            (difference.state.name(), difference.change(), Shown::path(&difference.path));
        writeln!(
            out,
            "{}",
            printable(&format!("{state:8}  {change:8}  {size:>12}  {path}{reason}"))
        )?;
        let (more, fewer) = counts.unwrap_or_default();
        (listed, added, removed) = (listed + 1, added + more, removed + fewer);
    }
    for ((root, state), count) in &ignored {
        let count = format!("{count} changed");
        writeln!(out, "{state:8}  ignored   {count:>12}  {}", Shown::path(root))?;
    }
    let in_ignored: u64 = ignored.values().sum();
    let ignored =
        if in_ignored > 0 { format!(", {in_ignored} in ignored paths") } else { String::new() };
    let git =
        if in_git > 0 { format!(", and {in_git} among git's own files") } else { String::new() };
    Ok(writeln!(out, "{listed} changed (+{added} -{removed}){ignored}{git}")?)
}

fn to_json(diff: &awf_workspace::Diff, difference: &Difference) -> Result<Value> {
    let [old_mode, new_mode] =
        difference.modes().map(|mode| mode.map(|mode| format!("{mode:04o}")));
    let (added, removed) = diff.line_counts(difference)?.unzip();
    let path = difference.path.as_os_str();
    Ok(json!({
        "path": path.to_string_lossy(),
        "pathHex": path.to_str().is_none().then(|| hex::encode(path.as_encoded_bytes())),
        "type": difference.kind(),
        "change": difference.change(),
        "state": difference.state.name(),
        "reason": difference.reason,
        "ignored": difference.ignored.is_some(),
        "oldMode": old_mode,
        "newMode": new_mode,
        "linesAdded": added,
        "linesRemoved": removed,
    }))
}
