//! The paths that a run changed, each with its patch.

use super::{clipped, grouped, omitted, text};
use anyhow::Result;
use awf_workspace::{Diff, Difference, RunInfo, Shown, State, Status, Store, Style};
use maud::{Markup, Render, html};
use std::collections::BTreeMap;
use std::path::PathBuf;

const MAX_PATHS: usize = 2000;
const MAX_LINES: usize = 2000;
/// Once the patches have filled this much of the page, paths are only listed.
const MAX_BYTES: usize = 8 << 20;
/// The patches of this many paths start unfolded.
const UNFOLDED: usize = 20;
const NO_CHANGES: &str = "The run's record holds no changes. Live mode's are never recorded.";

#[derive(Default)]
pub struct Changes {
    /// These two leave out git's own files, unless something is amiss with them.
    pub total: usize,
    pub held: usize,
    in_git: usize,
    /// How many changes lie at or below each path that git ignores.
    ignored: BTreeMap<PathBuf, usize>,
    /// Withheld paths and conflicts first.
    paths: Vec<Markup>,
    /// Why there is nothing to show, if there may have been changes.
    pub excuse: Option<&'static str>,
    command: String,
}

impl Changes {
    pub fn read(store: &Store, run: &RunInfo) -> Result<Self> {
        let excuse = match run.status {
            Status::Running => Some("The run is still going, so its changes are not known yet."),
            Status::Recoverable => Some("The guest died with its changes; awf recover gets them."),
            Status::Discarded => Some("The run's changes were discarded."),
            _ => None,
        };
        if excuse.is_some() || !run.has_changes {
            return Ok(Self { excuse, ..Self::default() });
        }
        let diff = store.run(&run.id)?.diff(&[])?;
        let (in_git, mut listed): (Vec<_>, Vec<_>) =
            diff.differences.iter().partition(|path| path.in_git && path.reason.is_none());
        let mut ignored = BTreeMap::new();
        for root in listed.iter().filter_map(|path| path.ignored.clone()) {
            *ignored.entry(root).or_default() += 1;
        }
        listed.retain(|path| path.ignored.is_none());
        listed.sort_by_key(|path| !is_held(path));
        let (mut paths, mut bytes) = (Vec::new(), 0);
        for (index, path) in listed.iter().take(MAX_PATHS).enumerate() {
            let patch = if bytes < MAX_BYTES { Some(Patch::of(&diff, path)?) } else { None };
            paths.push(render_path(path, patch, index < UNFOLDED));
            bytes += paths[index].0.len();
        }
        Ok(Self {
            total: listed.len(),
            held: listed.iter().filter(|path| is_held(path)).count(),
            in_git: in_git.len(),
            ignored,
            paths,
            excuse,
            command: format!("awf diff {}", run.id),
        })
    }
}

fn is_held(path: &Difference) -> bool {
    matches!(path.state, State::Withheld | State::Conflict)
}

/// One path's patch, without the lines that only repeat its name.
struct Patch(String);

impl Patch {
    fn of(diff: &Diff, path: &Difference) -> Result<Self> {
        let mut bytes = Vec::new();
        diff.write_one(path, &mut bytes, Style::Terminal { colour: false })?;
        Ok(Self(String::from_utf8(bytes)?))
    }

    /// Each line with its class.
    fn lines(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let mut in_hunk = false;
        self.0.lines().filter_map(move |line| {
            in_hunk = line.starts_with('@') || (in_hunk && !line.starts_with("diff "));
            let class = match (in_hunk, line.bytes().next()) {
                (true, Some(b'+')) => "added",
                (true, Some(b'-')) => "removed",
                (true, Some(b' ')) => "same",
                (false, Some(b'+' | b'-')) => return None,
                _ if line.starts_with("diff ") || line.ends_with(" file mode 100644") => {
                    return None;
                }
                _ => "quiet",
            };
            Some((class, line))
        })
    }
}

fn render_path(path: &Difference, patch: Option<Patch>, is_unfolded: bool) -> Markup {
    let lines: Vec<_> = patch.iter().flat_map(Patch::lines).collect();
    let count = |wanted| lines.iter().filter(|(class, _)| *class == wanted).count();
    let (added, removed) = (count("added"), count("removed"));
    html! {
        details.path open[is_unfolded] {
            summary {
                span.state.bad[is_held(path)] { (path.state.name()) }
                code { (Shown::path(&path.path)) }
                span.quiet { (path.kind()) " " (path.change()) }
                @if added > 0 { span.allowed { "+" (grouped(added)) } }
                @if removed > 0 { span.denied { "−" (grouped(removed)) } }
                @if let Some(reason) = &path.reason { div.bad { (text(reason)) } }
            }
            @if patch.is_none() {
                p.quiet { "The page is full; " code { "awf diff" } " shows this path." }
            } @else if !lines.is_empty() {
                pre { @for (class, line) in lines.iter().take(MAX_LINES) { span class=(class) { (clipped(line)) } } }
                (omitted(lines.len().saturating_sub(MAX_LINES), "lines", "awf diff"))
            }
        }
    }
}

impl Render for Changes {
    fn render(&self) -> Markup {
        html! {
            h2 { "Changes" }
            @if self.total + self.in_git + self.ignored.len() == 0 {
                p.quiet { (self.excuse.unwrap_or(NO_CHANGES)) }
            }
            @for path in &self.paths { (path) }
            (omitted(self.total - self.paths.len(), "paths", &self.command))
            @for (root, count) in self.ignored.iter().take(MAX_PATHS) {
                p.quiet { "Changes in " code { (Shown::path(root)) } ", which git ignores: " (grouped(*count)) }
            }
            @if self.in_git > 0 { p.quiet { "Changes among git's own files: " (grouped(self.in_git)) } }
        }
    }
}
