//! Decides, without writing, what a change set does to the trees as they are now.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use awf_changes::{Attributes, Time};

use super::keep::Kept;
use super::{ApplyOptions, Role, Step};
use crate::baseline::Base;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::{Error, Result};
use crate::node::{Node, Stamp, is_directory};
use crate::path::{HostPath, PathMap, below, root_of, take_subtree};
use crate::record::Setup;
use crate::{git, planted};

/// All that a plan is made from.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub files: &'a Files,
    pub setup: &'a Setup,
    pub base: &'a Base,
    pub set: &'a ChangeSet,
    pub options: &'a ApplyOptions,
    pub run_id: &'a str,
    pub launch: Time,
    /// An earlier apply has done what it could, and the user asks for the rest.
    pub is_repeated: bool,
    /// The guest's files that are past what one plan may read.
    pub unread: &'a RefCell<BTreeSet<HostPath>>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub steps: PathMap<Step>,
    /// The guest's version of each withheld path, and the reason.
    pub withheld: PathMap<(Option<Node>, String)>,
    /// What stays in the record though it is harmless there, by its outermost path.
    pub kept: PathMap<Kept>,
    /// With their reasons. Those that `take` decided are in `steps` or `left` as well.
    pub conflicts: PathMap<&'static str>,
    /// Some conflict is undecided, so the plan must not be carried out.
    pub blocked: bool,
    pub merged: Vec<HostPath>,
    pub left: Vec<HostPath>,
    /// The paths that no later apply needs to look at.
    pub settled: Vec<HostPath>,
    /// The paths that a later apply may yet bring back.
    pub postponed: BTreeSet<HostPath>,
    /// How many of those are files of a work tree, and why they wait.
    pub pending: u64,
    pub why_pending: Option<&'static str>,
    /// The names under which commits arrive that could not go on their own branch.
    pub side_branches: Vec<String>,
    /// How many changes lie outside the selected paths.
    pub unselected: u64,
    pub notes: BTreeSet<String>,
}

/// A wanted change on its way through the checks.
pub(crate) struct Change {
    pub after: Option<Node>,
    pub standing: Standing,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// In conflict if the host changed the path.
    ByPath,
    /// The host already has these contents; only the mode, the mtime or a hard link is new.
    Retouch,
    /// `after` already takes in the host's version, which had this stamp.
    Reconciled(Option<Stamp>),
    Conflict(&'static str),
}

pub(crate) struct Draft<'a> {
    pub inputs: Inputs<'a>,
    pub changes: PathMap<Change>,
    pub plan: Plan,
    settled: &'a BTreeSet<HostPath>,
}

pub(crate) const BOTH_CHANGED: &str = "changed on both sides";

/// Plans the changes that are selected and not among those `settled` by an earlier apply.
pub(crate) fn make(inputs: Inputs<'_>, settled: &BTreeSet<HostPath>) -> Result<Plan> {
    let mut draft = Draft { inputs, changes: PathMap::new(), plan: Plan::default(), settled };
    draft.select()?;
    draft.keep_dependencies_and_strays();
    draft.withhold_huge_files();
    draft.drop_idle_changes()?;
    let repositories = git::Repositories::find(&draft)?;
    planted::withhold(&mut draft, &repositories)?;
    git::reconcile(&mut draft, &repositories)?;
    draft.keep_open_files();
    draft.decide_all()?;
    let Plan { settled, withheld, kept, postponed, .. } = &mut draft.plan;
    let stays = |path: &Path| withheld.contains_key(path) || kept.contains_key(path);
    let any_stays = !withheld.is_empty() || !kept.is_empty();
    settled.retain(|path| !(postponed.contains(path) || any_stays && path.ancestors().any(stays)));
    Ok(draft.plan)
}

impl Plan {
    /// How many changes will still be nowhere but in the record.
    pub fn waiting(&self) -> u64 {
        let precious = self.kept.values().filter(|kept| kept.is_precious).count();
        (self.withheld.len() + precious) as u64 + self.unselected + self.pending
    }
}

impl Change {
    pub fn new(after: Option<Node>) -> Self {
        Self { after, standing: Standing::ByPath, role: Role::Plain }
    }
}

