//! The record of an apply, and the way from any point in it to either of its ends.
//!
//! A journal is written once, before the first write to a tree. It notes no progress: how far an
//! apply got is read from the trees, which also shows what the user has edited since.

use std::collections::BTreeMap;
use std::path::Path;

use awf_changes::Attributes;
use serde::{Deserialize, Serialize};

use super::{Role, Step, empties};
use crate::content::Files;
use crate::error::Result;
use crate::git;
use crate::node::{Blob, DIRECTORY_BITS, Node, Stamp, is_directory};
use crate::path::{HostPath, PathMap, below, take_subtree};

#[derive(Serialize, Deserialize)]
pub(crate) struct Journal {
    /// Names this apply's temporary files and marks its git locks. The guest cannot know it.
    pub token: String,
    pub steps: PathMap<Step>,
    /// The packed values that the refs among the steps had before the apply.
    pub packed_refs: PathMap<Vec<u8>>,
    pub settled: Vec<HostPath>,
    pub unapplied: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Back,
}

/// What is left to do, and the paths that are in no state that the journals know.
#[derive(Default)]
pub(crate) struct Remainder {
    pub steps: PathMap<Step>,
    pub edited: Vec<HostPath>,
    /// The edited outputs, which stop nothing.
    pub rebuilt: Vec<HostPath>,
}

impl Remainder {
    pub fn note_edit(&mut self, path: &Path) {
        let path = HostPath::from(path);
        if let Err(position) = self.edited.binary_search(&path) {
            self.edited.insert(position, path);
        }
    }
}

impl Journal {
    /// Gives each file that the steps replace or remove a name to be kept under.
    pub fn new(
        files: &Files,
        mut steps: PathMap<Step>,
        settled: Vec<HostPath>,
        unapplied: u64,
    ) -> Self {
        let token = format!("{:016x}", fastrand::u64(..));
        for (index, step) in steps.values_mut().enumerate() {
            if step.role != Role::Attributes
                && let Some(Node::File { blob, .. }) = &mut step.before
            {
                *blob = Blob::Kept(format!("{token}-{index}"));
            }
        }
        let packed_refs = git::packed_values(&files.trees, &steps);
        Self { token, steps, packed_refs, settled, unapplied }
    }

    /// The path and name of each kept file.
    pub fn kept(&self) -> impl Iterator<Item = (&HostPath, &str)> {
        self.steps.iter().filter_map(|(path, step)| match &step.before {
            Some(Node::File { blob: Blob::Kept(name), .. }) => Some((path, name.as_str())),
            _ => None,
        })
    }
}

/// The steps of several journals by path, oldest first.
pub(crate) fn histories(journals: &[Journal]) -> BTreeMap<&HostPath, Vec<&Step>> {
    let mut histories = BTreeMap::<_, Vec<_>>::new();
    for (path, step) in journals.iter().flat_map(|journal| &journal.steps) {
        histories.entry(path).or_default().push(step);
    }
    histories
}

/// Compares the trees with the journals.
pub(crate) fn remainder(
    files: &Files,
    journals: &[Journal],
    direction: Direction,
) -> Result<Remainder> {
    let mut remainder = Remainder::default();
    for (path, history) in histories(journals).into_iter().rev() {
        if direction == Direction::Back && history[0].role == Role::Object {
            continue;
        }
        let (stamp, current) = files.trees.current(path)?.unzip();
        let place = Place { files, path, history: &history, stamp, current };
        match place.verdict(direction, &remainder.steps)? {
            Verdict::Done => {}
            Verdict::Edited => {
                if !is_directory(place.current.as_ref()) {
                    take_subtree(&mut remainder.steps, path);
                }
                match history[0].role {
                    Role::Bookkeeping => {}
                    Role::Output => remainder.rebuilt.push(path.clone()),
                    _ => remainder.edited.push(path.clone()),
                }
            }
            Verdict::Go(after) => {
                // Going forward, `before` names where the old file must be kept.
                let is_file = |node: &Option<Node>| matches!(node, Some(Node::File { .. }));
                let keeps = direction == Direction::Forward
                    && is_file(&history[0].before)
                    && is_file(&place.current);
                let before = if keeps { history[0].before.clone() } else { place.current };
                let step = Step { before, after, stamp, ..history[0].clone() };
                remainder.steps.insert(path.clone(), step);
            }
        }
    }
    remainder.edited.reverse();
    remainder.rebuilt.reverse();
    if direction == Direction::Back {
        git::amend_undo(files, journals, &mut remainder)?;
    }
    Ok(remainder)
}

enum Verdict {
    Done,
    Edited,
    Go(Option<Node>),
}

/// One path as it is now, and as the journals know it.
struct Place<'a> {
    files: &'a Files,
    path: &'a Path,
    history: &'a [&'a Step],
    stamp: Option<Stamp>,
    current: Option<Node>,
}