impl Draft<'_> {
    /// Whether the user lets a withheld change at this very path through.
    pub fn is_released(&self, path: &Path) -> bool {
        self.inputs.options.withheld || self.inputs.options.paths.iter().any(|named| named == path)
    }

    /// Whether the user asked for this ignored path, and not just for a directory that holds it.
    pub fn is_named_at_or_above(&self, path: &Path) -> bool {
        let Inputs { base, options, .. } = self.inputs;
        options
            .paths
            .iter()
            .any(|named| path.starts_with(named) && base.ignored_root(named).is_some())
    }

    pub fn was_settled(&self, path: &Path) -> bool {
        self.settled.contains(path)
    }

    /// Takes the change at `path`, and all below it, out of the plan, unless the user lets it through.
    pub fn withhold(&mut self, path: &Path, reason: impl Into<String>) {
        if !self.is_released(path) {
            self.refuse(path, reason);
        }
    }

    /// The same, whatever the user says.
    pub fn refuse(&mut self, path: &Path, reason: impl Into<String>) {
        if let Some((path, change)) = take_subtree(&mut self.changes, path).into_iter().next()
            && change.standing != Standing::Retouch
        {
            self.plan.withheld.insert(path, (change.after, reason.into()));
        }
    }

    /// Leaves the change at this very path to a later apply.
    pub fn postpone(&mut self, path: &Path) {
        self.changes.remove(path);
        self.plan.postponed.insert(path.into());
    }

    /// Has `path` in a git directory become `after`, whatever is there, with the directories above it.
    pub fn put(&mut self, path: &Path, after: Option<Node>, role: Role) -> Result<()> {
        let trees = &self.inputs.files.trees;
        let stamp = trees.stamp(path)?;
        if after.is_some()
            && stamp.is_some_and(|stamp| stamp.is_directory())
            && !is_directory(after.as_ref())
        {
            self.clear_out(path, role)?;
        }
        if after.is_some()
            && let Some(parent) = path.parent()
            && !trees.stamp(parent)?.is_some_and(|stamp| stamp.is_directory())
        {
            let made = Node::Directory(Attributes { mode: 0o755, mtime: Time::now() });
            self.put(parent, Some(made), if role == Role::Object { role } else { Role::Plain })?;
        }
        self.changes
            .insert(path.into(), Change { after, standing: Standing::Reconciled(stamp), role });
        Ok(())
    }

    /// Git leaves the directories of deleted refs behind, and now and then their logs.
    fn clear_out(&mut self, directory: &Path, role: Role) -> Result<()> {
        let trees = &self.inputs.files.trees;
        for path in
            trees.names(directory).unwrap_or_default().iter().map(|name| directory.join(name))
        {
            let is_directory = trees.stamp(&path)?.is_some_and(|stamp| stamp.is_directory());
            if is_directory {
                self.clear_out(&path, role)?;
            }
            if is_directory || role == Role::Bookkeeping {
                self.put(&path, None, Role::Plain)?;
            }
        }
        Ok(())
    }

    fn select(&mut self) -> Result<()> {
        let Inputs { set, base, setup, options, .. } = self.inputs;
        let mut unmatched: Vec<_> = options.paths.iter().collect();
        let mut passed = Vec::new();
        for (path, after) in set.wanted(base, setup) {
            let selected = options.paths.is_empty()
                || options.paths.iter().any(|named| path.starts_with(named));
            let open = !self.settled.contains(&path);
            if selected && open {
                unmatched.retain(|named| !path.starts_with(named));
                self.plan.settled.push(path.clone());
                self.changes.insert(path, Change::new(after));
                continue;
            }
            let is_work = open && root_of(&base.dependencies, &path).is_none();
            if is_directory(after.as_ref()) {
                self.plan.unselected += u64::from(is_work && !base.entries.contains_key(&path));
                passed.push((path, after));
            } else {
                self.plan.unselected += u64::from(is_work);
            }
        }
        for (path, after) in passed {
            if below(&self.changes, &path).next().is_some() {
                self.changes.insert(path, Change::new(after));
            }
        }
        unmatched.first().map_or(Ok(()), |named| Err(Error::NoSuchChange(named.to_path_buf())))
    }
}