impl Place<'_> {
    fn verdict(&self, direction: Direction, planned: &PathMap<Step>) -> Result<Verdict> {
        let (first, last) = (self.history[0], self.history[self.history.len() - 1]);
        let (origin, target) = match direction {
            Direction::Forward => (&first.before, &last.after),
            Direction::Back => (&last.after, &first.before),
        };
        if first.role == Role::Attributes {
            return Ok(self.attributes_verdict(origin.as_ref().zip(target.as_ref())));
        }
        match (&self.current, origin, target) {
            (Some(Node::Directory(now)), origin, Some(Node::Directory(target))) => {
                let attributes = directory_attributes(*now, origin.as_ref(), *target, direction);
                return Ok(Verdict::Go(Some(Node::Directory(attributes))));
            }
            // The user removed a directory that the run only passed through.
            (None, Some(Node::Directory(_)), Some(Node::Directory(_))) => {
                let needed = below(planned, self.path).next().is_some();
                return Ok(if needed { Verdict::Go(target.clone()) } else { Verdict::Done });
            }
            (Some(Node::Directory(_)), Some(Node::Directory(_)), _)
                if !empties(&self.files.trees, planned, self.path)? =>
            {
                let stays = target.is_none();
                return Ok(if stays { Verdict::Go(self.current.clone()) } else { Verdict::Edited });
            }
            _ => {}
        }
        let untouched =
            self.stamp.zip(first.stamp).is_some_and(|(now, then)| now.same_version(&then));
        // It was never replaced, or it is back and has been given a new time.
        let is_original =
            self.stamp.zip(first.stamp).is_some_and(|(now, then)| now.inode == then.inode);
        if direction == Direction::Back && is_original && !self.is_kept(first) {
            return Ok(Verdict::Done);
        }
        if self.holds(target)? {
            let mtime = |node: &Option<Node>| node.as_ref().map(|node| node.attributes().mtime);
            let linked = target.as_ref().and_then(Node::link_group).is_some();
            let exact = mtime(&self.current) == mtime(target) && !linked;
            return Ok(if exact { Verdict::Done } else { Verdict::Go(target.clone()) });
        }
        let known = (direction == Direction::Forward && untouched) || self.is_on_the_way()?;
        Ok(if known && self.is_unbroken()? { Verdict::Go(target.clone()) } else { Verdict::Edited })
    }

    /// Sets the mode and the mtime, each unless the user has changed it since.
    fn attributes_verdict(&self, ends: Option<(&Node, &Node)>) -> Verdict {
        let (Some(Node::File { attributes: now, size, .. }), Some((origin, target))) =
            (&self.current, ends)
        else {
            return Verdict::Done;
        };
        let (origin, target) = (origin.attributes(), target.attributes());
        let attributes = Attributes {
            mode: if now.mode == origin.mode { target.mode } else { now.mode },
            mtime: if now.mtime == origin.mtime { target.mtime } else { now.mtime },
        };
        if attributes == *now {
            return Verdict::Done;
        }
        Verdict::Go(Some(Node::File { attributes, size: *size, blob: Blob::InPlace }))
    }

    /// Whether some step starts or ends with what is here, or passes through it.
    fn is_on_the_way(&self) -> Result<bool> {
        for step in self.history {
            let changes_type =
                is_directory(step.before.as_ref()) != is_directory(step.after.as_ref());
            if (self.current.is_none() && changes_type)
                || self.holds(&step.after)?
                || self.holds(&step.before)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether each apply started from what the one before it left.
    fn is_unbroken(&self) -> Result<bool> {
        for pair in self.history.windows(2) {
            if !self.same(&pair[1].before, &pair[0].after)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_kept(&self, step: &Step) -> bool {
        step.before.as_ref().is_none_or(|node| self.is_intact(node))
    }

    fn holds(&self, node: &Option<Node>) -> Result<bool> {
        // A moved file is the record's copy too, so only its size and time can show an edit.
        if let (Some(Node::File { blob: Blob::Moved(number), attributes, size }), Some(stamp)) =
            (node, self.stamp)
            && rustix::fs::stat(self.files.moved(*number))
                .is_ok_and(|stat| stat.st_ino == stamp.inode)
        {
            return Ok(stamp.size == *size && stamp.attributes == *attributes);
        }
        self.same(&self.current, node)
    }

    fn same(&self, one: &Option<Node>, other: &Option<Node>) -> Result<bool> {
        let (Some(one), Some(other)) = (one, other) else {
            return Ok(one.is_none() && other.is_none());
        };
        if !self.is_intact(one) || !self.is_intact(other) {
            return Ok(false);
        }
        let locked = self.history[0].role.is_locked();
        Ok(self.files.same(self.path, one, other)?
            || (locked && git::same_index(self.files, self.path, one, other)?))
    }

    /// A kept file may not exist yet, or may be a hard link to a file that the user then edited.
    fn is_intact(&self, node: &Node) -> bool {
        let Node::File { blob: Blob::Kept(name), attributes, .. } = node else {
            return true;
        };
        rustix::fs::stat(self.files.kept(name))
            .is_ok_and(|stat| Attributes::from(&stat).mtime == attributes.mtime)
    }
}

/// The target's mode and mtime, except for what the user has changed since.
fn directory_attributes(
    now: Attributes,
    origin: Option<&Node>,
    target: Attributes,
    direction: Direction,
) -> Attributes {
    let origin = match origin {
        Some(Node::Directory(origin)) => *origin,
        _ => return target,
    };
    // An interrupted apply may have left the directory opened up for its owner.
    let known = [origin.mode, origin.mode | 0o700, target.mode | 0o700];
    let mode_is_ours = known.iter().any(|mode| (mode ^ now.mode) & DIRECTORY_BITS == 0);
    let mtime_is_ours = direction == Direction::Forward || now.mtime == origin.mtime;
    Attributes {
        mode: if mode_is_ours { target.mode } else { now.mode },
        mtime: if mtime_is_ours { target.mtime } else { now.mtime },
    }
}
